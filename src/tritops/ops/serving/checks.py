"""Checks that a planner and its fallback share. The planner hands a bad call back, and the fallback then raises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tritops.runtime.dtypes import dtype_name
from tritops.runtime.errors import HandBack
from tritops.runtime.planning.specs import Tensor

AnyTensor: TypeAlias = Any  # PyTorch's, or a planner's.
Checked = TypeVar("Checked")


def require_valid(check: Callable[..., Checked], *arguments: object) -> Checked:
    try:
        return check(*arguments)
    except (TypeError, ValueError):
        raise HandBack("invalid arguments") from None


def check_dtype(name: str, x: AnyTensor | None, dtypes: Collection[torch.dtype]) -> None:
    if x is not None and x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(sorted(map(dtype_name, dtypes)))}, not {dtype_name(x.dtype)}")


def check_shape(name: str, x: AnyTensor | None, shape: Sequence[int | str]) -> None:
    """A word in `shape` stands for any size."""
    if x is None:
        return
    if x.ndim != len(shape) or any(not isinstance(want, str) and size != want for size, want in zip(x.shape, shape)):
        raise ValueError(f"{name} must have the shape ({', '.join(map(str, shape))}), not {tuple(x.shape)}")


def check_written(name: str, x: AnyTensor | None) -> None:
    if x is None or 0 in x.shape:
        return
    strides = x.strides if isinstance(x, Tensor) else x.stride()
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, strides)):
        raise ValueError(f"{name} is written, so it cannot be an expanded tensor")


def check_devices(*arguments: object) -> None:
    """Only a fallback needs this, since no such call reaches a planner."""
    if len(devices := {x.device for x in arguments if isinstance(x, torch.Tensor)}) > 1:
        raise ValueError(f"every tensor must be on one device, but they are on {sorted(map(str, devices))}")
