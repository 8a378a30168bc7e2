"""Triton kernels that replace PyTorch's own operators: call `enable()` and run an unchanged program."""

from tritops.dispatch.switch import disable, enable, enabled, list_ops
from tritops.runtime.counters import OpStats, reset_stats, stats
from tritops.runtime.errors import TritopsWarning

__all__ = ["OpStats", "TritopsWarning", "disable", "enable", "enabled", "list_ops", "reset_stats", "stats"]
