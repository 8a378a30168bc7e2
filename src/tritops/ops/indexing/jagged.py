"""Between the values of a jagged nested tensor and a padded batch."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import jagged
from tritops.engines.indexing.gather import INDEX_DTYPES
from tritops.ops.hand_back_rules import CACHED_BYTES
from tritops.runtime.dtypes import FLOATS, NUMERIC, opmath
from tritops.runtime.errors import HandBack, require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


def _only(levels: list[Tensor]) -> Tensor:
    require(len(levels) == 1, "several jagged dimensions")
    [offsets] = levels
    require(offsets.dtype in INDEX_DTYPES and offsets.ndim == 1 and offsets.is_contiguous())
    return offsets


@op("_jagged_to_padded_dense_forward")
def to_padded(plan: Builder, values: Tensor, levels: list[Tensor], lengths: list[int], padding: Number) -> Tensor:
    offsets = _only(levels)
    require(values.dtype in NUMERIC, "unsupported dtype")
    require(values.ndim in (1, 2) and len(lengths) == 1)
    require(values.numel and offsets.numel > 1 and lengths[0] > 0, "empty")
    require(padding.fits(values.dtype), "scalar out of range")
    result = plan.output((offsets.numel - 1, *lengths, *values.shape[1:]), values.dtype)
    padded, values = (result, values) if values.ndim == 2 else (result.unsqueeze(2), values.unsqueeze(1))
    precision = opmath(values.dtype) if values.dtype in FLOATS else torch.float64
    jagged.copy(plan, padded, values, offsets, number(padding, precision))
    return result


@op("_padded_dense_to_jagged_forward")
def to_jagged(plan: Builder, padded: Tensor, levels: list[Tensor], total: int | None) -> Tensor:
    """Rows that the batch does not have are zero."""
    offsets = _only(levels)
    require(padded.dtype in FLOATS or padded.dtype is torch.int64, "unsupported dtype")
    require(padded.ndim == 3 and offsets.numel == padded.shape[0] + 1)
    if total is None:
        raise HandBack("the result's size is on the device")
    require(padded.numel and total > 0, "empty")
    plan.slower_if(max(padded.numel, total * padded.shape[2]) * padded.dtype.itemsize > CACHED_BYTES, "many elements")
    result = pointwise.fill(plan, plan.output((total, padded.shape[2]), padded.dtype), 0)
    jagged.copy(plan, padded, result, offsets, None)
    return result
