"""Calls an op that has no gradient."""

from __future__ import annotations

import inspect
import sys
from types import FrameType, NoneType, UnionType
from typing import Any, SupportsFloat, SupportsIndex, get_args

import torch

from tritops.dispatch import custom_ops
from tritops.fused.rules import refuse_gradient
from tritops.runtime import torch_private

# For each type that a parameter may declare, the words for it and what the dispatcher accepts.
_TYPES: dict[object, tuple[str, type | tuple[type, ...]]] = {
    torch.Tensor: ("a tensor", torch.Tensor),
    torch.dtype: ("a torch.dtype", torch.dtype),
    bool: ("a bool", (SupportsFloat, NoneType)),
    int: ("an int", SupportsIndex),
    float: ("a float", SupportsFloat),
    str: ("a string", str),
    NoneType: ("None", NoneType),
}


def _wrong_types(frame: FrameType) -> list[str]:
    """What is wrong with the arguments of the function that runs in this frame, by its annotations."""
    function, found = frame.f_globals.get(frame.f_code.co_name), []
    hints = inspect.get_annotations(function, eval_str=True) if inspect.isfunction(function) else {}
    for name, hint in hints.items():
        kinds = get_args(hint) if isinstance(hint, UnionType) else [hint]
        if name in frame.f_locals and all(kind in _TYPES for kind in kinds):
            value, (words, accepted) = frame.f_locals[name], zip(*[_TYPES[kind] for kind in kinds])
            if not isinstance(value, accepted):
                found.append(f"{name} must be {' or '.join(words)}, not {type(value).__name__}")
    return found


def call(name: str, *arguments: object) -> Any:
    """Autograd would take the results for constants, so a call that it follows raises.

    The dispatcher lets None through as a tensor, and names the op's parameters and not the caller's. So once a call has
    failed, the caller's arguments are checked.
    """
    if (is_compiling := torch.compiler.is_compiling()) or torch_private.is_recorded(arguments):
        refuse_gradient(name.rstrip("_"), arguments)
    custom_ops.install()
    # Only the compiler needs the Python around an op.
    op = getattr(torch.ops.tritops, name).default if is_compiling else torch_private.positional(f"tritops::{name}")
    try:
        return op(*arguments)
    except (AttributeError, RuntimeError, TypeError) as error:
        if wrong := _wrong_types(sys._getframe(1)):
            raise TypeError("; ".join(wrong)) from error
        raise
