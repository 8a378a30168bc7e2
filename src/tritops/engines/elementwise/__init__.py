"""Kernels in which each result depends on one element of each input, of single tensors or of lists."""
