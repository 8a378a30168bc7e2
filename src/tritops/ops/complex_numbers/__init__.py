"""The complex calls of ops, and the ops that make complex tensors."""
