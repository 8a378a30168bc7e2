"""Gated activations of one tensor, as a merged gate and up projection gives it."""

from __future__ import annotations

import torch
from torch import Tensor

from tritops.fused.rules import Context, Gradients, OpInputs, differentiable


def _save(ctx: Context, inputs: OpInputs, output: Tensor) -> None:
    x, ctx.activation = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Context, grad: Tensor) -> Gradients:
    return torch.ops.tritops.act_and_mul_backward.default(grad, *ctx.saved_tensors, ctx.activation), None


_op = differentiable("act_and_mul", _save, _backward)


def act_and_mul(x: Tensor, activation: str = "silu") -> Tensor:
    """`activation(x[..., :d]) * x[..., d:]`, for "silu", "gelu", "gelu_tanh" or "relu"."""
    return _op(x, activation)
