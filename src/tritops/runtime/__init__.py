"""Signatures, plans and their executors, with what every layer shares: devices, dtypes, errors and the op registry.

Nothing here knows any particular op.
"""
