"""Putting ops into PyTorch's dispatcher and taking them out again."""
