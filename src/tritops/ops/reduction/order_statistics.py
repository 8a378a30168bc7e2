"""The k-th value, the median and the mode, each of which is picked from a sorted row."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import arange, pointwise
from tritops.engines.indexing import gather
from tritops.engines.indexing.gather import Selection
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import at_least_1d, power_of_two, wrap_dim
from tritops.engines.reduction import combiners, reduce, scan
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.sort import sorting
from tritops.runtime.dtypes import FLOATS, NUMERIC, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Shape, Tensor
from tritops.runtime.registry import op

EXACT_IN_FP32 = 1 << 24  # The reduce engine counts in the dtype that it reads the elements in.
MIN_ELEMENTS = 1 << 20  # PyTorch launches once, in less time than we take on the host for fewer elements.
MAX_RANK = 24  # PyTorch's kernels for a GPU refuse more dimensions.
FEW_WIRES = 64  # A network of so few beats PyTorch's selection however much of it is padding.
MAX_FUSED_MODE = 2048  # PyTorch takes longer rows one by one, and waits for the device after each.
MAX_MODE = 1 << 20  # Past this, its radix sort of a row makes up for that wait.


class _Rows:
    """One call's rows, which are moved to the last dimension, and its results, which have a one there."""

    def __init__(self, plan: Builder, x: Tensor, dim: int, keepdim: bool, with_positions: bool = True) -> None:
        require(x.numel, "empty")
        require(x.ndim <= MAX_RANK or plan.device.is_cpu)
        dim, self._plan = wrap_dim(dim, x.ndim), plan
        shape = [1 if each == dim else size for each, size in enumerate(x.shape) if keepdim or each != dim]
        self.results = [plan.output(shape, dtype) for dtype in (x.dtype, torch.int64)[: 1 + with_positions]]
        self.x = at_least_1d(x).permute([*(each for each in range(x.ndim) if each != dim), dim])
        self.last, self.length = self.x.ndim - 1, self.x.shape[-1]

    def shape(self, length: int) -> Shape:
        return (*self.x.shape[:-1], length)

    def leave_to_selection(self) -> None:
        """PyTorch selects by radix, which only a full network over many short rows beats."""
        is_padded = self.length > FEW_WIRES and 8 * self.length < 7 * power_of_two(self.length)
        self._plan.slower_if(self.x.numel < MIN_ELEMENTS, "few elements")
        self._plan.slower_if(self.length > sorting.SHORT_ROW or is_padded, "long or padded rows")

    def sorted(self, length: int, descending: bool = False, always: bool = False) -> list[Tensor]:
        """The first values of each sorted row and, if the call wants them, their positions."""
        dtypes = (self.x.dtype, torch.int32)[: len(self.results)]
        values, *positions = prefix = [self._plan.empty(self.shape(length), dtype) for dtype in dtypes]
        sorting.sort(self._plan, values, positions[0] if positions else None, self.x, self.last, descending, always)
        return prefix

    def kth(self, k: int) -> list[Tensor]:
        """Only the shorter side of k is sorted."""
        from_top = self.length + 1 - k
        for result, prefix in zip(self.results, self.sorted(min(k, from_top), from_top < k)):
            pointwise.copy(self._plan, result.view(self.shape(1)), prefix.narrow(self.last, prefix.shape[-1] - 1, 1))
        return self.results

    def pick(self, ordered: list[Tensor], ranks: Tensor) -> list[Tensor]:
        for result, source in zip(self.results, ordered):
            gather.read(self._plan, result.view(ranks.shape), source, Selection.along(self.last, ranks, ranks.shape))
        return self.results


@op("kthvalue")
def kthvalue(plan: Builder, x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    rows = _Rows(plan, x, dim, keepdim)
    require(x.dtype in NUMERIC and 1 <= k <= rows.length)
    rows.leave_to_selection()
    return rows.kth(k)


class MedianOptions(NamedTuple):
    IGNORE_NAN: tl.constexpr


@triton.jit
def _is_number(values: Tuple, extras: Tuple, options: MedianOptions) -> Tile:
    return (values[0] == values[0]).to(values[0].dtype)


@triton.jit
def _rank_of_median(state: Tuple, extras: Tuple, options: MedianOptions) -> Tuple:
    """The extra is the row's length. NaNs are sorted last, so the first of them follows the numbers."""
    numbers = state[0].to(tl.int32)
    rank = tl.maximum(numbers - 1, 0) // 2
    if not options.IGNORE_NAN:
        rank = tl.where(numbers < extras[0], numbers, rank)
    return (rank,)


def _median(ignore_nan: bool, plan: Builder, rows: _Rows) -> list[Tensor]:
    require(rows.x.dtype in NUMERIC, "unsupported dtype")
    rows.leave_to_selection()
    if rows.x.dtype not in FLOATS:
        return rows.kth((rows.length + 1) // 2)
    ranks, compute = plan.empty(rows.shape(1), torch.int32), opmath(rows.x.dtype)
    compute = torch.float64 if rows.length > EXACT_IN_FP32 else compute
    count = Reduction(combiners.SUM, compute, _rank_of_median, _is_number, MedianOptions(ignore_nan))
    plan.needs(compute)
    reduce.apply(plan, count, [ranks], [rows.x], [rows.last], [number(rows.length, torch.int64)])
    return rows.pick(rows.sorted(rows.length), ranks)


def median(ignore_nan: bool, plan: Builder, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _median(ignore_nan, plan, _Rows(plan, x, dim, keepdim))


def median_of_all(ignore_nan: bool, plan: Builder, x: Tensor) -> Tensor:
    flat = (x if x.is_dense() else pointwise.contiguous(plan, x)).view((x.numel,))
    return _median(ignore_nan, plan, _Rows(plan, flat, 0, False, with_positions=False))[0]


for _name in ("median", "nanmedian"):
    op(_name)(functools.partial(median_of_all, _name == "nanmedian"))
    op(f"{_name}.dim")(functools.partial(median, _name == "nanmedian"))


@triton.jit
def _rank_if_first(value: Tile, previous: Tile, rank: Tile) -> Tile:
    return tl.where(value != previous, rank, 0)


@triton.jit
def _earlier_equals(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    start, rank = values
    return rank - start


@op("mode")
def mode(plan: Builder, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The last element of the first longest run: the least of the commonest values, at its last position."""
    rows = _Rows(plan, x, dim, keepdim)
    plan.slower_if(rows.length <= MAX_FUSED_MODE and x.numel < MIN_ELEMENTS, "few elements")
    values, _ = ordered = rows.sorted(rows.length, always=MAX_FUSED_MODE < rows.length <= MAX_MODE)
    last, rest, starts = rows.last, rows.length - 1, plan.empty(values.shape, torch.int32)
    ranks = arange.apply(plan, plan.empty((rows.length,), torch.int32), 0, 1)
    types = opmath(x.dtype), opmath(x.dtype), torch.int32
    neighbours = [values.narrow(last, 1, rest), values.narrow(last, 0, rest), ranks.narrow(0, 1, rest)]
    pointwise.fill(plan, starts.narrow(last, 0, 1), 0)
    pointwise.apply(plan, pointwise.Functor(_rank_if_first, types, types), [starts.narrow(last, 1, rest)], neighbours)
    scan.apply(plan, combiners.MAXIMUM, [starts], starts, last, torch.int32)
    best, longest = (
        plan.empty(rows.shape(1), torch.int32),
        Reduction(combiners.ARGMAX, torch.int32, term=_earlier_equals),
    )
    reduce.apply(plan, longest, [None, best], [starts, ranks], [last], in_order=True)
    return rows.pick(ordered, best)
