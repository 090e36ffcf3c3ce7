"""The REST service, its workflows and its workers."""
