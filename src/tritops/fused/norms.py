"""RMS norm and layer norm, with a residual added first and the result in any dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tritops.fused.rules import Context, Gradients, OpInputs, autocast_dtype, differentiable

OutDtype = torch.dtype | Literal["autocast"] | None


def _save(ctx: Context, inputs: OpInputs, output: tuple[Tensor, Tensor | None, Tensor]) -> None:
    (x, residual, ctx.shape, weight, bias, *_), (_, total, statistics) = inputs, output
    ctx.dtypes = [None if t is None or not t.requires_grad else t.dtype for t in (x, residual, weight, bias)]
    ctx.save_for_backward(x if total is None else total, statistics, weight)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, grad: Tensor | None, grad_total: Tensor | None, _: Tensor | None) -> Gradients:
    """`grad_total` is the gradient of `x + residual`. The dtype of an input that needs no gradient is None."""
    x_dtype, residual_dtype, *parameter_dtypes = ctx.dtypes
    grad_x, grad_residual, grad_weight, grad_bias = grad_total, grad_total, None, None
    if grad is not None:
        total, statistics, weight = ctx.saved_tensors
        shared = x_dtype is residual_dtype  # Then one tensor is the gradient of both.
        dtypes = x_dtype, None if shared else residual_dtype, *parameter_dtypes
        grad_x, grad_residual, grad_weight, grad_bias = torch.ops.tritops.norm_backward.default(
            grad, grad_total, total, ctx.shape, statistics, weight, *dtypes
        )
        grad_residual = grad_x if shared else grad_residual
    return grad_x, residual_dtype and grad_residual, None, grad_weight, grad_bias, None, None, None


_op = differentiable("norm", _save, _backward)


def _norm(
    x: Tensor,
    residual: Tensor | None,
    shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centred: bool,
    out_dtype: OutDtype,
) -> Any:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    if isinstance(out_dtype, str):
        if out_dtype != "autocast":
            raise ValueError(f'out_dtype must be a dtype, "autocast" or None, not {out_dtype!r}')
        out_dtype = autocast_dtype(x)
    shape = (shape,) if isinstance(shape, int) else shape
    result, total, _ = _op(x, residual, shape, weight, bias, eps, centred, out_dtype or dtype)
    return result if residual is None else (result, total)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    out_dtype: OutDtype = None,
) -> Any:
    """`torch.nn.functional.rms_norm`, whose tensors may differ in dtype.

    Args:
        residual: Normalise `x + residual`, and return the pair of the result and that sum.
        out_dtype: The result's dtype, which is otherwise that of what is normalised. "autocast" means autocast's dtype
            where autocast is on, which spares a linear layer that follows its cast.
    """
    return _norm(x, residual, normalized_shape, weight, None, eps, False, out_dtype)


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out_dtype: OutDtype = None,
) -> Any:
    """`torch.nn.functional.layer_norm`, with the additions of `rms_norm`."""
    return _norm(x, residual, normalized_shape, weight, bias, eps, True, out_dtype)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on `rms_norm`."""

    def __init__(self, *args: Any, out_dtype: OutDtype = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.out_dtype = out_dtype

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _norm(x, residual, self.normalized_shape, self.weight, None, self.eps, False, self.out_dtype)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on `layer_norm`."""

    def __init__(self, *args: Any, out_dtype: OutDtype = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.out_dtype = out_dtype

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _norm(x, residual, self.normalized_shape, self.weight, self.bias, self.eps, True, self.out_dtype)
