"""Casts, fills and concatenation with complex tensors."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.complex_formulas import Value, complex_op
from tritops.engines.elementwise.complex_parts import as_real, cast, is_complex
from tritops.engines.layout import strides_like, wrap_dim
from tritops.ops.movement.copies import copy_parts, hand_back_gapped_fill, place_parts
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor


@complex_op("_to_copy")
def to_copy(
    plan: Builder,
    x: Tensor,
    dtype: torch.dtype | None,
    layout: None,
    device: None,
    pin_memory: bool | None,
    non_blocking: bool,
    memory_format: torch.memory_format | None,
) -> Tensor:
    require(not pin_memory)
    return cast(plan, plan.output(x.shape, dtype or x.dtype, strides_like(x, memory_format)), x)


@complex_op("fill_.Scalar", "fill_.Tensor")
def fill_(plan: Builder, x: Tensor, value: Value) -> Tensor:
    require(is_complex(x), "unsupported dtype")
    require(not (isinstance(value, Tensor) and value.shape))
    pointwise.check_overlap(x, [])
    hand_back_gapped_fill(plan, x)
    return cast(plan, x, value)


@complex_op("zero_")
def zero_(plan: Builder, x: Tensor) -> Tensor:
    hand_back_gapped_fill(plan, x)
    pointwise.fill(plan, as_real(x), 0)
    return x


@complex_op("cat")
def cat(plan: Builder, tensors: list[Tensor], dim: int) -> Tensor:
    require(any(map(is_complex, tensors)), "dtypes differ")
    result, pairs = place_parts(plan, tensors, dim)
    if all(is_complex(source) for _, source in pairs):
        real_pairs = [(as_real(target), as_real(source)) for target, source in pairs]
        copy_parts(plan, as_real(result), real_pairs, wrap_dim(dim, result.ndim))
    else:
        for target, source in pairs:
            cast(plan, target, source)
    return result
