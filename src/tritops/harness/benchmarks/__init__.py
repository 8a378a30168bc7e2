"""Timing work beside PyTorch and other libraries."""
