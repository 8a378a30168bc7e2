"""Dropout, on PyTorch's generator: the same seed gives the same mask, though not the mask that PyTorch would draw."""

from __future__ import annotations

import torch
import triton.language as tl

from tritops.engines.formulas import formula
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    offset_of,
    program,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import ceil_div, merge, needs_wide, stride_arguments, strides_like
from tritops.engines.philox import random_bits
from tritops.runtime.builder import Builder, integer, number, pointer
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.registry import op
from tritops.runtime.specs import VECTOR_BYTES, Number, Tensor

PER_THREAD = 8


@kernel
def dropout(
    turn: Scalar,
    result: Pointer,
    kept: Pointer,
    x: Tuple,
    numel: Scalar,
    keep: Scalar,
    state: Tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = program(turn, WIDE) * BLOCK + tl.arange(0, BLOCK)
    uniform = (random_bits(state, program(turn, True), BLOCK) >> 8).to(tl.float32) * (1 / 2**24)
    values = widen(tl.load(x[0] + offset_of(unravel(index, x[1]), x[2]), index < numel))
    store(result + index, values * (uniform < keep).to(values.dtype) * (1 / keep), index < numel)
    store(kept + index, uniform < keep, index < numel)


@op("native_dropout")
def native_dropout(plan: Builder, x: Tensor, p: Number, train: bool | None) -> tuple[Tensor, Tensor]:
    require(x.dtype in FLOATS and p.within(0, 1))
    require(train is not False and not p.equals(1), "nothing to draw")
    result, kept = (plan.output(x.shape, dtype, strides_like(x)) for dtype in (x.dtype, torch.bool))
    sizes, [strides] = merge(x.shape, [x.strides], result.order()[::-1])
    block, vector = plan.device.block(4, PER_THREAD), VECTOR_BYTES // x.dtype.itemsize
    plan.launch(
        dropout,
        ceil_div(x.numel, block),
        result,
        pointer(kept, vector),
        (x, [integer(size, vector) for size in sizes[:-1]], stride_arguments(strides, vector)),
        integer(x.numel, vector),
        number(p, opmath(x.dtype), complement=True),
        plan.random_state(),
        BLOCK=block,
        WIDE=needs_wide(x),
    )
    return result, kept


@formula(dtypes=FLOATS, same_dtype=True)
def native_dropout_backward(grad: Tile, kept: Mask, scale: Scalar) -> Tile:
    return grad * kept.to(grad.dtype) * scale
