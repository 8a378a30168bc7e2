"""The ops, by family: their maths and the checks on their arguments. Importing a family registers it."""

from tritops.ops import activations, adam, amp, arithmetic, list_norms, pooling

__all__ = ["activations", "adam", "amp", "arithmetic", "list_norms", "pooling"]
