"""Whether our calls give PyTorch's answers, on samples and in a user's program."""
