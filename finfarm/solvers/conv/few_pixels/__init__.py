"""Convolutions with few pixels, which are bound by latency."""
