"""Packs the marked elements of a contiguous tensor together, in order.

One launch counts the marks in each block, and a scan turns the counts into the ends of the blocks' places in the
result. Another launch reads the marks again and writes. In between, the host can read the last end.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, unravel, widen
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.engines.reduction import combiners, scan
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor


@triton.jit
def is_nonzero(x: Pointer, position: Tile, inside: Mask) -> Mask:
    return widen(tl.load(x + position, inside, other=0)) != 0


@triton.jit
def starts_run(x: Pointer, position: Tile, inside: Mask) -> Mask:
    previous = widen(tl.load(x + position - 1, inside & (position > 0), other=0))
    return inside & ((widen(tl.load(x + position, inside, other=0)) != previous) | (position == 0))


@triton.jit
def write_values(operands: Tuple, position: Tile, place: Tile, marked: Mask, inside: Mask) -> None:
    """The operands are the result and its source."""
    tl.store(operands[0] + place, tl.load(operands[1] + position, inside), marked)


@triton.jit
def write_coordinates(operands: Tuple, position: Tile, place: Tile, marked: Mask, inside: Mask) -> None:
    """The operands are a result that is stored by columns, the address of its height, and the inner sizes."""
    coordinates, height = unravel(position, operands[2]), tl.load(operands[1]).to(tl.int64)
    for dim in tl.static_range(len(coordinates)):
        tl.store(operands[0] + dim * height + place, coordinates[len(coordinates) - 1 - dim], marked)


@triton.jit
def write_runs(operands: Tuple, position: Tile, place: Tile, marked: Mask, inside: Mask) -> None:
    """As `write_values`. Then, if given: each run's start; each element's run, at the place where `order` says."""
    write_values(operands, position, place, marked, inside)
    if len(operands[2]) > 0:
        tl.store(operands[2][0] + place, position, marked)
    if len(operands[3]) > 0:
        tl.store(operands[3][0] + tl.load(operands[3][1] + position, inside, other=0), place, inside)


@kernel
def compact(
    pid: Scalar,
    ends: Pointer,
    x: Pointer,
    numel: Scalar,
    operands: Tuple,
    MARK: tl.constexpr,
    FORMULA: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Without a FORMULA, count one block's marks. With one, give it the place of the latest mark at each position."""
    block = program_id(pid, WIDE)
    position = block * BLOCK + tl.arange(0, BLOCK)
    marked = MARK(x, position, position < numel)
    if FORMULA is None:
        tl.store(ends + block, tl.sum(marked.to(tl.int32)))
    else:
        place = tl.load(ends + block - 1, block > 0, other=0) - 1 + tl.cumsum(marked.to(tl.int32), 0)
        FORMULA(operands, position, place, marked, position < numel)


@kernel
def run_lengths(
    pid: Scalar, lengths: Pointer, starts: Pointer, total: Pointer, numel: Scalar, BLOCK: tl.constexpr
) -> None:
    run, runs = program_id(pid) * BLOCK + tl.arange(0, BLOCK), tl.load(total)
    stop = tl.load(starts + run + 1, run + 1 < runs, other=numel)
    tl.store(lengths + run, stop - tl.load(starts + run, run < runs, other=0), run < runs)


def _block(plan: Builder) -> int:
    return plan.device.block(4, 16)  # A thread reads at least one whole vector, even of bools.


def hinted(tensor: Tensor) -> Argument:
    return pointer(tensor, 1 if tensor.numel <= SMALL else VECTOR_BYTES)


def write(plan: Builder, mark: Any, x: Tensor, ends: Tensor, formula: Any, *operands: Any) -> None:
    """Run one of the `write_` formulas, on the `ends` that `count` gave for the same marks."""
    numel = integer(x.numel, 1 if x.numel <= SMALL else VECTOR_BYTES // x.dtype.itemsize)
    named = {"MARK": mark, "FORMULA": formula, "BLOCK": _block(plan), "WIDE": needs_wide(x)}
    plan.launch(compact, ends.numel, ends, hinted(x), numel, operands, **named)


def count(plan: Builder, mark: Any, x: Tensor) -> Tensor:
    """The marks up to the end of each block."""
    ends = plan.empty((ceil_div(x.numel, _block(plan)),), torch.int32 if x.numel < INT32_LIMIT else torch.int64)
    write(plan, mark, x, ends, None)
    if ends.numel > 1:
        scan.apply(plan, combiners.SUM, [ends], ends, 0, ends.dtype)
    return ends


def total(ends: Tensor) -> Argument:
    return pointer(ends.narrow(0, ends.numel - 1, 1), 1)


def measure_runs(plan: Builder, lengths: Tensor, starts: Tensor, ends: Tensor) -> None:
    """`starts` has room for a run at every position."""
    block = plan.device.block(4, 4)
    plan.launch(run_lengths, ceil_div(starts.numel, block), lengths, starts, total(ends), starts.numel, BLOCK=block)
