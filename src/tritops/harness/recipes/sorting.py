"""Sorts, selections and cumulative ops."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments, Run, expect, replicate

SORTED = Shapes(((3, 5), (520, 64), (2, 2500)), ((32, 128), (4096, 1024), (64, 50257), (1, 1 << 24)))
LOGITS = Shapes(((3, 5), (520, 64), (2, 6500)), ((1, 50257), (64, 50257), (4096, 1024), (1024, 50257)))
MASKS = Shapes(((3, 5), (72, 512), (5, 1801)), ((32, 128), (4096, 1024), (1 << 26,)))
SETS = Shapes(((3, 5), (5, 901)), ((32, 128), (512, 512), (4096, 1024)))
CUMULATIVE = Shapes(((3, 5), (72, 512), (1, 33001)), ((32, 128), (4096, 1024), (16384, 4096), (1, 1 << 24)))
TOP = 50  # The default of Hugging Face's sampling.


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _with_our_ties(ours: Run, stock: Run, dim: int) -> Run:
    """The values must be exactly PyTorch's, and the indices must be distinct positions that hold them."""
    (x, *_), _ = stock.arguments
    (stock_values, stock_indices), (_, our_indices) = stock.result, ours.result
    x, values, indices = (torch.atleast_1d(tensor).cpu() for tensor in (x, *ours.result))
    expect(_same(values, torch.atleast_1d(stock_values).cpu()), "the values differ")
    expect(((indices >= 0) & (indices < x.shape[dim])).all(), "an index is out of range")
    expect(_same(x.gather(dim, indices), values), "an index is not that of its value")
    expect(indices.sort(dim).values.diff(dim=dim).all(), "an index is repeated")
    stock_indices.copy_(our_indices)
    return stock


def _argument(run: Run, position: int, name: str, default: Any) -> Any:
    args, kwargs = run.arguments
    return args[position] if position < len(args) else kwargs.get(name, default)


def _any_order_of_ties(ours: Run, stock: Run) -> Run:
    (_, kwargs), (values, _) = stock.arguments, ours.result
    if kwargs.get("stable") or not values.numel():
        return stock
    return _with_our_ties(ours, replicate(stock), _argument(stock, 1, "dim", -1))


def _any_choice_of_ties(ours: Run, stock: Run) -> Run:
    our_values, _ = ours.result
    if not our_values.numel():
        return stock
    stock, dim = replicate(stock), _argument(stock, 2, "dim", -1)
    if not _argument(stock, 4, "sorted", True):  # Ours are sorted all the same.
        values, _ = stock.result
        values.copy_(values.sort(dim, _argument(stock, 3, "largest", True)).values)
    return _with_our_ties(ours, stock, dim)


def _scores(make: Inputs) -> Tensor:
    return make.values(*make.shape) if make.varied else make.uniform(-3.2, 3.2, *make.shape).to(make.dtype)


