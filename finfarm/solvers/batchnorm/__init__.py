"""Batch-norm solvers, one a file."""
