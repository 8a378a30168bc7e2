"""Padding that reflects a tensor or repeats its border, and the gradients. A negative pad crops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tritops.engines.language import Function
from tritops.engines.layout import suggested_order
from tritops.engines.movement import remap, rules
from tritops.engines.movement.rules import Padded
from tritops.runtime.dtypes import FLOATS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Shape, Tensor, dense_strides
from tritops.runtime.registry import op

MAX_REPLICAS = 64  # One thread adds up all the replicas of a corner, while its block waits.


def _padded_axes(x: Tensor, pads: list[int], rank: int, reflects: bool) -> dict[int, Padded]:
    """By dimension, innermost first."""
    require(len(pads) == 2 * rank and x.ndim in (rank + 1, rank + 2) and all(x.shape[-rank - 1 :]))
    dims = reversed(range(x.ndim))
    axes = {dim: Padded(x.shape[dim], before, after) for dim, before, after in zip(dims, pads[::2], pads[1::2])}
    for size, before, after in axes.values():
        require(not reflects or (before < size and after < size))
        require(size + min(before, 0) + min(after, 0) > 0, "everything is cropped")
    return axes


def _padded_shape(x: Tensor, axes: dict[int, Padded]) -> Shape:
    return tuple(sum(axes[dim]) if dim in axes else size for dim, size in enumerate(x.shape))


def _order(plan: Builder, x: Tensor, rank: int) -> Sequence[int] | None:
    """Only the CPU's kernels keep channels last."""
    return suggested_order(x) if plan.device.is_cpu and x.ndim == rank + 2 else None


def pad(rule: Function, rank: int, plan: Builder, x: Tensor, pads: list[int]) -> Tensor:
    require(x.dtype in NUMERIC, "unsupported dtype")
    axes, order = _padded_axes(x, pads, rank, rule is rules.reflected), _order(plan, x, rank)
    shape, x = _padded_shape(x, axes), remap.readable(plan, x, order, range(x.ndim - rank))
    mapped = [remap.Axis({dim: 1}, [x.strides[dim]], axis) for dim, axis in axes.items()]
    return remap.copy(plan, rule, plan.output(shape, x.dtype, dense_strides(shape, order)), x, mapped)


def pad_backward(rule: Function, rank: int, plan: Builder, grad: Tensor, x: Tensor, pads: list[int]) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    axes, order = _padded_axes(x, pads, rank, rule is rules.reflections), _order(plan, x, rank)
    require(grad.shape == _padded_shape(x, axes) and grad.dtype is x.dtype)
    if rule is rules.replicas:
        replicas = math.prod(1 + max(axis.before, axis.after, 0) for axis in axes.values())
        plan.slower_if(replicas > MAX_REPLICAS, "wide pads")
    grad = remap.readable(plan, grad, order, range(x.ndim - rank))
    mapped = [remap.Axis({dim: 1}, [grad.strides[dim]], axis) for dim, axis in axes.items()]
    return remap.add_up(plan, rule, plan.output(x.shape, x.dtype, dense_strides(x.shape, order)), grad, mapped)


for _name, _source, _terms in (
    ("reflection", rules.reflected, rules.reflections),
    ("replication", rules.replicated, rules.replicas),
):
    for _rank in (1, 2, 3):
        op(f"{_name}_pad{_rank}d")(functools.partial(pad, _source, _rank))
        op(f"{_name}_pad{_rank}d_backward")(functools.partial(pad_backward, _terms, _rank))
