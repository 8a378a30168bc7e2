"""Stream compaction: packs the elements of a contiguous tensor that satisfy a predicate together, in order.

One launch counts the selected elements in each block, and a scan turns the counts into `ends`, which say where each
block's part of the result ends. Another launch evaluates the predicate again and writes. In between, the host can read
the result's size, which is the last of the ends.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import assert_in_bounds
from tritops.engines.language import (
    Function,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    offset_of,
    program_id,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.engines.reduction import combiners, scan
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor


@triton.jit
def is_nonzero(x: Pointer, position: Tile, mask: Mask) -> Mask:
    return widen(tl.load(x + position, mask, other=0)) != 0


@triton.jit
def starts_run(x: Pointer, position: Tile, mask: Mask) -> Mask:
    """Whether an element is the first of a run of equal ones."""
    previous = widen(tl.load(x + position - 1, mask & (position > 0), other=0))
    return mask & ((widen(tl.load(x + position, mask, other=0)) != previous) | (position == 0))


class ValueOperands(NamedTuple):
    result: Pointer
    source: Pointer


@triton.jit
def write_values(operands: ValueOperands, position: Tile, destination: Tile, selected: Mask, mask: Mask) -> None:
    tl.store(operands.result + destination, tl.load(operands.source + position, mask), selected)


class CoordinateOperands(NamedTuple):
    result: Pointer  # A column-major matrix, with a row for each selected element.
    height: Pointer  # The number of its rows, on the device.
    sizes: Tuple  # Of the input, innermost first and without the outermost.


@triton.jit
def write_coordinates(
    operands: CoordinateOperands, position: Tile, destination: Tile, selected: Mask, mask: Mask
) -> None:
    coordinates, height = unravel(position, operands.sizes), tl.load(operands.height).to(tl.int64)
    for dim in tl.static_range(len(coordinates)):
        tl.store(operands.result + dim * height + destination, coordinates[len(coordinates) - 1 - dim], selected)


class BoundedOperands(NamedTuple):
    result: Pointer  # A matrix with a row for each of the first selected elements.
    height: Scalar
    strides: Tuple
    sizes: Tuple  # As in `CoordinateOperands`.


@triton.jit
def write_first_coordinates(
    operands: BoundedOperands, position: Tile, destination: Tile, selected: Mask, mask: Mask
) -> None:
    coordinates = unravel(position, operands.sizes)
    for dim in tl.static_range(len(coordinates)):
        address = operands.result + offset_of((destination.to(tl.int64), tl.full((), dim, tl.int64)), operands.strides)
        tl.store(address, coordinates[len(coordinates) - 1 - dim], selected & (destination < operands.height))


class SpreadOperands(NamedTuple):
    result: Pointer
    source: Pointer
    available: Scalar  # The source's elements.


@triton.jit
def spread_values(operands: SpreadOperands, position: Tile, destination: Tile, selected: Mask, mask: Mask) -> None:
    """The inverse of `write_values`."""
    taken = selected & (destination < operands.available)
    tl.store(operands.result + position, tl.load(operands.source + destination, taken), taken)
    assert_in_bounds(taken, selected)


class UniqueOperands(NamedTuple):
    """The source is sorted. The pointers are None where `torch.unique` is not asked for counts or for the inverse."""

    elements: ValueOperands
    starts: Pointer | None  # Gets the position at which each run starts.
    inverse: Pointer | None  # Gets the number of each element's run, at the position that it had before the sort.
    order: Pointer | None  # Holds those positions, unless the source needed no sort.


@triton.jit
def write_unique(operands: UniqueOperands, position: Tile, destination: Tile, selected: Mask, mask: Mask) -> None:
    write_values(operands.elements, position, destination, selected, mask)
    if operands.starts is not None:
        tl.store(operands.starts + destination, position, selected)
    if operands.inverse is not None and operands.order is None:
        tl.store(operands.inverse + position, destination, mask)
    elif operands.inverse is not None:
        tl.store(operands.inverse + tl.load(operands.order + position, mask, other=0), destination, mask)


@kernel
def compact(
    pid: Scalar,
    ends: Pointer,
    x: Pointer,
    numel: Scalar,
    operands: Tuple,
    PREDICATE: tl.constexpr,
    FORMULA: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program evaluates the predicate on one block of `x`. Without a FORMULA, it counts the selected elements.

    With one, it calls that on its `operands` and each element's destination in the result. An element that is not
    selected has the destination of the last one that was.
    """
    block = program_id(pid, WIDE)
    position = block * BLOCK + tl.arange(0, BLOCK)
    selected = PREDICATE(x, position, position < numel)
    if FORMULA is None:
        tl.store(ends + block, tl.sum(selected.to(tl.int32)))
    else:
        destination = tl.load(ends + block - 1, block > 0, other=0) - 1 + tl.cumsum(selected.to(tl.int32), 0)
        FORMULA(operands, position, destination, selected, position < numel)


@kernel
def run_lengths(
    pid: Scalar, lengths: Pointer, starts: Pointer, total: Pointer, numel: Scalar, BLOCK: tl.constexpr
) -> None:
    """A program takes one block of the `total` runs, and subtracts each one's start from that of the next."""
    run, runs = program_id(pid) * BLOCK + tl.arange(0, BLOCK), tl.load(total)
    stop = tl.load(starts + run + 1, run + 1 < runs, other=numel)
    tl.store(lengths + run, stop - tl.load(starts + run, run < runs, other=0), run < runs)


def _block(plan: Builder) -> int:
    return plan.device.block(4, 16)  # A thread reads at least one whole vector, even of bools.


def hinted_pointer(tensor: Tensor) -> Argument:
    """A small tensor gets no hint about its alignment, so that small calls share few kernels."""
    return pointer(tensor, 1 if tensor.numel <= SMALL else VECTOR_BYTES)


def write(
    plan: Builder, predicate: Function, x: Tensor, ends: Tensor, formula: Function | None, operands: Tuple
) -> None:
    """Run one of the `write_` formulas, with the `ends` that `count` returned for the same predicate."""
    numel = integer(x.numel, 1 if x.numel <= SMALL else VECTOR_BYTES // x.dtype.itemsize)
    arguments, block, wide = (ends, hinted_pointer(x), numel, operands), _block(plan), needs_wide(x)
    plan.launch(compact, ends.numel, *arguments, PREDICATE=predicate, FORMULA=formula, BLOCK=block, WIDE=wide)


def count(plan: Builder, predicate: Function, x: Tensor) -> Tensor:
    """The `ends`: how many elements are selected up to the end of each block."""
    ends = plan.empty((ceil_div(x.numel, _block(plan)),), torch.int32 if x.numel < INT32_LIMIT else torch.int64)
    write(plan, predicate, x, ends, formula=None, operands=())
    if ends.numel > 1:
        scan.apply(plan, combiners.SUM, [ends], ends, 0, ends.dtype)
    return ends


def total(ends: Tensor) -> Argument:
    """A pointer to the number of selected elements."""
    return pointer(ends.narrow(0, ends.numel - 1, 1), 1)


def measure_runs(plan: Builder, lengths: Tensor, starts: Tensor, ends: Tensor) -> None:
    """Write the length of each run that `write_unique` found. `starts` has room for a run at every position."""
    block = plan.device.block(4, 4)
    plan.launch(run_lengths, ceil_div(starts.numel, block), lengths, starts, total(ends), starts.numel, BLOCK=block)
