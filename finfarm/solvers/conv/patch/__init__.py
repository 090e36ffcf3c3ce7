"""The solver that multiplies from patches in shared memory: for few channels, and for channels first."""
