"""A mixture of experts, as grouped products on token-expert pairs that are sorted by expert."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.fused.rules import Context, Gradients, OpInputs, differentiable, for_product

_ops = torch.ops.tritops


def _save_linear(ctx: Context, inputs: OpInputs, output: Tensor) -> None:
    x, weight, _bias, *grouping, ctx.transposed = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, *grouping)


def _linear_backward(ctx: Context, grad: Tensor) -> Gradients:
    x, weight, ends, tokens, places = ctx.saved_tensors
    of_x, of_weight, of_bias, *_ = ctx.needs_input_grad
    grad_x = _linear(grad, weight, None, ends, None, None, not ctx.transposed) if of_x else None
    if of_x and tokens is not None:
        grad_x = _combine(grad_x, places, None, grad.dtype)
    grad_weight = _ops.grouped_weight_gradient.default(grad, x, ends, tokens, ctx.transposed) if of_weight else None
    grad_bias = _ops.grouped_bias_gradient.default(grad, ends) if of_bias else None
    return grad_x, grad_weight, grad_bias, None, None, None, None


def _save_combine(ctx: Context, inputs: OpInputs, output: Tensor) -> None:
    *operands, _dtype = inputs
    ctx.save_for_backward(*operands)


def _combine_backward(ctx: Context, grad: Tensor) -> Gradients:
    rows, places, weights = ctx.saved_tensors
    factors = grad.new_ones(places.shape) if weights is None else weights
    grad_rows, grad_weights = _ops.combine_backward.default(grad, rows, places, factors)
    return grad_rows, None, None if weights is None else grad_weights, None


_linear = differentiable("grouped_linear", _save_linear, _linear_backward)
_combine = differentiable("combine", _save_combine, _combine_backward)


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """In the weight's dtype, or in autocast's."""
    weight = for_product(weight)
    return x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor], Tensor],
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transposed: bool = False,
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """For each token, the weighted sum of `linear(activation(linear(x, up[e])), down[e])` over its experts `e`.

    Args:
        x: (tokens, width). The result has its dtype.
        indices, weights: (tokens, top k). A pair whose index names no expert adds nothing.
        up, down: (experts, outputs, inputs), or (experts, inputs, outputs) if they are `transposed`.
        activation: Gets a row for each pair, sorted by expert. It may change their width, as a gate does.
        up_bias, down_bias: (experts, outputs).
        post_norm: Gets the rows before they are weighted, and each one's expert. Its result takes their place.
    """
    tokens, places, ends = custom_ops.ops().sort_by_expert.default(indices, up.shape[0])
    rows = activation(_linear(*_operands(x, up, up_bias), ends, tokens, places, transposed))
    rows = _linear(*_operands(rows, down, down_bias), ends, None, None, transposed)
    if post_norm is not None:
        rows = post_norm(rows, torch.searchsorted(ends, torch.arange(rows.shape[0], device=x.device), right=True))
    return _combine(rows, places, weights, x.dtype)
