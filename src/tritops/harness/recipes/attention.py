"""Attention. A shape is the batch, the heads, the length and the width of a head."""

from typing import Any

from tritops.harness.agreement import Arguments
from tritops.harness.recipe import Inputs, Shapes, recipe

HEADS = Shapes(((1, 2, 5, 8), (1, 2, 150, 64)), ((16, 12, 128, 64), (8, 12, 1024, 64), (2, 16, 4096, 128)))


def _without_dropout(arguments: Arguments) -> bool:
    """Neither side shows its mask."""
    args, kwargs = arguments
    return not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))


@recipe("scaled_dot_product_attention", shapes=HEADS, comparable=_without_dropout)
def attention(make: Inputs) -> dict[str, Any]:
    return {name: make.values(*make.shape) * 4 - 2 for name in ("query", "key", "value")} | {"is_causal": True}
