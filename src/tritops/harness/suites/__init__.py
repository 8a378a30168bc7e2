"""The work that each benchmark suite times."""
