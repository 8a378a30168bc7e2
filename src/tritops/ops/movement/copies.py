"""Copies, casts, fills, concatenation and ranges."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import arange, complex_parts, concatenation, multi_tensor, pointwise
from tritops.engines.language import Tile
from tritops.engines.layout import SMALL, broadcast, ceil_div, strides_like, suggested_order, wrap_dim
from tritops.ops.elementwise.arithmetic import neg
from tritops.runtime.dtypes import FLOATS, LIMITS, NUMERIC, PARTS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import op

GAPPED_FILL = 1 << 22  # Past the L2 cache, partly written sectors cost us more than they cost PyTorch.
MAX_BATCHED_COPIES = 4  # Each is compiled into the kernel, so more would multiply its variants.


@triton.jit
def _resolved(x: Tile, NEGATE: tl.constexpr, CONJUGATE: tl.constexpr) -> Tile:
    """Applies the lazy bits. A tile follows the target's memory, so imaginary parts are at its odd indices."""
    if NEGATE:
        x = neg(x)
    if CONJUGATE:
        x = tl.where(tl.arange(0, x.shape[0]) % 2 == 1, neg(x), x)
    return x


def _copy_values(plan: Builder, target: Tensor, source: Tensor) -> Tensor:
    """A copy that honours both sides' negative and conjugate bits. As in PyTorch, a sign changes after the cast."""
    negate, conjugate, into = target.negated != source.negated, False, target
    if (target.dtype in PARTS) != (source.dtype in PARTS):
        require(torch.complex32 not in (target.dtype, source.dtype), "unsupported dtype")
        require(not (negate or target.conjugated or source.conjugated), "not a plain tensor")
        return complex_parts.cast(plan, target, source)
    if target.dtype in PARTS:
        plan.slower_if(target.numel > SMALL and not multi_tensor.is_regular([target, source]), "strided pairs")
        conjugate = target.conjugated != source.conjugated
        into, source = complex_parts.as_real(target), complex_parts.as_real(source)
    if negate or conjugate:
        require(into.dtype in NUMERIC)
        functor = pointwise.Functor(_resolved, (into.dtype,), (opmath(into.dtype),), (negate, conjugate))
        pointwise.apply(plan, functor, [into], [source])
    else:
        pointwise.copy(plan, into, source)
    return target


