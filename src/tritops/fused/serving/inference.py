"""Calls an op that has no gradient."""

from __future__ import annotations

from typing import Any

from tritops.dispatch import custom_ops
from tritops.fused.rules import refuse_gradient


def call(name: str, *arguments: object) -> Any:
    """Autograd would take the results for constants, so a call that it follows raises."""
    refuse_gradient(name.rstrip("_"), arguments)
    return getattr(custom_ops.ops(), name).default(*arguments)
