"""Where values would go in sorted rows."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import result_type
from tritops.engines.sort import search
from tritops.runtime.dtypes import NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@op("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    plan: Builder,
    rows: Tensor,
    x: Tensor | Number,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    require(side in (None, "right") or (side == "left" and not right))
    require(sorter is None, "a sorter")  # PyTorch checks its range on the host.
    common = result_type([rows, x], plan.flags.default_dtype)
    require(common in NUMERIC, "unsupported dtype")
    if isinstance(x, Number):
        require(x.fits(common), "scalar out of range")
        x = pointwise.fill(plan, plan.empty((), common), x)
    require(rows.ndim == 1 or (rows.ndim == x.ndim > 1 and rows.shape[:-1] == x.shape[:-1]))
    require(x.numel and rows.numel, "empty")
    result = plan.output(x.shape, torch.int32 if out_int32 else torch.int64)
    x, rows = pointwise.contiguous(plan, x), pointwise.contiguous(plan, rows)
    search.apply(plan, result, x, rows, common, right or side == "right")
    return result


@op("bucketize.Tensor", "bucketize.Scalar")
def bucketize(plan: Builder, x: Tensor | Number, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    require(boundaries.ndim == 1)
    return searchsorted(plan, boundaries, x, out_int32, right)