@op("copy_", checks_aliases=True)
def copy_(plan: Builder, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    require(broadcast([target, source]) == target.shape)
    pointwise.check_overlap(target, [source])
    return _copy_values(plan, target, source)


@op("clone")
def clone(plan: Builder, x: Tensor, memory_format: torch.memory_format | None) -> Tensor:
    return _copy_values(plan, plan.output(x.shape, x.dtype, strides_like(x, memory_format)), x)


@op("_to_copy")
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
    return pointwise.copy(plan, plan.output(x.shape, dtype or x.dtype, strides_like(x, memory_format)), x)


def hand_back_gapped_fill(plan: Builder, x: Tensor) -> None:
    plan.slower_if(x.numel > GAPPED_FILL and not x.is_dense(), "gaps")


@op("fill_.Scalar", "fill_.Tensor", host_scalars=True)
def fill_(plan: Builder, x: Tensor, value: Tensor | Number) -> Tensor:
    pointwise.check_overlap(x, [])
    hand_back_gapped_fill(plan, x)
    if isinstance(value, Tensor):
        require(not value.shape)
        return pointwise.copy(plan, x, value)
    require(value.fits(x.dtype), "scalar out of range")
    return pointwise.fill(plan, x, value)


@op("zero_")
def zero_(plan: Builder, x: Tensor) -> Tensor:
    hand_back_gapped_fill(plan, x)
    return pointwise.fill(plan, x, 0)


def copy_pairs(plan: Builder, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy (target, source) pairs. All those of the same dtypes that are flat memory share one launch."""
    regular = []
    for target, source in pairs:
        pointwise.check_overlap(target, [source])
        if multi_tensor.is_regular((target, source)):
            regular.append((target, source))
        else:
            copy_(plan, target, source, False)
    for group in multi_tensor.group_by_dtype(*zip(*regular)):
        targets, sources = map(list, zip(*[regular[index] for index in group]))
        multi_tensor.apply(plan, pointwise.typed(pointwise.identity, 1, sources[0].dtype), [targets], [sources])


@op("_foreach_copy_", checks_aliases=True)
def foreach_copy_(plan: Builder, targets: list[Tensor], sources: list[Tensor], non_blocking: bool) -> None:
    multi_tensor.check_lists(targets, sources)
    copy_pairs(plan, zip(targets, sources))
    plan.bump(targets)


def zero_all(plan: Builder, targets: Iterable[Tensor]) -> None:
    regular = []
    for target in targets:
        pointwise.check_overlap(target, [])
        if multi_tensor.is_regular((target,)):
            regular.append(target)
        else:
            pointwise.fill(plan, target, 0)
    functor = pointwise.typed(pointwise.identity, 1, torch.int64)
    for group in multi_tensor.group_by_dtype(regular):
        multi_tensor.apply(plan, functor, [[regular[index] for index in group]], [0])


@op("_foreach_zero_")
def foreach_zero_(plan: Builder, targets: list[Tensor]) -> None:
    multi_tensor.check_lists(targets)
    zero_all(plan, targets)
    plan.bump(targets)


def place_parts(plan: Builder, tensors: list[Tensor], dim: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The result of `cat`, and the (target, source) pairs that fill it."""
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]  # A legacy empty tensor joins anything.
    require(parts and parts[0].ndim)
    shape, dim = list(parts[0].shape), wrap_dim(dim, parts[0].ndim)
    require(all(len(shape) == part.ndim for part in parts))
    require(all(a == b or d == dim for part in parts for d, (a, b) in enumerate(zip(shape, part.shape))))
    starts = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
    shape[dim] = starts[-1]
    orders = {tuple(suggested_order(tensor)) for tensor in tensors}
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    result = plan.output(shape, dtype, dense_strides(shape, orders.pop() if len(orders) == 1 else None))
    return result, [(result.narrow(dim, start, x.shape[dim]), x) for start, x in zip(starts, parts) if x.numel]


def copy_parts(plan: Builder, result: Tensor, pairs: list[tuple[Tensor, Tensor]], dim: int) -> None:
    if len(pairs) > MAX_BATCHED_COPIES:
        plan.slower_if(not all(map(multi_tensor.is_regular, pairs)), "many interleaved parts")
        copy_pairs(plan, pairs)
    elif len(pairs) > 1 and concatenation.suits(plan, result, sources := [part for _, part in pairs], dim):
        concatenation.apply(plan, result, sources, dim)
    elif pairs:
        pointwise.copy_all(plan, pairs)


@op("cat")
def cat(plan: Builder, tensors: list[Tensor], dim: int) -> Tensor:
    result, pairs = place_parts(plan, tensors, dim)
    copy_parts(plan, result, pairs, wrap_dim(dim, result.ndim))
    return result


@op("arange", "arange.start", "arange.start_step", exact=("start", "end", "step"))
def plan_arange(plan: Builder, *arguments: Any) -> Tensor:
    """The three overloads take `end`, `start, end` and `start, end, step`, and then the same options."""
    *bounds, dtype, _layout, _device, pin_memory = arguments
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    integral = all(isinstance(bound, int) for bound in bounds)
    dtype = dtype or (torch.int64 if integral else plan.flags.default_dtype)
    require(dtype in NUMERIC and not pin_memory and all(abs(bound) < math.inf for bound in bounds))
    require((end - start) * step > 0)
    require(integral or dtype in FLOATS, "fractional bounds")
    require(all(LIMITS[dtype][0] <= bound <= LIMITS[dtype][1] for bound in (start, end)), "scalar out of range")
    exact = dtype is torch.int64 or (integral and abs(end - start) < 2**53)  # Otherwise PyTorch's doubles may round.
    numel = ceil_div(end - start, step) if exact else math.ceil((end - start) / step)
    require(numel < 2**62)
    return arange.apply(plan, plan.empty((numel,), dtype), start, step)
