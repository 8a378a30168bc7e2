"""Ops on fp8 tensors, and on weights of four bits."""
