"""The ops that a trace records as simpler ones, which can be fused."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritops.fusion.tracing.tracer_private import get_decompositions, hint
from tritops.ops.quantization.fake_quantization import MAX_LEVEL
from tritops.runtime.dtypes import FLOATS, opmath

aten: Any = torch.ops.aten
WIDEST_ROW = 8192  # A longer row would be read several times, so the op's own kernel is faster.
FEW_TERMS = 8  # So short a sum, such as over the heads of a group, is written out.
FP32 = torch.finfo(torch.float32)

Decomposition = Callable[..., Any]
_TABLE: dict[Any, Decomposition] = {}


def _decomposes(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    def decorate(function: Decomposition) -> Decomposition:
        _TABLE.update(dict.fromkeys(ops, function))
        return function

    return decorate


def _if_rows_are_short(rows: Callable[..., Sequence[int]], decomposition: Decomposition) -> Decomposition:
    """Either form is right at any size, so the choice needs no guard."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_short = 0 < math.prod(map(hint, rows(*args))) <= WIDEST_ROW
        return decomposition(*args, **kwargs) if is_short and args[0].dtype in FLOATS else NotImplemented

    return decompose


def _last(x: Tensor, dim: int) -> Sequence[int]:
    return x.shape[-1:] if x.ndim and dim % x.ndim == x.ndim - 1 else [0]


_ROWS: dict[Any, Callable[..., Sequence[int]]] = {
    aten._softmax.default: lambda x, dim, *_: _last(x, dim),
    aten._log_softmax.default: lambda x, dim, *_: _last(x, dim),
    aten._softmax_backward_data.default: lambda grad, y, dim, *_: _last(y, dim),
    aten._log_softmax_backward_data.default: lambda grad, y, dim, *_: _last(y, dim),
    aten.native_layer_norm.default: lambda x, shape, *_: shape,
    aten.native_layer_norm_backward.default: lambda grad, x, shape, *_: shape,
    aten._fused_rms_norm.default: lambda x, shape, *_: shape,
    aten._fused_rms_norm_backward.default: lambda grad, x, shape, *_: shape,
}


@_decomposes(aten.select.int)
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@_decomposes(aten.split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != x.shape[dim]:
        return NotImplemented
    return [x.narrow(dim, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


@_decomposes(aten.split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> Any:
    if (count := int((x.shape[dim] + size - 1) // size)) < 1:
        return NotImplemented
    return _split_with_sizes(x, [*[size] * (count - 1), x.shape[dim] - size * (count - 1)], dim)


@_decomposes(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@_decomposes(aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if any(x.shape != tensors[0].shape for x in tensors):
        return NotImplemented
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@_decomposes(aten.slice_backward.default)
def _slice_backward(grad: Tensor, shape: Sequence[int], *where: Any) -> Tensor:
    return torch.slice_scatter(grad.new_zeros(shape), grad, *where)


@_decomposes(aten.select_scatter.default)
def _select_scatter(base: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    start = index + base.shape[dim] if index < 0 else index
    return torch.slice_scatter(base, part.unsqueeze(dim), dim, start, start + 1)


@_decomposes(aten.select_backward.default)
def _select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return _select_scatter(grad.new_zeros(shape), grad, dim, index)


@_decomposes(aten.sum.default)
def _sum_of_all(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return aten.sum.dim_IntList(x, None, dtype=dtype)


@_decomposes(aten.mean.default)
def _mean_of_all(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return aten.mean.dim(x, None, dtype=dtype)


@_decomposes(aten.sum.dim_IntList)
def _short_sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    """Only for a size that is written in the code. One that comes from an input may vary."""
    if dtype or x.dtype not in FLOATS or len(dims or ()) != 1 or not dims or not x.ndim:
        return NotImplemented
    dim = dims[0] % x.ndim
    if type(size := x.shape[dim]) is not int or not 1 < size <= FEW_TERMS or not x.is_contiguous():
        return NotImplemented
    total = functools.reduce(torch.add, x.to(opmath(x.dtype)).split(1, dim)).to(x.dtype)
    return (total if keepdim else total.squeeze(dim)).clone(memory_format=torch.contiguous_format)


@_decomposes(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False) -> Any:
    dims, correction = dim or range(x.ndim), 1 if correction is None else correction
    count = math.prod(x.shape[each] for each in dims) if x.ndim else 0
    if x.dtype not in FLOATS or hint(count) > WIDEST_ROW or count <= correction:
        return NotImplemented
    wide = x.to(opmath(x.dtype))
    centred = wide - (mean := wide.mean(dim, keepdim=True))
    variance = (centred * centred).sum(dim, keepdim) / (count - correction)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


@_decomposes(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented if (both := _var_mean(*args, **kwargs)) is NotImplemented else both[0]


@_decomposes(aten.std.correction)
def _std(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    variance = _var(x.to(opmath(x.dtype)), *args, **kwargs) if x.dtype in FLOATS else NotImplemented
    return variance if variance is NotImplemented else variance.sqrt().to(x.dtype)


@_decomposes(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor, ord: float = 2, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if ord != 2 or x.dtype not in FLOATS or not x.ndim or not dim:
        return NotImplemented
    wide = x.to(opmath(dtype or x.dtype))
    return (wide * wide).sum(dim, keepdim).sqrt().to(dtype or x.dtype)


def _can_quantize(x: Tensor, low: int, high: int) -> bool:
    return x.dtype in FLOATS and opmath(x.dtype) is torch.float32 and -MAX_LEVEL <= low <= high <= MAX_LEVEL


def _quantized(x: Tensor, scale: Any, inverse: Any, zero_point: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """As `fake_quantization.fake_quantize`. PyTorch's op cannot be traced, since it has no kernel for shapes alone."""
    level = (x.float() * inverse).round() + zero_point
    clamped = torch.where(level >= low, level.clamp(max=high), low)
    return ((clamped - zero_point) * scale).to(x.dtype), (level >= low) & (level <= high)


@_decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _fake_quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Any:
    if not (_can_quantize(x, low, high) and low <= zero_point <= high and FP32.tiny <= scale <= FP32.max):
        return NotImplemented
    return _quantized(x, scale, 1 / float(np.float32(scale)), zero_point, low, high)


@_decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _fake_quantize_on_device(x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    parameters = scale, zero_point, enabled
    is_plain = [each.dtype for each in parameters] == [torch.float32, torch.int32, torch.int64]
    if not (_can_quantize(x, low, high) and is_plain and all(each.numel() == 1 for each in parameters)):
        return NotImplemented
    if any(each.device != x.device for each in parameters):
        return NotImplemented
    scale, zero_point, is_off = scale.view(()), zero_point.view(()).float(), enabled.view(()) == 0
    result, inside = _quantized(x, scale, scale.reciprocal(), zero_point, low, high)
    return torch.where(is_off, x, result), inside | is_off


@functools.cache
def table() -> dict[Any, Decomposition]:
    return _TABLE | {op: _if_rows_are_short(_ROWS[op], each) for op, each in get_decompositions(list(_ROWS)).items()}
