"""Writes through tensors of indices, with atomics where writes to one element must be combined."""

from __future__ import annotations

import math
from typing import Literal

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import deterministic_scatter, segmented_sum
from tritops.engines.indexing.deterministic_scatter import Source
from tritops.engines.indexing.gather import Indices, Selection, assert_in_bounds, indexed_offsets
from tritops.engines.indexing.strided_iterator import VectorSpace, VectorView, address, block_of_vectors
from tritops.engines.language import Mask, Pointer, Scalar, Tile, convert, kernel
from tritops.engines.layout import SMALL, result_strides, strides_like
from tritops.runtime.compilation.variants import const
from tritops.runtime.dtypes import FLOATS, HALVES, LIMITS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor

Reduction = Literal["assign", "sum", "prod", "amax", "amin"]

# The sort compares about this many pairs of slices in the time that one element takes to be widened and narrowed again.
PAIRS_PER_ELEMENT = 16
MIN_ELEMENTS_TO_SORT = 1 << 22  # PyTorch's atomics add this many halves in the time that the sort's launches take.


@triton.jit
def _bits(x: Tile) -> Tile:
    if x.dtype.primitive_bitwidth == 64:
        bits = x.to(tl.int64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
    return bits


@triton.jit
def _atomic_extreme(target: Pointer, x: Tile, mask: Mask, MAXIMUM: tl.constexpr) -> None:
    """An atomic maximum or minimum that propagates NaN.

    A plain load comes first, to skip the atomics that would change nothing. It may be stale, which is harmless because
    an element only ever moves in one direction.
    """
    seen = tl.load(target, mask)
    if x.dtype.is_floating():
        # These atomics compare bit patterns, so a NaN must be positive to win a maximum and negative to win a minimum.
        NAN: tl.constexpr = (1 << (x.dtype.primitive_bitwidth - 1)) - 1 if MAXIMUM else -1
        x = tl.where((x != x) | (seen != seen), tl.full((), NAN, _bits(x).dtype), _bits(x)).to(x.dtype, bitcast=True)
    if MAXIMUM:
        tl.atomic_max(target, x, mask & ~(x < seen), sem="relaxed")
    else:
        tl.atomic_min(target, x, mask & ~(x > seen), sem="relaxed")


@triton.jit
def _atomic_multiply(target: Pointer, x: Tile, mask: Mask) -> None:
    """A compare-and-swap loop. `tl.atomic_cas` takes no mask, so a lane with nothing to do swaps a value for itself."""
    seen = _bits(tl.load(target, mask, other=0))
    words, pending = target.to(tl.pointer_type(seen.dtype)), tl.broadcast_to(mask, target.shape)
    while tl.max(pending.to(tl.int32)) > 0:
        product = tl.where(pending, _bits(seen.to(x.dtype, bitcast=True) * x), seen)
        found = tl.atomic_cas(words, seen, product, sem="relaxed")
        pending &= found != seen
        seen = found


@kernel
def scatter(
    pid: Scalar,
    space: VectorSpace,
    target: VectorView,
    indices: Indices,
    source: VectorView,
    alpha: Scalar,
    REDUCTION: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program reads one block of the source and its indices once, and writes each element where they point.

    The source's data may be a number instead of a pointer, and `alpha` may be None.
    """
    _, coordinates, mask = block_of_vectors(pid, space, WIDE)
    if source.data.dtype.is_ptr():
        x = tl.load(address(source, coordinates), mask)
    else:
        x = source.data
    offset, in_bounds = indexed_offsets(indices, coordinates, mask)
    destination = address(target, coordinates) + offset
    x = tl.broadcast_to(convert(x, target.data.dtype.element_ty), destination.shape)
    if alpha is not None:
        x *= alpha.to(x.dtype)
    if REDUCTION == "assign":
        tl.store(destination, x, in_bounds)
    elif REDUCTION == "sum":
        tl.atomic_add(destination, x, in_bounds, sem="relaxed")
    elif REDUCTION == "prod":
        _atomic_multiply(tl.where(in_bounds, destination, target.data), x, in_bounds)
    else:
        _atomic_extreme(destination, x, in_bounds, MAXIMUM=REDUCTION == "amax")
    assert_in_bounds(in_bounds, mask)


def _scalar_accesses(reduction: Reduction, dtype: torch.dtype) -> int | None:
    """The elements that a thread takes one by one, or None if it can write whole vectors."""
    if reduction == "assign" or (reduction, dtype) == ("sum", torch.float32):
        return None
    # Other atomics take one element at a time, so they share a line only if neighbouring threads hold neighbours.
    # Triton 3.6 cannot compile more than one compare-and-swap a thread for AMD.
    return 1 if reduction == "prod" else 4


def _launch(
    plan: Builder,
    target: Tensor,
    selection: Selection,
    source: Source,
    reduction: Reduction,
    alpha: Number | None = None,
) -> None:
    restrided, dtype = selection.restride(target), target.dtype
    operands = [restrided, selection.expand(source)] if isinstance(source, Tensor) else [restrided]
    strides = result_strides(selection.shape, [*operands, *map(selection.expand, selection.indices.values())])
    order = restrided.view(selection.shape, strides).order()
    iterator, indices = selection.iterate(target, order, operands, scalar_accesses=_scalar_accesses(reduction, dtype))
    target_view = iterator.operand(restrided)
    if isinstance(source, Tensor):
        source_view = iterator.operand(operands[-1])
    else:
        source_view = VectorView(number(source, opmath(dtype)), (), const(1))
    arguments = target_view, indices, source_view, alpha and number(alpha, dtype)
    iterator.launch(plan, scatter, *arguments, REDUCTION=reduction, WIDE=selection.needs_wide(target, *operands))


def _identity(reduction: Reduction, dtype: torch.dtype) -> float:
    low, high = (-math.inf, math.inf) if dtype in FLOATS else LIMITS[dtype]
    return {"sum": 0, "prod": 1, "amax": low, "amin": high}[reduction]


def _should_sort(
    target: Tensor, selection: Selection, source: Source, reduction: Reduction, deterministic: bool
) -> bool:
    """Sorting serves where the order of the writes would show, and where it spares a large target its copy in fp32."""
    varied = isinstance(source, Tensor) and source.extent > 1
    if reduction == "sum" and target.dtype in HALVES:
        count = deterministic_scatter.slice_starts(selection).numel
        cheaper = count <= segmented_sum.MAX_INDICES and max(count * count // PAIRS_PER_ELEMENT, SMALL) < target.numel
        return deterministic or cheaper
    return deterministic and varied and (reduction == "assign" or (reduction == "sum" and target.dtype in FLOATS))


def write(
    plan: Builder,
    target: Tensor,
    initial: Tensor,
    selection: Selection,
    source: Source,
    reduction: Reduction = "assign",
    *,
    alpha: Number | None = None,
    include_self: bool = True,
    deterministic: bool = False,
) -> None:
    """Copy `initial` to `target`, unless they are the same, and reduce `alpha * source` into the selected elements.

    Atomics need 32 bits, so a narrower target is reduced in a wider copy. That also rounds half-precision floats only
    once.
    """
    deterministic |= plan.flags.deterministic
    require(not deterministic or reduction != "prod", "no deterministic kernel")
    require(not target.may_overlap_itself(), "output overlaps itself")
    if isinstance(source, Number) and target.dtype is torch.bool:
        source = int(not source.equals(0))
    sorts, accumulator = _should_sort(target, selection, source, reduction, deterministic), target
    plan.slower_if(
        sorts and not deterministic and selection.numel < MIN_ELEMENTS_TO_SORT, "few writes to a narrow dtype"
    )
    plan.slower_if(reduction == "prod" and selection.numel > SMALL, "many products")
    if reduction != "assign" and not sorts and target.dtype.itemsize < 4:
        # PyTorch adds halves with the hardware's atomics. Its other narrow reductions loop, and are easier to beat.
        writes_to_repay_copy = 4 if reduction == "sum" and target.dtype in HALVES else 1
        plan.slower_if(selection.numel < writes_to_repay_copy * target.numel, "few writes to a narrow dtype")
        wider = torch.float32 if target.dtype in HALVES else torch.int32
        accumulator = plan.empty(target.shape, wider, strides_like(target))

    if accumulator is not initial:
        pointwise.copy(plan, accumulator, initial)
    if not include_self:
        _launch(plan, accumulator, selection, _identity(reduction, accumulator.dtype), "assign")
    if sorts:
        scale = number(alpha or 1, opmath(accumulator.dtype)) if reduction == "sum" else None
        deterministic_scatter.write(plan, accumulator, selection, source, scale)
    else:
        _launch(plan, accumulator, selection, source, reduction, alpha)
    if accumulator is not target:
        pointwise.copy(plan, target, accumulator)
