"""FlagGems' ops as functions, such as `flag_gems.add(x, y)`. Each takes the arguments of the ATen op that it serves."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tritops.dispatch import switch
from tritops.dispatch.leaves import COMPOSITES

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
# FlagGems' defaults where ATen has another or none, for the positional arguments from some place on.
_DEFAULTS: dict[str, tuple[int, dict[str, object]]] = {
    "_log_softmax": (2, {"half_to_float": False}),
    "_softmax": (2, {"half_to_float": False}),
    "cumsum": (1, {"dim": 1}),
    "instance_norm": (
        1,
        dict.fromkeys(("weight", "bias", "running_mean", "running_var"))
        | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": False},
    ),
    "native_batch_norm": (
        1,
        dict.fromkeys(("weight", "bias", "running_mean", "running_var"))
        | {"training": False, "momentum": 0.1, "eps": 1e-5},
    ),
    "native_dropout": (2, {"train": True}),
    "native_group_norm": (7, {"eps": 1e-5}),
    "native_layer_norm": (2, {"weight": None, "bias": None, "eps": 1e-5}),
    "rms_norm": (3, {"eps": 1e-5}),
}


def _cross_entropy_loss(
    inp: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    return F.cross_entropy(
        inp, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


@functools.cache
def aten_name(name: str) -> str | None:
    """Of the op that a function stands for, if we have a kernel for that or for its leaves."""
    stem = name if hasattr(torch.ops.aten, name) else OVERLOAD.sub("", name)
    found = _OTHER_OPS.get(stem, stem)
    return found if found not in _OTHER_ARGUMENTS and hasattr(torch.ops.aten, found) and _leaves(found) else None


@functools.cache
def _leaves(op: str) -> Sequence[str]:
    return [op] if op in switch.list_ops() else COMPOSITES[op].forward if op in COMPOSITES else ()


@functools.cache
def function(name: str, op: str, vendor: Callable[[], str | None]) -> Callable[..., Any]:
    """While tritops is on its setting decides who serves the call. Otherwise the op is on for the call alone."""
    packet, (start, defaults) = getattr(torch.ops.aten, op), _DEFAULTS.get(op, (0, {}))
    if op in ("std", "var", "var_mean"):  # ATen's plain overload would take a dimension for a flag.
        packet = packet.correction
    elif op == "cross_entropy_loss":  # ATen's takes the reduction as a number.
        packet = _cross_entropy_loss

    def switched_on() -> contextlib.AbstractContextManager[None]:
        return switch.for_block(switch.resolve(_leaves(op), None, vendor(), False, False))

    def call(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        if defaults:
            kwargs = dict([*defaults.items()][max(len(args) - start, 0) :]) | kwargs
        if switch.current():
            return packet(*args, **kwargs)
        with switch.Block(switched_on):
            return packet(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call
