"""Pointwise convolutions with few channels on both sides."""
