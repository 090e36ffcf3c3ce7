"""Implicit GEMM on matrix cores."""
