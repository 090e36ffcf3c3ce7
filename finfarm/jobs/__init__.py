"""Tune, find and Fin's steps over the store, shared by the CLI, Python and the workers."""
