"""Batch norm and group norm, which share their kernels."""
