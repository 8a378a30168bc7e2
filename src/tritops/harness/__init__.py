"""Benchmarks that run beside PyTorch: `python -m tritops.harness`."""
