"""Stands in for autograd's kernel of a composite op, which would otherwise lose its gradient once it is overridden."""

from collections.abc import Callable
from typing import Any

import torch

from tritops.dispatch.overrides import override_for
from tritops.runtime import counters, torch_private
from tritops.runtime.errors import HandBack, require
from tritops.runtime.execution.platform import Platform
from tritops.runtime.registry import Op


def guard(platform: Platform, op: Op, check: Callable[..., None]) -> Callable[[], None]:
    """A call that passes `check` goes on to our override with autograd still recording. Any other is taken apart by
    PyTorch as before, so that tracers and transforms see the leaves. Returns the function that undoes this."""
    key, overload = f"Autograd{platform.dispatch_key}", getattr(torch.ops.aten, op.name).default
    override, below = override_for(op.qualified_name, key), torch_private.keys(platform.dispatch_key)

    def guarded(keys: torch_private.KeySet, *args: object, **kwargs: object) -> Any:
        try:
            require(torch_private.only_autograd_is_above(keys, below), "traced or transformed")
            check(*args, **kwargs)
        except HandBack as refusal:
            counters.count(counters.counter_for(op.name, refusal.args[0]))
            return override.hand_back(keys, *args, **kwargs)
        return overload.redispatch(below, *args, **kwargs)

    return override.install(guarded)
