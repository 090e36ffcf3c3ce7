"""finfarm: compile, verify, time and store the fastest kernels for convolution and batch norm."""
