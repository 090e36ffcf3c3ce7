"""Convolution solvers, one a folder, and the code that they share."""
