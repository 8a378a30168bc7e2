"""The cross product of vectors in three dimensions."""

from __future__ import annotations

import triton

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import broadcast, wrap_dim
from tritops.runtime.dtypes import NUMERIC, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

SECTOR_BYTES = 32  # Memory is moved in these, so components that lie closer are moved three times.
HOST_BOUND_BYTES = 1 << 22  # Up to here the launch takes longer than that.


@triton.jit
def _cross(ax: Tile, ay: Tile, az: Tile, bx: Tile, by: Tile, bz: Tile) -> Tuple:
    return ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx


@op("linalg_cross")
def cross(plan: Builder, a: Tensor, b: Tensor, dim: int) -> Tensor:
    require(a.dtype in NUMERIC, "unsupported dtype")
    require(a.dtype is b.dtype and a.ndim == b.ndim > 0)
    dim = wrap_dim(dim, a.ndim)
    require(a.shape[dim] == b.shape[dim] == 3)
    result = plan.output(broadcast([a, b]), a.dtype)
    is_interleaved = any(x.strides[dim] < SECTOR_BYTES // a.dtype.itemsize for x in (result, a, b))
    plan.slower_if(is_interleaved and result.numel * a.dtype.itemsize > HOST_BOUND_BYTES, "many interleaved vectors")
    outputs, left, right = ([x.narrow(dim, axis, 1) for axis in range(3)] for x in (result, a, b))
    pointwise.apply(plan, pointwise.typed(_cross, 6, opmath(a.dtype)), outputs, left + right)
    return result
