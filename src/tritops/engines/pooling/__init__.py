"""Kernels in which each result reads a window of its input: pooling and interpolation."""
