"""The direct convolution, which takes every problem."""
