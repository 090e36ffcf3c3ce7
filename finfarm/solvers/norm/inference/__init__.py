"""Batch norm from running statistics."""
