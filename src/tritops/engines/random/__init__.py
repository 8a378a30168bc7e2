"""Kernels that draw random numbers, and the Philox generator under them."""
