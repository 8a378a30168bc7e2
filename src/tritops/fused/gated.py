"""Gated activations. The backward pass recomputes the activation, so it is never stored."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tritops.fused.rules import Context, Gradients, OpInputs, differentiable
from tritops.fused.serving.activations import act_and_mul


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


def silu_and_mul(a: Tensor, b: Tensor | None = None) -> Tensor:
    """`silu(a) * b`. Without `b`, the two are the halves of the last dimension of `a`."""
    return act_and_mul(a, "silu") if b is None else _gated(a, b, "silu")


def gelu_and_mul(x: Tensor, y: Tensor | None = None, approximate: str = "none") -> Tensor:
    """`gelu(x, approximate) * y`. Without `y`, the two are the halves of the last dimension of `x`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    if y is None:
        return act_and_mul(x, "gelu" if approximate == "none" else "gelu_tanh")
    return _gated(x, y, approximate)


class SiluAndMul(nn.Module):
    def forward(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        return silu_and_mul(a, b)


class GeluAndMul(nn.GELU):
    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return gelu_and_mul(x, y, self.approximate)
