"""Batch norm in two launches."""
