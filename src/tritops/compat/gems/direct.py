"""FlagGems' ops as functions, such as `flag_gems.add(x, y)`. Each calls the ATen op that it stands for."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritops.compat.gems import arguments, runtime
from tritops.dispatch import switch
from tritops.dispatch.leaves import COMPOSITES
from tritops.runtime import torch_private

# FlagGems names a function after its op and overload, as `sum_dim` or `pow_tensor_scalar_`.
OVERLOAD = re.compile(r"(_(dims?|scalar|tensor|self|other|out|mode|start|dtype|float|correction|no_stats))+(?=_?$)")
# These stand for another op than the one of their name. Most give its further results too.
_OTHER_OPS = {
    "batch_norm": "native_batch_norm",
    "batch_norm_backward": "native_batch_norm_backward",
    "dropout": "native_dropout",
    "group_mm": "_grouped_mm",
    "group_norm": "native_group_norm",
    "group_norm_backward": "native_group_norm_backward",
    "layer_norm": "native_layer_norm",
    "layer_norm_backward": "native_layer_norm_backward",
    "log_softmax": "_log_softmax",
    "log_softmax_backward": "_log_softmax_backward_data",
    "softmax": "_softmax",
    "softmax_backward": "_softmax_backward_data",
    "sort_stable": "sort",
    "to_copy": "_to_copy",
    "vector_norm": "linalg_vector_norm",
    "weight_norm_interface": "_weight_norm_interface",
    "weight_norm_interface_backward": "_weight_norm_interface_backward",
}
_OTHER_ARGUMENTS = "fractional_max_pool2d", "max_unpool3d"  # These take those of torch.nn.functional.


@functools.cache
def aten_name(name: str) -> str | None:
    """Of the op that a function stands for, if we have a kernel for that or for its leaves."""
    stem = name if hasattr(torch.ops.aten, name) else OVERLOAD.sub("", name)
    found = _OTHER_OPS.get(stem, stem)
    return found if found not in _OTHER_ARGUMENTS and hasattr(torch.ops.aten, found) and _leaves(found) else None


@functools.cache
def _leaves(op: str) -> Sequence[str]:
    return [op] if op in switch.list_ops() else COMPOSITES[op].forward if op in COMPOSITES else ()


def _device_type() -> str:
    setting = switch.current()
    return setting.target.platform.device_type if setting else runtime.DeviceDetector().name


@functools.cache
def function(name: str, op: str) -> Callable[..., Any]:
    """While tritops is on its setting decides who serves the call. Otherwise the op is on for the call alone."""
    target, schemas = getattr(torch.ops.aten, op), torch_private.schemas(op)
    if op in ("std", "var", "var_mean"):  # ATen's plain overload would take a dimension for a flag.
        target, schemas = target.correction, [each for each in schemas if each.overload_name == "correction"]
    signature = arguments.signature(name, schemas)

    def switched_on() -> contextlib.AbstractContextManager[None]:
        return switch.for_block(switch.resolve(_leaves(op), None, runtime.asked_vendor(), False, False))

    def call(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        positional, named = signature.arrange(args, kwargs, _device_type)
        if switch.current():
            return target(*positional, **named)
        with switch.Block(switched_on):
            return target(*positional, **named)

    call.__name__ = call.__qualname__ = name
    return call