def _tokens(make: Inputs, *shape: int) -> Tensor:
    """About four of each value."""
    return make.indices(math.prod(make.shape) // 4 + 1, *shape).to(make.dtype)


@recipe("sort", shapes=SORTED, overload="", reconcile=_any_order_of_ties)
@recipe("topk", shapes=LOGITS, reconcile=_any_choice_of_ties)
def ordering(make: Inputs) -> NamedArguments:
    return {"self": _scores(make), "k": min(TOP, make.shape[-1])}


@recipe("_unique", "_unique2", shapes=SETS, dtypes=(torch.int64, torch.float32), entries=("unique",))
def unique(make: Inputs) -> NamedArguments:
    return {"self": _tokens(make, *make.shape), "return_inverse": True, "return_counts": True}


@recipe("isin", shapes=SETS, dtypes=(torch.int64, torch.float32))
def isin(make: Inputs) -> NamedArguments:
    return {"elements": _tokens(make, *make.shape), "test_elements": _tokens(make, make.shape[-1])}


def _transposes_its_out(arguments: Arguments) -> bool:
    """CUDA resizes a column-major `out=` to its transpose and transposes it back, which goes wrong for a square one."""
    (x, *_), kwargs = arguments
    out, rank = kwargs.get("out"), x.ndim
    return out is not None and out.shape == (rank, rank) and not out.is_contiguous()


@recipe("nonzero", shapes=MASKS, dtypes=(torch.bool, torch.float32), wrong_on_cuda=_transposes_its_out)
def nonzero(make: Inputs) -> NamedArguments:
    return {"self": make.values(*make.shape, dtype=torch.bool).to(make.dtype)}


@recipe("cumprod", "cumprod_", shapes=CUMULATIVE)
def cumprod(make: Inputs) -> NamedArguments:
    """Signs, and a few other factors. With more the product would vanish, or fp32 would drift from the CPU's fp64."""
    signs, others = 1 - 2 * make.indices(2, *make.shape), make.uniform(0.6, 1.4, *make.shape)
    return {"self": (signs * torch.where(make.indices(make.shape[-1], *make.shape) < 16, others, 1)).to(make.dtype)}


add("prod", fit=lambda make: cumprod(make) if make.varied else {})
add("masked_select", shapes=MASKS)
add("cummax", "cummin", shapes=CUMULATIVE)


RANKED = Shapes(((3, 5), (70, 64), (2, 2500)), ((32, 128), (4096, 1024), (64, 50257)))


def _any_holder(dim_at: int, ours: Run, stock: Run, commonest: bool = False) -> Run:
    """An index may be any that holds its value. A mode on CUDA may also be any of the `commonest` values."""
    (x, *_), _ = stock.arguments
    if isinstance(ours.result, Tensor) or not (x.ndim and x.numel()):
        return stock
    dim = _argument(stock, dim_at, "dim", -1)
    values, indices, theirs = (
        each.to(x.device).view_as(x.narrow(dim, 0, 1)) for each in (*ours.result, stock.result[0])
    )
    expect(((indices >= 0) & (indices < x.shape[dim])).all(), "an index is out of range")
    expect(_same(x.gather(dim, indices), values), "an index is not that of its value")
    if commonest and not x.is_cpu:
        expect((x == values).sum(dim).equal((x == theirs).sum(dim)), "another value is commoner")
        stock.result[0].data.copy_(ours.result[0])
    stock.result[1].data.copy_(ours.result[1])  # It has a separate version counter.
    return stock


@recipe("kthvalue", shapes=RANKED, reconcile=functools.partial(_any_holder, 2))
@recipe("median", "nanmedian", shapes=RANKED, reconcile=functools.partial(_any_holder, 1))
@recipe("mode", shapes=RANKED, reconcile=functools.partial(_any_holder, 1, commonest=True))
def order_statistic(make: Inputs) -> NamedArguments:
    x = make.indices(make.shape[-1] // 2, *make.shape).to(make.dtype) if make.name == "mode" else _scores(make)
    return {"self": x, "k": make.shape[-1] // 3 + 1}


@recipe("searchsorted", "bucketize", shapes=MASKS)
def searchsorted(make: Inputs) -> NamedArguments:
    boundaries = make.terms(255).sort().values
    return {"self": make.terms(*make.shape), "sorted_sequence": boundaries, "boundaries": boundaries}


@recipe("unique_consecutive", shapes=MASKS, dtypes=(torch.int64, torch.float32))
def unique_consecutive(make: Inputs) -> NamedArguments:
    return {
        "self": make.indices(2, *make.shape).to(make.dtype),
        "return_inverse": True,
        "return_counts": True,
        "dim": None,
    }


@recipe("nonzero_static", shapes=MASKS, dtypes=(torch.bool, torch.float32))
def nonzero_static(make: Inputs) -> NamedArguments:
    return {**nonzero(make), "size": math.prod(make.shape) // 2}


@recipe("repeat_interleave", shapes=Shapes(((5,), (9000,)), ((4096,), (1 << 22,))), dtypes=(torch.int64, torch.int32))
def repeat_interleave(make: Inputs) -> NamedArguments:
    return {"repeats": make.indices(9, *make.shape).to(make.dtype)}


add("masked_scatter_", shapes=MASKS)
