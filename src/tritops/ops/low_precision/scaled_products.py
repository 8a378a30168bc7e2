"""Products of fp8 matrices that have a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import enum

import torch

from tritops.engines.layout import ceil_div
from tritops.engines.low_precision import scaled_matmul
from tritops.engines.low_precision.scaled_matmul import SCALE_BLOCK, Groups, Scaled
from tritops.ops.compound_products import is_brief
from tritops.runtime import torch_private
from tritops.runtime.dtypes import FLOAT8S, HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor
from tritops.runtime.registry import float8_op, op

E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# PyTorch's grouped kernel runs at a fifth of its speed on so many groups with so few rows each.
MANY_GROUPS, FEW_ROWS = 64, 32


class Scaling(enum.IntEnum):
    """Those of `torch.nn.functional.ScalingType` whose scales are fp32."""

    TENSOR = 0
    ROW = 1
    BLOCK_1X128 = 4
    BLOCK_128X128 = 5


# Those that two operands may have, in the order in which PyTorch tries them.
PAIRS = (
    (Scaling.TENSOR, Scaling.TENSOR),
    (Scaling.ROW, Scaling.ROW),
    (Scaling.BLOCK_128X128, Scaling.BLOCK_1X128),
    (Scaling.BLOCK_1X128, Scaling.BLOCK_128X128),
    (Scaling.BLOCK_1X128, Scaling.BLOCK_1X128),
)


def _check_matrices(a: Tensor, b: Tensor) -> None:
    """`b` is the weight, with a row for each column of the result. Rows are contiguous and aligned."""
    require({a.dtype, b.dtype} <= FLOAT8S and (a.dtype in E4M3 or b.dtype in E4M3), "unsupported dtype")
    require(a.shape[-1] == b.shape[-1] and b.shape[-1] % VECTOR_BYTES == b.shape[-2] % VECTOR_BYTES == 0)
    require(a.numel and b.numel, "empty")
    for x in a, b:
        *outer, pitch, step = x.strides
        require(x.aligned and step == 1 and pitch >= x.shape[-1], "unsupported layout")
        require(all(stride % VECTOR_BYTES == 0 for stride in (*outer, pitch)), "unsupported layout")


def _padded_blocks(k: int) -> int:
    """cuBLAS reads each row of square blocks' scales from a multiple of 16 bytes."""
    return ceil_div(k, 4 * SCALE_BLOCK) * 4


def _fits(scaling: Scaling, x: Tensor, scales: Tensor) -> bool:
    (rows, k), blocks = x.shape, ceil_div(x.shape[1], SCALE_BLOCK)
    if scaling is Scaling.TENSOR:
        return scales.numel == 1 and scales.ndim <= 2
    shape, strides = {
        Scaling.ROW: ((rows, 1), (1, 1)),
        Scaling.BLOCK_1X128: ((rows, blocks), (1, rows)),
        Scaling.BLOCK_128X128: ((ceil_div(rows, SCALE_BLOCK), blocks), (_padded_blocks(k), 1)),
    }[scaling]
    return scales.shape == shape and all(size == 1 or a == b for size, a, b in zip(shape, strides, scales.strides))


def _scaled(scaling: Scaling, x: Tensor, scales: Tensor) -> Scaled:
    require(scales.dtype is torch.float32 and _fits(scaling, x, scales))
    scales = scales.view((x.shape[0], 1), (0, 0)) if scaling is Scaling.TENSOR else scales
    return Scaled(x.unsqueeze(0), scales.unsqueeze(0), SCALE_BLOCK if scaling is Scaling.BLOCK_128X128 else 1)


