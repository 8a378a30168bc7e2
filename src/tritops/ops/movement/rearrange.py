"""flip, triu and tril."""

from __future__ import annotations

import functools

from tritops.engines.indexing import rearrange
from tritops.engines.layout import strides_like, wrap_dim
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@op("flip")
def flip(plan: Builder, x: Tensor, dims: list[int]) -> Tensor:
    flipped = {wrap_dim(dim, x.ndim) for dim in dims}
    require(len(flipped) == len(dims))
    result = plan.output(x.shape, x.dtype, strides_like(x))
    if x.numel:
        rearrange.reverse(plan, result, x, flipped if x.ndim else ())
    return result


def triangle(side: int, in_place: bool, plan: Builder, x: Tensor, diagonal: int) -> Tensor:
    """Keep the elements where `side * (column - row - diagonal)` is not negative."""
    require(x.ndim >= 2)
    result, limit = x if in_place else plan.output(x.shape, x.dtype), max(x.shape[-2:])
    require(not result.may_overlap_itself(), "output overlaps itself")
    if x.numel:
        first_kept = side * max(-limit, min(diagonal, limit))  # Any diagonal beyond the matrix acts like these.
        rearrange.keep_diagonals(plan, result, x, (*[0] * (x.ndim - 2), -side, side), first_kept)
    return result


for _name, _side in (("triu", 1), ("tril", -1)):
    op(_name)(functools.partial(triangle, _side, False))
    op(_name + "_")(functools.partial(triangle, _side, True))
