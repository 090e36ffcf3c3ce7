"""The solvers that use wgmma and TMA. They count in panels of 64 × 64 elements."""
