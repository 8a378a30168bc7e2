"""Pointwise ops, copies and dropout."""

import math
from typing import Any

import torch

from tritops.harness.agreement import MAX_SIGMAS, Run, expect
from tritops.harness.recipe import Inputs, add, recipe

add("bitwise_*", dtypes=(torch.int32,))
add("copy_", "zero_", unread=("self",))
add("fill_", fit=lambda make: {"value": make.single(1, make.dtype)}, unread=("self",))
add("masked_fill", "masked_fill_", fit=lambda make: {"value": make.single(1, make.dtype)})
add("cat", fit=lambda make: {"tensors": [make.values(*make.shape), make.values(*make.shape)]})


@recipe("_to_copy", entries=("double",))
def cast(make: Inputs) -> dict[str, Any]:
    return {"dtype": torch.float16 if make.dtype is torch.float32 else torch.float32}


@recipe("arange")
def arange(make: Inputs) -> dict[str, Any]:
    return {"end": math.prod(make.shape), "dtype": make.dtype, "device": torch.device(make.device)}


def _dropped_alike(ours: Run, stock: Run) -> Run:
    """PyTorch's dropout as it would be with our mask, once that is known to keep its share."""
    (x, p, *_), (result, kept), mask = stock.arguments[0], stock.result, ours.result[1]
    spread = MAX_SIGMAS * (math.sqrt(mask.numel() * p * (1 - p)) + 1)
    expect(abs(mask.sum().item() - (1 - p) * mask.numel()) <= spread, "the mask keeps another share than 1 - p")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return stock._replace(result=(result.copy_(wide * kept.copy_(mask) / (1 - p)), kept))


add("native_dropout", reconcile=_dropped_alike)
add("native_dropout_backward", entries=("native_dropout_backward",))
