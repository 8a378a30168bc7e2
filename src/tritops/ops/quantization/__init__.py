"""Training with quantization in mind, on ordinary floating-point tensors."""
