"""How the fused layers meet autograd and autocast."""

from collections.abc import Callable
from typing import Any

import torch

import tritops.ops  # noqa: F401  (importing the ops defines them)


def differentiate(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give an op a gradient that has none itself, and so refuses where it would be taken for a constant."""

    def once(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(f"tritops' fused {name} has no second derivative, so it cannot take create_graph=True")
        return backward(ctx, *grads)

    torch.library.register_autograd(f"tritops::{name}", once, setup_context=save)


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to for a matrix product, if anything."""
    kind = x.device.type
    casts = x.dtype is not torch.float64 and x.is_floating_point() and kind != "meta"
    return torch.get_autocast_dtype(kind) if casts and torch.is_autocast_enabled(kind) else None


def for_product(x: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return x.to(autocast_dtype(x) or x.dtype, copy=copy)
