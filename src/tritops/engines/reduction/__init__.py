"""Kernels that combine the elements along some dimensions: reductions, row ops such as softmax, and scans."""
