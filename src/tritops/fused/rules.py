"""How the fused layers meet autograd and autocast."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from tritops.dispatch import custom_ops
from tritops.runtime import torch_private


class Context(Protocol):
    """Autograd's `ctx`, on which the forward pass may also leave any attribute for the backward pass."""

    saved_tensors: tuple[torch.Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


OpInputs = tuple[Any, ...]  # An op's arguments, in the order of its schema.
Gradients = tuple[torch.Tensor | None, ...]  # One for each of an op's arguments.


def _needs_gradient(arguments: tuple[object, ...]) -> bool:
    if torch.compiler.is_compiling():  # The compiler cannot trace the quicker test, which also notices forward mode.
        return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)
    return torch_private.is_recorded(arguments)


def refuse_gradient(name: str, arguments: tuple[object, ...]) -> None:
    if _needs_gradient(arguments):
        raise RuntimeError(f"tritops' {name} has no gradient, so call it under torch.no_grad()")


def refuse_second_derivative(name: str) -> None:
    if torch.is_grad_enabled():  # The gradient would be taken for a constant.
        raise RuntimeError(f"tritops' fused {name} has no second derivative, so it cannot take create_graph=True")


def differentiable(name: str, save: Callable[..., None], backward: Callable[..., Gradients]) -> Callable[..., Any]:
    """Give an op its gradient, and return the function that calls it.

    In eager mode that function bypasses the wrapper that torch.library generates, which takes ten times as
    long as the op.
    """
    op = getattr(torch.ops.tritops, name).default

    def forward(ctx: Context, *inputs: object) -> object:
        save(ctx, inputs, output := torch_private.below_autograd(op, inputs))
        return output

    def backward_once(ctx: Context, *grads: torch.Tensor | None) -> Gradients:
        refuse_second_derivative(name)
        return backward(ctx, *grads)

    torch.library.register_autograd(op, backward_once, setup_context=save)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_once)}
    function = type(f"Fused{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    def call(*inputs: object) -> object:
        custom_ops.install()
        if torch.compiler.is_compiling():
            return op(*inputs)
        if torch_private.is_recorded(inputs):
            return torch_private.apply(function, inputs)
        return torch_private.below_autograd(op, inputs)

    return call


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to for a matrix product, if anything."""
    device_type = x.device.type
    casts = x.dtype is not torch.float64 and x.is_floating_point() and device_type != "meta"
    return torch.get_autocast_dtype(device_type) if casts and torch.is_autocast_enabled(device_type) else None


def for_product(x: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """`x` as autocast would pass it to a matrix product."""
    return x.to(autocast_dtype(x) or x.dtype, copy=copy)
