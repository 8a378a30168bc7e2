"""How the fused layers meet autograd and autocast."""

from collections.abc import Callable
from typing import Any

import torch

from tritops.dispatch import custom_ops
from tritops.runtime import torch_private


def refuse_second_derivative(name: str) -> None:
    if torch.is_grad_enabled():  # The gradient would be taken for a constant.
        raise RuntimeError(f"tritops' fused {name} has no second derivative, so it cannot take create_graph=True")


def differentiable(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Give an op its gradient, and return the function that calls it.

    In eager mode that goes round the wrapper that torch.library generates, which takes ten times as long as the op.
    """
    op = getattr(torch.ops.tritops, name).default

    def forward(ctx: Any, *inputs: Any) -> Any:
        save(ctx, inputs, output := torch_private.below_autograd(op, inputs))
        return output

    def once(ctx: Any, *grads: torch.Tensor | None) -> Any:
        refuse_second_derivative(name)
        return backward(ctx, *grads)

    torch.library.register_autograd(op, once, setup_context=save)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(once)}
    function: Any = type(f"Fused{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        custom_ops.install()
        if torch.compiler.is_compiling():
            return op(*inputs)
        if torch_private.is_recorded(inputs):
            return torch_private.apply(function, inputs)
        return torch_private.below_autograd(op, inputs)

    return call


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to for a matrix product, if anything."""
    kind = x.device.type
    casts = x.dtype is not torch.float64 and x.is_floating_point() and kind != "meta"
    return torch.get_autocast_dtype(kind) if casts and torch.is_autocast_enabled(kind) else None


def for_product(x: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return x.to(autocast_dtype(x) or x.dtype, copy=copy)
