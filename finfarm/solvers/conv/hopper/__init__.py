"""The solvers that use wgmma and TMA. They count in the panels of kernels/hopper/pipeline.h."""
