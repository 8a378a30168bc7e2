"""Gated activations. The backward pass recomputes the activation, so it is never stored."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tritops.fused.rules import Context, Gradients, OpInputs, differentiable


def _save(ctx: Context, inputs: OpInputs, output: Tensor) -> None:
    *operands, ctx.activation = inputs
    ctx.save_for_backward(*operands)


def _backward(ctx: Context, grad: Tensor) -> Gradients:
    return *torch.ops.tritops.gated_backward.default(grad, *ctx.saved_tensors, ctx.activation), None


_op = differentiable("gated", _save, _backward)


def _gated(gate: Tensor, value: Tensor, activation: str) -> Tensor:
    if gate.dtype is not value.dtype or gate.shape != value.shape:
        dtype = torch.result_type(gate, value)
        gate, value = torch.broadcast_tensors(gate.to(dtype), value.to(dtype))
    return _op(gate, value, activation)


def silu_and_mul(a: Tensor, b: Tensor) -> Tensor:
    """`silu(a) * b`."""
    return _gated(a, b, "silu")


def gelu_and_mul(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(x, approximate) * y`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _gated(x, y, approximate)


class SiluAndMul(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return silu_and_mul(a, b)


class GeluAndMul(nn.GELU):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        return gelu_and_mul(x, y, self.approximate)
