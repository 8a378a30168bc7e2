"""The fused ops that inference engines call."""
