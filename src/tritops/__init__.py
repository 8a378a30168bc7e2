"""Triton kernels that replace PyTorch's own operators: call `enable()` and run an unchanged program."""

import importlib
from types import ModuleType

from tritops.dispatch.switch import disable, enable, enabled, list_ops
from tritops.runtime.counters import OpStats, reset_stats, stats
from tritops.runtime.errors import TritopsWarning

__all__ = ["OpStats", "TritopsWarning", "disable", "enable", "enabled", "list_ops", "reset_stats", "stats"]


def __getattr__(name: str) -> ModuleType:
    """`tritops.optim` and `tritops.compat` load on first use, because they import Triton."""
    if name in ("optim", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
