"""Sorting, and the searches that rely on it."""
