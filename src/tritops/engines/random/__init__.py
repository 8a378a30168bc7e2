"""Kernels that sample from distributions, and the Philox generator under them."""
