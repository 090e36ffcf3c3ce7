"""Batch norm in one launch."""
