"""Calls an op that has no gradient."""

from __future__ import annotations

from typing import Any

import torch

from tritops.dispatch import custom_ops
from tritops.runtime import torch_private


def call(name: str, *arguments: object) -> Any:
    """Autograd would take the results for constants, so a call that it follows raises."""
    if torch.compiler.is_compiling():  # The compiler cannot trace the quicker test, which also notices forward mode.
        is_followed = torch.is_grad_enabled() and any(
            isinstance(x, torch.Tensor) and x.requires_grad for x in arguments
        )
    else:
        is_followed = torch_private.is_recorded(arguments)
    if is_followed:
        raise RuntimeError(f"tritops' {name.rstrip('_')} has no gradient, so call it under torch.no_grad()")
    return getattr(custom_ops.ops(), name).default(*arguments)
