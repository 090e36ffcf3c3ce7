"""Convolution on matrix cores from image patches in shared memory. It suits few channels, and channels-first."""
