"""A norm with a kernel for each pass."""
