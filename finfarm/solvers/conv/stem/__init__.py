"""The solver for a network's first convolution, whose image has only a few channels."""
