"""Logits that are computed only if somebody reads them, and likewise their gradient from the model's loss.

Autograd's graph is the stock one: the head, its logits, the loss. So hooks and other uses of the logits see the normal
gradient. Only if that reaches the head unread is it computed a slice of the classes at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.fused.losses import REDUCTIONS
from tritops.fused.rules import Context, Gradients, for_product, refuse_second_derivative
from tritops.patching.deferred import Deferred
from tritops.runtime.torch_private import below_autograd

_ops = torch.ops.tritops


class Product(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def __call__(self) -> Tensor:
        return torch.ops.aten.linear.default(*self)


class DeferredLogits(Deferred):
    compute: Product
    head: object = None  # Stands for the call of the head that gave them. A copy has none.

    def float(self, **options: Any) -> Tensor:
        """Accelerate does this to every output under mixed precision."""
        widens = self.is_deferred and self.dtype is not torch.float32 and self.requires_grad and torch.is_grad_enabled()
        return _Float.apply(self) if widens and not options else super().float(**options)


class DeferredGradient(Deferred):
    head: object
    operand_gradients: Callable[[list[bool]], Gradients]


class _Float(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, logits: DeferredLogits) -> Tensor:
        return DeferredLogits(logits.shape, torch.float32, logits.device, logits.compute)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        product = Product(x.detach(), weight.detach(), None if bias is None else bias.detach())
        logits = DeferredLogits((*x.shape[:-1], len(weight)), x.dtype, x.device, product)
        ctx.head = logits.head = object()
        return logits

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, None
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        if isinstance(grad, DeferredGradient) and grad.is_deferred and grad.head is ctx.head:
            grad_x, *rest = grad.operand_gradients(list(wanted))
            return None if grad_x is None else grad_x.view(x.shape), *rest
        rows = grad.flatten(0, -2)
        wants_x, wants_weight, wants_bias = wanted
        return (
            grad @ weight if wants_x else None,
            rows.t() @ x.flatten(0, -2) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, logits: DeferredLogits, target: Tensor, ignore_index: int, reduction: int) -> Tensor:
        x, weight, bias = logits.compute
        operands = x.flatten(0, -2), weight, bias, target.flatten()
        loss, *summary = below_autograd(_ops.linear_cross_entropy.default, (*operands, ignore_index, 0.0, reduction))
        ctx.save_for_backward(*operands, *summary)
        ctx.head, ctx.shape, ctx.rules = logits.head, logits.shape, (ignore_index, 0.0)
        return loss

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        refuse_second_derivative("linear_cross_entropy")
        (x, weight, bias, target, *summary), shape, rules = ctx.saved_tensors, ctx.shape, ctx.rules
        grad, rest = grad.clone(), [target.clone(), *summary]  # The caller may write these before the gradient is read.

        def whole() -> Tensor:
            logits = Product(x, weight, bias)()
            return _ops.cross_entropy_backward.default(grad, logits, *rest, 0, len(weight), *rules).view(shape)

        gradient = DeferredGradient(shape, x.dtype, x.device, whole)
        gradient.head, sliced = ctx.head, _ops.linear_cross_entropy_backward.default
        gradient.operand_gradients = functools.partial(sliced, grad, x, weight, bias, *rest, *rules)
        return gradient, None, None, None


def defer(*operands: Tensor | None) -> Tensor:
    """They are copied, as autocast would do anyway, so that logits read after the optimizer's step are still right."""
    return _Linear.apply(*(None if x is None else for_product(x, copy=True) for x in operands))


def deferred_cross_entropy(logits: DeferredLogits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return _CrossEntropy.apply(logits, target, ignore_index, REDUCTIONS.index(reduction))
