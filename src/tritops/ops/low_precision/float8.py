"""What the ordinary ops do with fp8 tensors: they cast, fill, compare and move them. PyTorch has no fp8 arithmetic."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import Mask, Tile
from tritops.engines.layout import broadcast, result_strides, strides_like
from tritops.engines.low_precision.float8 import FORMATS, from_float8, to_float8
from tritops.runtime.dtypes import ALL, FLOAT8S
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import OPS, float8_op


@functools.cache
def _limit(dtype: torch.dtype) -> float:
    """For `to_float8`. Whether a cast saturates depends on the release of torch, so its own conversion is asked."""
    largest = torch.finfo(dtype).max
    [overflown] = torch.tensor([2 * largest], dtype=dtype, device="cpu").tolist()
    last_place = 2.0 ** (math.floor(math.log2(largest)) - FORMATS[dtype].fp_mantissa_width)
    return largest if overflown == largest else largest + last_place


@triton.jit
def recode(byte: Tile, SOURCE: tl.constexpr, TARGET: tl.constexpr, LIMIT: tl.constexpr) -> Tile:
    return to_float8(from_float8(byte, SOURCE), TARGET, LIMIT)


def _cast(plan: Builder, target: Tensor, source: Tensor) -> Tensor:
    """As in PyTorch, every cast goes through fp32."""
    require({target.dtype, source.dtype} <= ALL | FLOAT8S, "unsupported dtype")
    require(not (target.negated or source.negated), "not a plain tensor")
    if target.dtype is source.dtype:
        return pointwise.copy(plan, target, source)
    if target.dtype not in FLOAT8S:
        functor = pointwise.typed(from_float8, 1, torch.uint8, FORMATS[source.dtype])
    elif source.dtype not in FLOAT8S:
        functor = pointwise.typed(to_float8, 1, torch.float32, FORMATS[target.dtype], _limit(target.dtype))
    else:
        formats = FORMATS[source.dtype], FORMATS[target.dtype]
        functor = pointwise.typed(recode, 1, torch.uint8, *formats, _limit(target.dtype))
    pointwise.apply(plan, functor, [target], [source])
    return target


@float8_op("copy_")
def copy_(plan: Builder, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    require(broadcast([target, source]) == target.shape)
    pointwise.check_overlap(target, [source])
    return _cast(plan, target, source)


@float8_op("_to_copy")
def to_copy(plan: Builder, x: Tensor, dtype: torch.dtype | None, *options: Any) -> Tensor:
    _layout, _device, pin_memory, _non_blocking, memory_format = options
    require(not pin_memory)
    return _cast(plan, plan.output(x.shape, dtype or x.dtype, strides_like(x, memory_format)), x)


@float8_op("fill_.Scalar")
def fill_(plan: Builder, x: Tensor, value: Number) -> Tensor:
    """No landmark tells whether a larger value overflows, which is an error."""
    require(value.within(-2, 3), "scalar out of range")
    pointwise.check_overlap(x, [])
    pointwise.apply(plan, pointwise.typed(to_float8, 1, torch.float32, FORMATS[x.dtype], _limit(x.dtype)), [x], [value])
    return x


def _map(plan: Builder, functor: Functor, dtype: torch.dtype, inputs: list[Tensor]) -> Tensor:
    shape = broadcast(inputs)
    result = plan.output(shape, dtype, result_strides(shape, inputs))
    pointwise.check_overlap(result, inputs)
    pointwise.apply(plan, functor, [result], inputs)
    return result


def _require_one_dtype(*operands: Tensor | Number) -> None:
    """fp8 takes no part in type promotion."""
    require(all(isinstance(x, Tensor) and x.dtype is operands[0].dtype for x in operands), "dtypes differ")
    require(operands[0].dtype in FLOAT8S, "unsupported dtype")


@triton.jit
def equality(x: Tile, y: Tile, FORMAT: tl.constexpr, EQUAL: tl.constexpr) -> Mask:
    return (from_float8(x, FORMAT) == from_float8(y, FORMAT)) == EQUAL


def _compare(equal: bool, plan: Builder, x: Tensor, y: Tensor) -> Tensor:
    _require_one_dtype(x, y)
    return _map(plan, pointwise.typed(equality, 2, torch.uint8, FORMATS[x.dtype], equal), torch.bool, [x, y])


float8_op("eq.Tensor")(functools.partial(_compare, True))
float8_op("ne.Tensor")(functools.partial(_compare, False))


@triton.jit
def select(condition: Tile, x: Tile, y: Tile) -> Tile:
    return tl.where(condition != 0, x, y)


@float8_op("where.self")
def where(plan: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    _require_one_dtype(x, y)
    require(isinstance(condition, Tensor) and condition.dtype is torch.bool)
    return _map(plan, pointwise.typed(select, 3, torch.uint8), x.dtype, [condition, x, y])


def _move_bytes(overload: str, plan: Builder, source: Tensor | list[Tensor], *arguments: object) -> object:
    """The op's own planner serves, since a kernel gets fp8 as bytes and these do not look at them."""
    _require_one_dtype(*source if isinstance(source, list) else [source])
    return OPS[f"aten::{overload}"].planner(plan, source, *arguments)


for _overload in ("clone", "zero_", "cat", "index_select", "index.Tensor"):
    float8_op(_overload)(functools.partial(_move_bytes, _overload))