def _multiply(
    plan: Builder, scaling: Scaling, a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """The `scaling` is that of `a`."""
    m, n = a.matrices.shape[1], b.matrices.shape[1]
    narrows = dtype is torch.float8_e4m3fn and scaling is Scaling.TENSOR
    require(dtype in HALVES or dtype is torch.float32 or narrows, "unsupported dtype")
    if bias:
        require(bias.dtype in HALVES and (narrows or bias.dtype is dtype) and bias.numel == n and bias.is_contiguous())
    result = plan.output((m, n), dtype)
    plan.slower_if(not is_brief(result, a.matrices, b.matrices), "large")
    scaled_matmul.product(plan, result.unsqueeze(0), a, b, fast, bias)
    return result


@op("_scaled_mm")
@float8_op("_scaled_mm")
def scaled_mm(
    plan: Builder,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    result_scale: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
) -> Tensor:
    """The scales' shapes tell the scaling."""
    require(a.ndim == b.ndim == 2)
    require(result_scale is None, "a scale for the result")
    b, b_scales = b.transposed(), b_scales.transposed()
    _check_matrices(a, b)
    found = [(left, right) for left, right in PAIRS if _fits(left, a, a_scales) and _fits(right, b, b_scales)]
    require(found, "unsupported scaling")
    (left, right), dtype = found[0], dtype or (plan.outs[0] if plan.outs else a).dtype
    return _multiply(plan, left, _scaled(left, a, a_scales), _scaled(right, b, b_scales), bias, dtype, fast)


def _stated(scales: list[Tensor], scalings: list[int], swizzles: list[int]) -> tuple[Scaling, Tensor]:
    """The second version of each op takes lists, for formats that have several levels of scales."""
    is_plain = len(scales) == len(scalings) == 1 and swizzles in ([], [0])
    require(is_plain and scalings[0] in list(Scaling), "unsupported scaling")
    return Scaling(int(scalings[0])), scales[0]


def _by_rows(scaling: Scaling, x: Tensor, scales: Tensor) -> Tensor:
    """The second version takes the scales of square blocks transposed, with their padding."""
    if scaling is not Scaling.BLOCK_128X128:
        return scales
    require(scales.ndim == 2 and scales.shape[0] == _padded_blocks(x.shape[1]))
    return scales.narrow(0, 0, ceil_div(x.shape[1], SCALE_BLOCK)).transposed()


def scaled_mm_v2(
    plan: Builder,
    a: Tensor,
    b: Tensor,
    a_levels: list[Tensor],
    a_scalings: list[int],
    a_swizzles: list[int],
    b_levels: list[Tensor],
    b_scalings: list[int],
    b_swizzles: list[int],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    contracted: list[int],
    fast: bool,
) -> Tensor:
    require(a.ndim == b.ndim == 2 and not contracted)
    _check_matrices(a, b := b.transposed())
    left, a_scales = _stated(a_levels, a_scalings, a_swizzles)
    right, b_scales = _stated(b_levels, b_scalings, b_swizzles)
    require((left, right) in PAIRS)
    b_scales = b_scales.transposed() if right is Scaling.ROW else _by_rows(right, b, b_scales)
    operands = _scaled(left, a, _by_rows(left, a, a_scales)), _scaled(right, b, b_scales)
    return _multiply(plan, left, *operands, bias, dtype or (plan.outs[0] if plan.outs else a).dtype, fast)


def _scaled_by_row(x: Tensor, scales: Tensor, repeats: int) -> Scaled:
    """A matrix has `repeats` scales for each row, one for each group along K."""
    rows = x.shape[-2]
    require(scales.dtype is torch.float32, "unsupported scaling")
    require(scales.shape == ((rows * repeats,) if x.ndim == 2 else x.shape[:2]) and scales.strides[-1] == 1)
    if x.ndim == 3:
        return Scaled(x, scales.unsqueeze(2))
    return Scaled(x.unsqueeze(0), scales.view((repeats, rows, 1), (rows if repeats > 1 else 0, 1, 0)))


@op("_scaled_grouped_mm")
@float8_op("_scaled_grouped_mm")
def scaled_grouped_mm(
    plan: Builder,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    ends: Tensor | None,
    bias: Tensor | None,
    result_scale: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
) -> Tensor:
    """The ends cut a matrix that meets a batch into groups, or else the side that two matrices share."""
    require({a.ndim, b.ndim} <= {2, 3} and (ends is None) == (a.ndim == b.ndim == 3))
    require(a.dtype in E4M3 and b.dtype is a.dtype and dtype in (None, torch.bfloat16))
    require(bias is None and result_scale is None)
    _check_matrices(a, b := b.transposed())
    require(ends is None or (ends.dtype is torch.int32 and ends.ndim == 1 and ends.is_contiguous() and ends.numel))
    count, sides = ends.numel if ends else a.shape[0], (a.shape[-2], b.shape[-2])
    require(all(x.shape[0] == count for x in (a, b) if x.ndim == 3))
    repeats = count if a.ndim == b.ndim else 1
    left, right = _scaled_by_row(a, a_scales, repeats), _scaled_by_row(b, b_scales, repeats)
    result = plan.output((count, *sides) if a.ndim == b.ndim else sides, torch.bfloat16)
    many_short = a.ndim < b.ndim and count >= MANY_GROUPS and a.shape[0] <= count * FEW_ROWS and not fast
    plan.slower_if(not (many_short or is_brief(result, a, b)), "large")
    if ends is None or a.ndim == b.ndim:
        scaled_matmul.product(plan, result, left, right, fast, groups=Groups(ends, "k") if ends else None)
    else:
        rows, left, right = (result, left, right) if a.ndim == 2 else (result.transposed(), right, left)
        scaled_matmul.product(plan, rows.unsqueeze(0), left, right, fast, groups=Groups(ends, "m"))
    return result


def scaled_grouped_mm_v2(
    plan: Builder,
    a: Tensor,
    b: Tensor,
    a_levels: list[Tensor],
    a_scalings: list[int],
    a_swizzles: list[int],
    b_levels: list[Tensor],
    b_scalings: list[int],
    b_swizzles: list[int],
    ends: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    contracted: list[int],
    fast: bool,
) -> Tensor:
    left, a_scales = _stated(a_levels, a_scalings, a_swizzles)
    right, b_scales = _stated(b_levels, b_scalings, b_swizzles)
    require(left is right is Scaling.ROW and not contracted)
    return scaled_grouped_mm(plan, a, b, a_scales, b_scales, ends, bias, None, dtype, fast)


if torch_private.schemas("_scaled_grouped_mm_v2"):  # Older releases have only the first versions.
    op("_scaled_mm_v2")(float8_op("_scaled_mm_v2")(scaled_mm_v2))
    op("_scaled_grouped_mm_v2")(float8_op("_scaled_grouped_mm_v2")(scaled_grouped_mm_v2))
