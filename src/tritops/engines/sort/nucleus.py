"""Top-k and top-p over long rows without a sort: a search for the least logit to keep, then a mask or a draw."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, operand
from tritops.engines.language import INFINITY, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import SMALL, needs_wide
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

WARPS, PER_THREAD = 16, 4  # Each lane keeps a sum for every pivot, so twice as many would spill.
MAX_WIDTH = 1 << 24  # Counts are kept in fp32.
_PIVOTS = tl.constexpr(7)  # A pass settles three bits. With more, its arithmetic outlasts its reading.


class _Row(NamedTuple):
    data: Pointer
    stride: Scalar
    width: Scalar
    lanes: Tile


@triton.jit
def _read(row: _Row, first: Scalar) -> Tile:
    """Past the end it is minus infinity. NaN passes no comparison and wins no maximum, so it counts as that too."""
    column = first + row.lanes
    return tl.load(row.data + column * row.stride, column < row.width, other=-INFINITY).to(tl.float32)


@triton.jit
def _flip(bits: Scalar) -> Scalar:
    """From a float's bits to an integer of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _rank(x: Scalar) -> Scalar:
    return _flip(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _value(rank: Scalar) -> Scalar:
    return _flip(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _mass(x: Tile, floor: Scalar, largest: Scalar) -> Tile:
    """The softmax's numerator, for the logits that are kept."""
    return tl.where((x >= floor) & (x > -INFINITY), tl.exp(tl.where(x == largest, 0, x - largest)), 0)


@triton.jit
def _largest(row: _Row) -> Scalar:
    largest = tl.full(row.lanes.shape, -INFINITY, tl.float32)
    for first in range(0, row.width, row.lanes.shape[0]):
        largest = tl.maximum(largest, _read(row, first))
    return tl.max(largest)


@triton.jit
def _total_mass(row: _Row, floor: Scalar, largest: Scalar) -> Scalar:
    total = tl.zeros(row.lanes.shape, tl.float32)
    for first in range(0, row.width, row.lanes.shape[0]):
        total += _mass(_read(row, first), floor, largest)
    return tl.sum(total)


@triton.jit
def _search(row: _Row, floor: Scalar, largest: Scalar, wanted: Scalar, BY_MASS: tl.constexpr) -> Scalar:
    """The greatest logit from which on the count, or the mass, is at least `wanted`.

    It lies between `low` and `high`. A pass cuts that range at the pivots, and trims it to the logits that it holds,
    so the search ends once those are equal.
    """
    low, high = _rank(floor), _rank(largest)
    while low < high:
        step, bottom, top = (high - low) // (_PIVOTS + 1) + 1, _value(low), _value(high)
        least = tl.full(row.lanes.shape, INFINITY, tl.float32)
        greatest = -least
        pivots: Tuple = ()
        sums: Tuple = ()
        for k in tl.static_range(_PIVOTS):
            pivots = pivots + (tl.minimum(low + (k + 1) * step, high),)
            sums = sums + (tl.zeros(row.lanes.shape, tl.float32),)
        following = _read(row, 0)
        for first in range(0, row.width, row.lanes.shape[0]):
            x, following = following, _read(row, first + row.lanes.shape[0])
            term = _mass(x, floor, largest) if BY_MASS else 1.0
            least = tl.where(x >= bottom, tl.minimum(least, x), least)
            greatest = tl.where(x <= top, tl.maximum(greatest, x), greatest)
            added: Tuple = ()
            for k in tl.static_range(_PIVOTS):
                added = added + (tl.where(x >= _value(pivots[k]), sums[k] + term, sums[k]),)
            sums = added
        low, high = tl.maximum(low, _rank(tl.min(least))), tl.minimum(high, _rank(tl.max(greatest)))
        for k in tl.static_range(_PIVOTS):
            is_enough = tl.sum(sums[k]) >= wanted
            low = tl.where(is_enough, tl.maximum(low, pivots[k]), low)
            high = tl.where(is_enough, high, tl.minimum(high, pivots[k] - 1))
    return _value(tl.minimum(low, _rank(largest)))


@triton.jit
def _draw(row: _Row, floor: Scalar, largest: Scalar, uniform: Scalar) -> Scalar:
    """The last column with any mass before which lies at most that share of it all."""
    wanted = uniform * _total_mass(row, floor, largest)
    passed, chosen = tl.zeros((), tl.float32), tl.zeros_like(row.lanes)
    for first in range(0, row.width, row.lanes.shape[0]):
        if passed <= wanted:
            mass = _mass(_read(row, first), floor, largest)
            chosen = tl.where((mass > 0) & (passed + (tl.cumsum(mass, 0) - mass) <= wanted), first + row.lanes, chosen)
            passed += tl.sum(mass)
    return tl.max(chosen)


@triton.jit
def _of_row(vector: Tuple, number: Scalar) -> Scalar:
    data, stride = vector
    return tl.load(data + number * stride)


@kernel
def nucleus(
    pid: Scalar,
    tokens: Pointer,
    top_k: Tuple,
    top_p: Tuple,
    uniform: Tuple,
    logits: Matrices,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one row, and reads it up to a dozen times for each search, from the L2 cache where it fits.

    With `uniform` numbers it draws a token, and else masks the row. A vector is an address and a stride, or `()`.
    """
    number = program_id(pid, WIDE)
    _, row_stride, column_stride = logits.strides
    width, lanes = logits.shape.columns, tl.arange(0, BLOCK).to(number.dtype)
    row = _Row(logits.data + number * row_stride, column_stride, width, lanes)
    largest, floor = _largest(row), tl.full((), -INFINITY, tl.float32)
    if len(top_k) > 0:
        k = _of_row(top_k, number)
        if (k > 0) & (k < width):
            floor = _search(row, floor, largest, k.to(tl.float32), BY_MASS=False)
    if len(top_p) > 0:
        p = _of_row(top_p, number).to(tl.float32)
        if p < 1:
            floor = _search(row, floor, largest, p * _total_mass(row, floor, largest), BY_MASS=True)
    if len(uniform) > 0:
        tl.store(tokens + number, _draw(row, floor, largest, _of_row(uniform, number)))
    else:
        for first in range(0, width, BLOCK):
            x = _read(row, first)
            tl.store(
                row.data + (first + lanes) * column_stride, tl.where(x >= floor, x, -INFINITY), first + lanes < width
            )


def apply(
    plan: Builder,
    logits: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    uniform: Tensor | None = None,
    tokens: Tensor | None = None,
) -> None:
    """Mask the logits in place, or with `uniform` write a draw from each row to the contiguous `tokens`."""
    (rows, width), vectors = logits.shape, (top_k, top_p, uniform)
    require(width <= MAX_WIDTH, "rows too long")
    plan.needs(torch.int64)
    is_short = width <= plan.device.block(WARPS, PER_THREAD)
    warps = 4 if is_short else WARPS
    plan.launch(
        nucleus,
        rows,
        tokens,
        *((x, *x.strides) if x else () for x in vectors),
        operand(logits.unsqueeze(0), is_short and logits.numel <= SMALL),
        warps=warps,
        BLOCK=plan.device.block(warps, PER_THREAD),
        WIDE=needs_wide(logits, *filter(None, vectors)),
    )
