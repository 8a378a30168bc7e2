"""Masks among the indices of a subscript. As in PyTorch, each stands for the coordinates of its true elements."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch

from tritops.runtime.errors import NeedsRewrite, require
from tritops.runtime.planning.specs import Tensor

DTYPES = torch.bool, torch.uint8


def rewrite_if_any(x: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Ask for `as_indices` if there is a mask. One that does not fit `x` is left for PyTorch's error."""
    if not any(index and index.dtype in DTYPES for index in indices):
        return
    dim = 0
    for index in indices:
        if index and index.dtype in DTYPES:
            require(index.ndim and index.shape == x.shape[dim : dim + index.ndim])
            dim += index.ndim
        else:
            dim += 1
    require(dim <= x.ndim)
    raise NeedsRewrite("shape depends on a mask")


def as_indices(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *rest: object) -> tuple[object, ...]:
    """The same arguments, with an index for each dimension of each mask. `nonzero` waits for the device."""
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype is torch.uint8:
            warnings.warn("indexing with dtype torch.uint8 is deprecated; use a mask of bools", stacklevel=1)
        expanded += index.nonzero().unbind(1) if index is not None and index.dtype in DTYPES else [index]
    return x, expanded, *rest
