"""The copies with which FSDP packs gradients into one buffer, and unpacks parameters from another."""

from __future__ import annotations

import itertools
import math

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.layout import ceil_div, wrap_dim
from tritops.ops.movement.copies import copy_pairs, zero_all
from tritops.runtime import registry
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

MAX_ROWS = 64  # Each row of each part is a member of a list, and takes a few words of its table.


def _by_rows(target: Tensor, source: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of flat memory, if few rows make those, since all such pairs share one launch."""
    has_flat_rows = target.ndim == 2 and target.strides[1] == source.strides[1] == 1
    if has_flat_rows and target.shape[0] <= MAX_ROWS and not source.is_contiguous():
        return list(zip(target.unbind(), source.unbind()))
    return [(target, source)]


@op("split_with_sizes_copy")
def split_with_sizes_copy(plan: Builder, x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    require(x.ndim and sizes and min(sizes) >= 0 and sum(sizes) == x.shape[dim := wrap_dim(dim, x.ndim)])
    parts = [x.narrow(dim, stop - size, size) for size, stop in zip(sizes, itertools.accumulate(sizes))]
    if plan.outs:  # The list is one `out=` argument, whose members are taken like those of any other op.
        plan.outs = list(plan.outs.pop())  # type: ignore[call-overload]
        require(len(plan.outs) == len(parts))
        plan.bump(plan.outs)
    results = [plan.output(part.shape, x.dtype) for part in parts]
    copy_pairs(plan, [pair for result, part in zip(results, parts) if part.numel for pair in _by_rows(result, part)])
    return results


for _schema in registry.leaves("split_with_sizes_copy"):
    if _schema.overload_name == "out":  # Unlike other `out=` forms that take a list, it has a kernel of its own.
        registry.register(_schema, split_with_sizes_copy)


@op("_chunk_cat")
def chunk_cat(plan: Builder, tensors: list[Tensor], dim: int, chunks: int) -> Tensor:
    """Each tensor is padded with zeros along `dim` and cut into chunks. Row k of the result joins their k-th chunks."""
    require(tensors and chunks > 0 and all(x.numel and x.dtype is tensors[0].dtype for x in tensors))
    require(all(x.ndim > dim if dim >= 0 else x.ndim == tensors[0].ndim for x in tensors) and tensors[0].ndim)
    dim = wrap_dim(dim, tensors[0].ndim)
    require(all(x.shape[:dim] == tensors[0].shape[:dim] for x in tensors))
    require(chunks <= MAX_ROWS, "many chunks")
    dtype, before = plan.outs[0].dtype if plan.outs else tensors[0].dtype, tensors[0].shape[:dim]
    require(dtype is tensors[0].dtype or (tensors[0].dtype, dtype) == (torch.bfloat16, torch.float32), "dtypes differ")
    widths, outer = [ceil_div(x.shape[dim], chunks) * math.prod(x.shape[dim + 1 :]) for x in tensors], math.prod(before)
    result = plan.output((*before, chunks, sum(widths)), dtype)
    rows, pairs, pads = result.view((outer, chunks, sum(widths))).permute((1, 0, 2)).unbind(), [], []
    for x, width, stop in zip(tensors, widths, itertools.accumulate(widths)):
        flat = pointwise.contiguous(plan, x).view((outer, x.numel // outer))
        for chunk, row in enumerate(rows):
            filled = min(max(flat.shape[1] - chunk * width, 0), width)
            pairs.append((row.narrow(1, stop - width, filled), flat.narrow(1, chunk * width, filled)))
            pads.append(row.narrow(1, stop - width + filled, width - filled))
    copy_pairs(plan, [(target, source) for target, source in pairs if target.numel])
    zero_all(plan, [pad for pad in pads if pad.numel])
    return result
