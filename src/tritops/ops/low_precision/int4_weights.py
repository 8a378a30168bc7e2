"""Packs a weight of four bits, and multiplies by it."""

from __future__ import annotations

import torch

from tritops.engines.layout import ceil_div
from tritops.engines.low_precision import int4
from tritops.engines.low_precision.int4 import ROW_LANES, RUN, TILE_ROWS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

BACKENDS = "nvidia", "interpreter"  # Other vendors' PyTorch packs otherwise, and either op may be PyTorch's.
# PyTorch's kernel unpacks the weight faster than ours, but again for every 16 rows, and needs only one launch.
MIN_ROWS, MIN_MULTIPLY_ADDS = 32, 1 << 30


@op("_convert_weight_to_int4pack", backends=BACKENDS)
def pack_weight(plan: Builder, pairs: Tensor, inner_tiles: int) -> Tensor:
    """An inner tile has 16 columns."""
    require(pairs.dtype is torch.uint8 and pairs.ndim == 2 and pairs.is_contiguous() and inner_tiles in (2, 4, 8))
    (n, pitch), runs = pairs.shape, inner_tiles // 2
    depths, rest = divmod(2 * pitch, runs * RUN)
    require(not rest)
    require(pairs.numel, "empty")
    packed = plan.output((ceil_div(n, TILE_ROWS), depths, TILE_ROWS * ROW_LANES, runs), torch.int32)
    int4.pack(plan, packed, pairs)
    return packed


@op("_weight_int4pack_mm", backends=BACKENDS)
def int4_weight_mm(plan: Builder, x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
    """`x @ weight.T`, where a weight is `(digit - 8) * scale + middle`, with those two for each group of columns."""
    require(x.dtype is scales.dtype is torch.bfloat16 and packed.dtype is torch.int32)
    require(x.ndim == 2 and packed.ndim == 4 and all(each.is_contiguous() for each in (x, packed, scales)))
    (m, k), (tiles, depths, lanes, runs) = x.shape, packed.shape
    require(lanes == TILE_ROWS * ROW_LANES and runs in (1, 2, 4) and depths * runs * RUN == k)
    require(group in (32, 64, 128, 256) and k % group == 0 and scales.shape == (k // group, tiles * TILE_ROWS, 2))
    require(x.numel and packed.numel, "empty")
    result = plan.output((m, tiles * TILE_ROWS), x.dtype)
    plan.slower_if(m < MIN_ROWS or result.numel * k < MIN_MULTIPLY_ADDS, "few rows or a small weight")
    int4.product(plan, result, x, packed, scales, group)
    return result
