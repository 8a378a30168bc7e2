"""Calls that no plan can serve as they are, but that equal a call of the same op with other arguments.

The planner raises `NeedsRewrite`. With `everything=True` either executor then comes here, where the op's `rewrite`
makes those arguments from real tensors. Only the second call is counted, and the op's other calls never enter Python.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritops.runtime import counters, torch_private
from tritops.runtime.execution.platform import Platform
from tritops.runtime.registry import Op


def call_rewritten(platform: Platform, op: Op, arguments: Sequence[object]) -> torch.Tensor | None:
    """The op's one result, or None if the call is to be handed back."""
    assert op.rewrite
    if platform.capturing():
        counters.count(counters.counter_for(op.name, "graph capture"))
        return None
    overload = getattr(getattr(torch.ops.aten, op.name), op.schema.overload_name or "default")
    outs = {argument.name: value for argument, value in zip(op.schema.arguments, arguments) if argument.is_out}
    return overload.redispatch(torch_private.keys(platform.dispatch_key), *op.rewrite(*arguments[: op.inputs]), **outs)
