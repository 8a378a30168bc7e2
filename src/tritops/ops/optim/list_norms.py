"""A norm or a maximum of every tensor in a list: one pass that leaves a partial for each chunk, then their fold."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import (
    INFINITY,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    larger,
    program_id,
    square_root,
    store,
)
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.sizes import greatest
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

FOLD_PER_THREAD = 16  # The largest member's partials are folded by one program, so it takes them in long strides.


@triton.jit
def norm_term(x: Tile, scale: Scalar, ORDER: tl.constexpr) -> Tile:
    if ORDER == "2":
        term = (x * scale) * (x * scale)
    elif ORDER == "max":
        term = x
    else:
        term = tl.abs(x)
    return term


@triton.jit
def fold(terms: Tile, mask: Mask, ORDER: tl.constexpr) -> Scalar:
    if ORDER == "1" or ORDER == "2":
        if mask is not None:
            terms = tl.where(mask, terms, 0)
        folded = tl.sum(terms)
    else:
        if mask is not None:
            terms = tl.where(mask, terms, -INFINITY)
        folded = tl.reduce(terms, 0, larger)
    return folded


@triton.jit
def fold_range(partials: Pointer, start: Scalar, stop: Scalar, ORDER: tl.constexpr, BLOCK: tl.constexpr) -> Scalar:
    """The norm that a run of partials adds up to, in an order that depends on their count alone."""
    if ORDER == "max":
        total = tl.full((BLOCK,), -INFINITY, partials.dtype.element_ty)
    else:
        total = tl.zeros((BLOCK,), partials.dtype.element_ty)
    for done in range(0, (stop - start).to(tl.int32), BLOCK):
        index = start + done + tl.arange(0, BLOCK)
        if ORDER == "1" or ORDER == "2":
            total += tl.load(partials + index, index < stop, other=0)
        else:
            total = larger(total, tl.load(partials + index, index < stop, other=-INFINITY))
    norm = fold(total, None, ORDER)
    if ORDER == "2":
        norm = square_root(norm)
    return norm


@triton.jit
def keep_partial(targets: Tuple, terms: Tile, mask: Mask, chunk: Scalar) -> None:
    tl.store(targets[0] + chunk, fold(terms, mask, targets[1]))


@kernel
def foreach_norm_fold(
    pid: Scalar, norms: Pointer, partials: Pointer, first: Pointer, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    member = program_id(pid)
    store(
        norms + member, fold_range(partials, tl.load(first + member), tl.load(first + member + 1), ORDER, BLOCK), None
    )


@kernel
def norm_fold(
    norm: Pointer, partials: Pointer, start: Scalar, stop: Scalar, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    store(norm, fold_range(partials, start, stop, ORDER, BLOCK), None)


def fold_members(plan: Builder, norms: Tensor, partials: Tensor, first: Sequence[int], order: str) -> None:
    longest = functools.reduce(greatest, multi_tensor.chunk_counts(first))
    warps = 8 if longest > 4 * plan.device.lanes * FOLD_PER_THREAD else 1
    named: dict[str, Any] = {"warps": warps, "ORDER": order, "BLOCK": plan.device.block(warps, FOLD_PER_THREAD)}
    if plan.device.pointer_tables:
        plan.launch(foreach_norm_fold, norms.numel, norms, partials, plan.table(first), **named)
        return
    for member in range(norms.numel):
        norm = pointer(norms.narrow(0, member, 1), 1)
        plan.launch(norm_fold, 1, norm, partials, first[member], first[member + 1], **named)


def _each(plan: Builder, tensors: Sequence[Tensor], order: str, dtype: torch.dtype | None) -> list[Tensor]:
    """The results of one dtype share a new buffer, since thousands of allocations would cost more than the kernels."""
    require(tensors and all(tensor.dtype in FLOATS for tensor in tensors), "unsupported dtype")
    require(order in "12" or all(tensor.numel for tensor in tensors))
    plan.slower_if(not all(tensor.is_dense() for tensor in tensors), "members with gaps")
    results: dict[int, Tensor] = {}
    for group in multi_tensor.group_by_dtype(tensors):
        members = [tensors[index] for index in group]
        norms = plan.empty((len(group),), dtype or members[0].dtype)
        require(torch.promote_types(members[0].dtype, norms.dtype) is norms.dtype)
        first = multi_tensor.first_chunks(plan, members)
        partials = plan.empty((first[-1],), opmath(norms.dtype))
        sink = multi_tensor.Sink(keep_partial, (partials, order))
        multi_tensor.apply(plan, typed(norm_term, 2, partials.dtype, order), [], [members, 1.0], sink)
        fold_members(plan, norms, partials, first, order)
        results |= {index: plan.detach(norms.view((), (), position)) for position, index in enumerate(group)}
    return [results[index] for index in range(len(tensors))]


@op("_foreach_norm.Scalar")
def foreach_norm(plan: Builder, tensors: list[Tensor], order: Number, dtype: torch.dtype | None) -> list[Tensor]:
    named = [str(known) for known in (1, 2, math.inf) if order.equals(known)]
    require(named and order.kind is not bool, "unsupported order")
    return _each(plan, tensors, named[0], dtype)


@op("_foreach_max")
def foreach_max(plan: Builder, tensors: list[Tensor]) -> list[Tensor]:
    return _each(plan, tensors, "max", None)
