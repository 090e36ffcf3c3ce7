"""Convolution solvers, one a file."""
