"""The solver for depthwise convolution with the filter in registers."""
