"""Implicit GEMM in registers, without matrix cores."""
