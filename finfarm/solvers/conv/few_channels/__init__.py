"""Convolutions with few channels on one side."""
