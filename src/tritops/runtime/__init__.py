"""Signatures, plans and their executors. Nothing here knows any particular op."""
