"""Declares an op whose arguments one function checks, for both its planner and its fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

from tritops.runtime.dtypes import HALVES, dtype_name
from tritops.runtime.errors import HandBack
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import FLOAT8_PLANNERS, AnyPlanner, custom_op, register_fake

AnyTensor: TypeAlias = torch.Tensor | Tensor

ACTIVATION_DTYPES = HALVES | {torch.float32}


def expect(name: str, x: AnyTensor | None, dtypes: Collection[torch.dtype], shape: Sequence[int | str] | None) -> None:
    """A word in the shape stands for any size, and None for any shape. An absent tensor passes."""
    if x is None:
        return
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(sorted(map(dtype_name, dtypes)))}, not {dtype_name(x.dtype)}")
    if shape is not None and (
        x.ndim != len(shape) or any(not isinstance(size, str) and size != found for size, found in zip(shape, x.shape))
    ):
        raise ValueError(f"{name} must have the shape ({', '.join(map(str, shape))}), not {tuple(x.shape)}")


def _is_expanded(x: AnyTensor) -> bool:
    strides = x.strides if isinstance(x, Tensor) else x.stride()
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, strides)) and 0 not in x.shape


def checked_op(
    schema: str, check: Callable[..., None], in_torch: Callable[..., Any], float8: bool = False, **traits: Any
) -> Callable[[AnyPlanner], AnyPlanner]:
    """A traceable `custom_op` whose planner and fallback both get only the calls for which `check` raises nothing.

    With `float8`, the planner also gets those that have an fp8 dtype. Only an op that takes fp64 can be `comparable`.
    """
    name, _, rest = schema.partition("(")
    parameters = rest.partition(") -> ")[0].split(", ")
    written = [position for position, parameter in enumerate(parameters) if "!" in parameter]

    def validate(arguments: Sequence[Any]) -> list[Any]:
        """Returns the tensors that the call writes."""
        check(*arguments)
        targets = [arguments[position] for position in written if arguments[position] is not None]
        if any(map(_is_expanded, targets)):
            raise ValueError("a tensor that is written cannot be an expanded one")
        return targets

    def fallback(*arguments: Any) -> Any:
        validate(arguments)
        if len(devices := {x.device for x in arguments if isinstance(x, torch.Tensor)}) > 1:
            raise ValueError(f"every tensor must be on one device, not on {' and '.join(sorted(map(str, devices)))}")
        return in_torch(*arguments)

    def decorate(planner: AnyPlanner) -> AnyPlanner:
        @functools.wraps(planner)
        def checked(plan: Builder, *arguments: Any) -> Any:
            try:
                plan.bump(validate(arguments))
            except (TypeError, ValueError):
                raise HandBack("invalid arguments") from None
            return planner(plan, *arguments)

        custom_op(schema, fallback, **traits)(checked)
        register_fake(name, fallback)
        if float8:
            FLOAT8_PLANNERS[f"tritops::{name}"] = checked
        return planner

    return decorate
