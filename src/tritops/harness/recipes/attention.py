"""Attention. A shape is the batch, the heads, the length and the width of a head."""

from typing import Any

import torch
from torch import Tensor

from tritops.harness.accuracy import epsilon
from tritops.harness.agreement import Arguments
from tritops.harness.recipe import Inputs, Shapes, recipe
from tritops.harness.recipes.products import allows_tf32
from tritops.runtime.dtypes import opmath

HEADS = Shapes(((1, 2, 5, 8), (1, 2, 150, 64)), ((16, 12, 128, 64), (8, 12, 1024, 64), (2, 16, 4096, 128)))


def _without_dropout(arguments: Arguments) -> bool:
    """Neither side shows its mask."""
    args, kwargs = arguments
    return not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))


def _rounded_weights(arguments: Arguments, result: Tensor) -> Tensor | float:
    """Our weights are rounded to the operands' dtype, and the gradient of a weight of 1 is a difference of equals."""
    if not result.numel() or not all(x.numel() for x in arguments[0][:3]):
        return 0
    largest, query, key, value = (
        x.detach().nan_to_num(0, 0, 0).abs().max().to(result.device, opmath(x.dtype))
        for x in (result, *arguments[0][:3])
    )
    return torch.finfo(result.dtype).eps * largest + 16 * epsilon(result.dtype) * value * query.maximum(key)


@recipe(
    "scaled_dot_product_attention", shapes=HEADS, comparable=_without_dropout, tf32=allows_tf32, slack=_rounded_weights
)
def attention(make: Inputs) -> dict[str, Any]:
    def operand() -> Tensor:
        return make.terms(*make.shape) if make.varied else make.values(*make.shape) * 4 - 2

    return {"query": operand(), "key": operand(), "value": operand(), "is_causal": True}
