"""Writes through tensors of indices, with atomics where writes that meet must be combined."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import deterministic_scatter, segmented_sum
from tritops.engines.indexing.gather import Selection, follow, stop_unless
from tritops.engines.indexing.strided_iterator import address, visit
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, convert, kernel
from tritops.engines.layout import SMALL, result_strides, strides_like
from tritops.runtime.dtypes import FLOATS, HALVES, LIMITS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor

Values = Tensor | Number | float

# The sort compares about this many pairs of slices in the time that one element takes to be widened and narrowed again.
PAIRS_PER_ELEMENT = 16
SORT_BOUND = 1 << 22  # PyTorch's atomics add this many halves in the time that the sort's launches take.


@triton.jit
def _bits(x: Tile) -> Tile:
    if x.dtype.primitive_bitwidth == 64:
        bits = x.to(tl.int64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
    return bits


@triton.jit
def _extend(at: Pointer, x: Tile, mask: Mask, UPWARDS: tl.constexpr) -> None:
    """An atomic maximum or minimum that keeps NaN. What it reads first may be stale, but never ahead of the truth."""
    seen = tl.load(at, mask)
    if x.dtype.is_floating():
        # These atomics compare bit patterns, so a NaN wins only with the sign that lies beyond the right infinity.
        NAN: tl.constexpr = (1 << (x.dtype.primitive_bitwidth - 1)) - 1 if UPWARDS else -1
        x = tl.where((x != x) | (seen != seen), tl.full((), NAN, _bits(x).dtype), _bits(x)).to(x.dtype, bitcast=True)
    if UPWARDS:
        tl.atomic_max(at, x, mask & ~(x < seen), sem="relaxed")
    else:
        tl.atomic_min(at, x, mask & ~(x > seen), sem="relaxed")


@triton.jit
def _multiply(at: Pointer, x: Tile, mask: Mask) -> None:
    """Compare and swap until every product is in. That takes no mask, so the others swap a value for itself."""
    seen = _bits(tl.load(at, mask, other=0))
    words, waiting = at.to(tl.pointer_type(seen.dtype)), tl.broadcast_to(mask, at.shape)
    while tl.max(waiting.to(tl.int32)) > 0:
        wanted = tl.where(waiting, _bits(seen.to(x.dtype, bitcast=True) * x), seen)
        found = tl.atomic_cas(words, seen, wanted, sem="relaxed")
        waiting &= found != seen
        seen = found


@kernel
def scatter(
    pid: Scalar,
    walk: Tuple,
    target: Tuple,
    indices: Tuple,
    values: Tuple,
    alpha: Scalar,
    FOLD: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program sends one block of the values, which are an operand or a lone number, to their places."""
    _, coordinates, mask = visit(pid, walk, WIDE)
    if len(values) == 1:
        x = values[0]
    else:
        x = tl.load(address(values, coordinates), mask)
    offset, safe = follow(indices, coordinates, mask)
    at = address(target, coordinates) + offset
    x = tl.broadcast_to(convert(x, target[0].dtype.element_ty), at.shape)
    if alpha is not None:
        x *= alpha.to(x.dtype)
    if FOLD == "assign":
        tl.store(at, x, safe)
    elif FOLD == "sum":
        tl.atomic_add(at, x, safe, sem="relaxed")
    elif FOLD == "prod":
        _multiply(tl.where(safe, at, target[0]), x, safe)
    else:
        _extend(at, x, safe, FOLD == "amax")
    stop_unless(safe, mask)


def _launch(
    plan: Builder, target: Tensor, selection: Selection, values: Values, fold: str, alpha: Number | None = None
) -> None:
    origins, dtype = selection.origins(target), target.dtype
    moved = [origins, selection.expand(values)] if isinstance(values, Tensor) else [origins]
    layout = result_strides(selection.shape, [*moved, *map(selection.expand, selection.indices.values())])
    # Other atomics take one element at a time, so they share a line only if neighbouring threads hold neighbours.
    # Triton 3.6 cannot compile more than one compare-and-swap a thread for AMD.
    singles = None if fold == "assign" or (fold, dtype) == ("sum", torch.float32) else 1 if fold == "prod" else 4
    walk, indices = selection.walk(target, origins.view(selection.shape, layout).order(), moved, singles=singles)
    walk.launch(
        plan,
        scatter,
        walk.operand(origins),
        indices,
        walk.operand(moved[1]) if isinstance(values, Tensor) else [number(values, opmath(dtype))],
        alpha and number(alpha, dtype),
        FOLD=fold,
        WIDE=selection.needs_wide(target, *moved),
    )


def _identity(fold: str, dtype: torch.dtype) -> float:
    low, high = (-math.inf, math.inf) if dtype in FLOATS else LIMITS[dtype]
    return {"sum": 0, "prod": 1, "amax": low, "amin": high}[fold]


def _needs_order(target: Tensor, selection: Selection, values: Values, fold: str, deterministic: bool) -> bool:
    """Whether to sort: because the order of the writes would show, or to spare a large target its copy in fp32."""
    varied = isinstance(values, Tensor) and values.extent > 1
    if fold == "sum" and target.dtype in HALVES:
        count = deterministic_scatter.slices(selection).numel
        cheaper = count <= segmented_sum.MAX_INDICES and max(count * count // PAIRS_PER_ELEMENT, SMALL) < target.numel
        return deterministic or cheaper
    return deterministic and varied and (fold == "assign" or (fold == "sum" and target.dtype in FLOATS))


def write(
    plan: Builder,
    target: Tensor,
    initial: Tensor,
    selection: Selection,
    values: Values,
    fold: str = "assign",
    *,
    alpha: Number | None = None,
    include_self: bool = True,
    deterministic: bool = False,
) -> None:
    """Make `target` a copy of `initial`, which it may be already, with `alpha * values` folded into the selection.

    `fold` is "assign", "sum", "prod", "amax" or "amin". Atomics need 32 bits, so a narrower target is worked on in a
    wider copy, where half-precision floats are also rounded only once.
    """
    deterministic |= plan.flags.deterministic
    require(not deterministic or fold != "prod", "no deterministic kernel")
    require(not target.may_overlap_itself(), "output overlaps itself")
    if isinstance(values, Number) and target.dtype is torch.bool:
        values = int(not values.equals(0))
    sorts, work = _needs_order(target, selection, values, fold, deterministic), target
    plan.slower_if(sorts and not deterministic and selection.numel < SORT_BOUND, "few writes to a narrow dtype")
    plan.slower_if(fold == "prod" and selection.numel > SMALL, "many products")
    if fold != "assign" and not sorts and target.dtype.itemsize < 4:
        # PyTorch adds halves with the hardware's atomics. Its other narrow folds are loops, which are easier to beat.
        repays = 4 if fold == "sum" and target.dtype in HALVES else 1
        plan.slower_if(selection.numel < repays * target.numel, "few writes to a narrow dtype")
        work = plan.empty(target.shape, torch.float32 if target.dtype in HALVES else torch.int32, strides_like(target))
    if work is not initial:
        pointwise.copy(plan, work, initial)
    if not include_self:
        _launch(plan, work, selection, _identity(fold, work.dtype), "assign")
    if sorts:
        deterministic_scatter.write(
            plan, work, selection, values, number(alpha or 1, opmath(work.dtype)) if fold == "sum" else None
        )
    else:
        _launch(plan, work, selection, values, fold, alpha)
    if work is not target:
        pointwise.copy(plan, target, work)
