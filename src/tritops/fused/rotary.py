"""The rotary position embedding of queries and keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tritops.fused.rules import Context, OpInputs, differentiable
from tritops.ops.fused.rotary import rotate_half
from tritops.runtime.dtypes import opmath


def _save(ctx: Context, inputs: OpInputs, output: tuple[Tensor, Tensor]) -> None:
    *heads, cos, sin, ctx.transposed = inputs
    ctx.save_for_backward(cos, sin, *(heads if cos.requires_grad or sin.requires_grad else ()))


def _backward(ctx: Context, *grads: Tensor) -> tuple[Any, ...]:
    cos, sin, *heads = ctx.saved_tensors
    grad_cos = grad_sin = None
    if heads:  # The angles are learnt, which is too rare to have a kernel.
        pairs = [(grad.to(opmath(x.dtype)), x) for grad, x in zip(grads, heads)]
        pairs = [(x, grad) if ctx.transposed else (grad, x) for grad, x in pairs]
        grad_cos = sum((a * b).sum_to_size(cos.shape) for a, b in pairs)
        grad_sin = sum((a * rotate_half(b)).sum_to_size(sin.shape) for a, b in pairs)
    return *torch.ops.tritops.rotary.default(*grads, cos, sin, not ctx.transposed), grad_cos, grad_sin, None


_op = differentiable("rotary", _save, _backward)


def rotary_embedding(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k`, each in its own dtype and layout.

    Args:
        cos, sin: (batch, positions, head width), where the batch may be 1 or left out.
        unsqueeze_dim: The dimension of `q` and `k` that counts the heads.
    """
    if cos.ndim == 2 and q.ndim == 4:
        cos, sin = cos[None], sin[None]
    return _op(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), False)


class RotaryEmbedding(nn.Module):
    """`rotary_embedding` of (batch, heads, positions, width) tensors, at frequencies from 1 towards 1 / base."""

    def __init__(self, base: float = 10000.0) -> None:
        super().__init__()
        self.base = base

    def forward(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`positions` is (positions,) or (batch, positions), and counts from 0 by default."""
        length, width = q.shape[-2:]
        positions = torch.arange(length, device=q.device) if positions is None else positions
        exponents = torch.arange(0, width, 2, device=q.device, dtype=opmath(q.dtype)).repeat(2) / width
        angles = positions.unsqueeze(-1) / self.base**exponents
        return rotary_embedding(q, k, angles.cos(), angles.sin())
