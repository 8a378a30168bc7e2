"""Ops that write along one dimension through a tensor of indices."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import scatter
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.indexing.scatter import Reduction
from tritops.engines.language import Tile, divide
from tritops.engines.layout import SMALL, at_least_1d, wrap_dim
from tritops.runtime.dtypes import FLOATS, HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

# What the `reduce` argument means to `scatter`, and to `scatter_reduce`, whose mean starts as a sum.
SCATTER_REDUCTIONS: dict[str | None, Reduction] = {None: "assign", "add": "sum", "multiply": "prod"}
REDUCTIONS: dict[str, Reduction] = {
    "sum": "sum",
    "prod": "prod",
    "mean": "sum",
    "amax": "amax",
    "max": "amax",
    "amin": "amin",
    "min": "amin",
}

Writer = Callable[..., None]


def scatter_op(*overloads: str) -> Callable[[Writer], Writer]:
    """Register the overloads and their in-place forms. The function takes the result, and then their arguments."""

    def planner(
        write: Writer, in_place: bool, plan: Builder, x: Tensor, dim: int, indices: Tensor, *rest: object
    ) -> Tensor:
        require(x.numel and indices.numel, "empty")
        require(indices.dtype in INDEX_DTYPES)
        result = x if in_place else plan.output(x.shape, x.dtype)
        write(plan, result, x, wrap_dim(dim, x.ndim), indices, *rest)
        return result

    def decorate(write: Writer) -> Writer:
        planner.__module__ = write.__module__  # That is the op's family, which decides whether it is on by default.
        for name, dot, overload in (name.partition(".") for name in overloads):
            op(name + dot + overload)(functools.partial(planner, write, False))
            op(f"{name}_{dot}{overload}")(functools.partial(planner, write, True))
        return write

    return decorate


def _select(x: Tensor, dim: int, indices: Tensor, source: Tensor | Number) -> tuple[Selection, Tensor | Number]:
    """The elements that a scatter writes, and the part of the source that goes to them."""
    x, indices = at_least_1d(x), at_least_1d(indices)
    require(indices.ndim == x.ndim)
    require(all(d == dim or wanted <= size for d, (wanted, size) in enumerate(zip(indices.shape, x.shape))))
    if isinstance(source, Tensor):
        source = at_least_1d(source)
        require(source.dtype is x.dtype and source.ndim == x.ndim)
        require(all(wanted <= size for wanted, size in zip(indices.shape, source.shape)))
        source = source.view(indices.shape, source.strides)
    else:
        require(source.fits(x.dtype), "scalar out of range")
    return Selection.along(dim, indices, indices.shape), source


def _check_bool(plan: Builder, x: Tensor, reduction: Reduction) -> None:
    require(x.dtype is not torch.bool or reduction in ("assign", "sum") or plan.device.is_cpu, "unsupported dtype")


def _hand_back_elementwise_sums(plan: Builder, indices: Tensor) -> None:
    """With an index for each element both libraries are bound by atomics, and PyTorch is up to a tenth faster."""
    plan.slower_if(indices.numel > SMALL and indices.is_dense(), "an index for each element")


@scatter_op("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def plan_scatter(
    plan: Builder,
    result: Tensor,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor | Number,
    reduce: str | None = None,
) -> None:
    require(reduce in SCATTER_REDUCTIONS)
    _check_bool(plan, x, SCATTER_REDUCTIONS[reduce])
    scatter.write(plan, result, x, *_select(x, dim, indices, source), SCATTER_REDUCTIONS[reduce])


@scatter_op("scatter_add")
def scatter_add(plan: Builder, result: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
    _hand_back_elementwise_sums(plan, indices)
    scatter.write(plan, result, x, *_select(x, dim, indices, source), "sum")


@triton.jit
def mean(total: Tile, count: Tile) -> Tile:
    """The mean of integers rounds down, whereas Triton's `//` rounds towards zero."""
    count = tl.where(count == 0, 1, count).to(total.dtype)
    if total.dtype.is_floating():
        quotient = divide(total, count)
    else:
        quotient = total // count - ((total % count != 0) & ((total < 0) != (count < 0))).to(total.dtype)
    return quotient


@scatter_op("scatter_reduce.two")
def scatter_reduce(
    plan: Builder, result: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool
) -> None:
    require(reduce in REDUCTIONS and (reduce != "mean" or x.dtype is not torch.bool))
    _check_bool(plan, x, REDUCTIONS[reduce])
    if reduce == "sum":
        _hand_back_elementwise_sums(plan, indices)
    reduce_into(plan, result, x, *_select(x, dim, indices, source), reduce, include_self)


def reduce_into(
    plan: Builder,
    result: Tensor,
    x: Tensor,
    selection: Selection,
    used: Tensor | Number,
    reduce: str,
    include_self: bool,
) -> None:
    totals = plan.empty(x.shape, torch.float32) if reduce == "mean" and x.dtype in HALVES else result
    scatter.write(plan, totals, x, selection, used, REDUCTIONS[reduce], include_self=include_self)
    if reduce == "mean":
        counts = plan.empty(x.shape, torch.int32 if selection.numel < 2**31 - 1 else torch.int64)
        scatter.write(plan, counts, pointwise.fill(plan, counts, int(include_self)), selection, 1, "sum")
        pointwise.apply(plan, pointwise.typed(mean, 2, opmath(x.dtype)), [result], [totals, counts])


def select_slices(x: Tensor, dim: int, indices: Tensor, source: Tensor | None) -> Selection:
    """The slices of `x` that a list of indices names. The source must have one for each."""
    shape = (*x.shape[:dim], indices.numel, *x.shape[dim + 1 :])
    require(indices.ndim <= 1)
    require(not source or (source.dtype is x.dtype and source.ndim == x.ndim and at_least_1d(source).shape == shape))
    return Selection.slices(dim, indices, shape)


@scatter_op("index_add")
def index_add(
    plan: Builder, result: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Number
) -> None:
    selection = select_slices(x, dim, indices, source)
    require(alpha.fits(x.dtype) and (x.dtype in FLOATS or alpha.kind is not float), "scalar out of range")
    require(x.dtype is not torch.bool or alpha.within(0, 1), "scalar out of range")
    scatter.write(plan, result, x, selection, source, "sum", alpha=None if alpha.equals(1) else alpha)
