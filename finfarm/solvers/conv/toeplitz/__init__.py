"""Depthwise convolutions as Toeplitz products on matrix cores."""
