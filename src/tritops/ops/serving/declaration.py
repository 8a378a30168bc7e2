"""Declares an op whose arguments one function checks, for both its planner and its fallback."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

from tritops.ops.serving.checks import check_devices, check_dtype, check_shape, check_written, require_valid
from tritops.runtime.dtypes import HALVES
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import FLOAT8_PLANNERS, AnyPlanner, custom_op, register_fake

AnyTensor: TypeAlias = torch.Tensor | Tensor

ACTIVATION_DTYPES = HALVES | {torch.float32}


def expect(name: str, x: AnyTensor | None, dtypes: Collection[torch.dtype], shape: Sequence[int | str] | None) -> None:
    """A word in the shape stands for any size, and None for any shape. An absent tensor passes."""
    check_dtype(name, x, dtypes)
    if shape is not None:
        check_shape(name, x, shape)


def checked_op(
    schema: str, check: Callable[..., None], in_torch: Callable[..., Any], float8: bool = False, **traits: Any
) -> Callable[[AnyPlanner], AnyPlanner]:
    """A traceable `custom_op` whose planner and fallback both get only the calls for which `check` raises nothing.

    With `float8`, the planner also gets those that have an fp8 dtype. Only an op that takes fp64 can be `comparable`.
    """
    name, _, rest = schema.partition("(")
    parameters = rest.partition(") -> ")[0].split(", ")
    written = {position: parameter.split()[-1] for position, parameter in enumerate(parameters) if "!" in parameter}
    required = [position for position, each in enumerate(parameters) if re.match(r"Tensor(\(\w!\))? ", each)]

    def validate(arguments: Sequence[Any]) -> list[Any]:
        """Returns the tensors that the call writes."""
        for position in required:  # The dispatcher lets None through.
            if arguments[position] is None:
                raise TypeError(f"{parameters[position].split()[-1]} must be a tensor, not None")
        check(*arguments)
        for position, target in written.items():
            check_written(target, arguments[position])
        return [arguments[position] for position in written if arguments[position] is not None]

    def fallback(*arguments: Any) -> Any:
        validate(arguments)
        check_devices(*arguments)
        return in_torch(*arguments)

    def decorate(planner: AnyPlanner) -> AnyPlanner:
        @functools.wraps(planner)
        def checked(plan: Builder, *arguments: Any) -> Any:
            plan.bump(require_valid(validate, arguments))
            return planner(plan, *arguments)

        custom_op(schema, fallback, **traits)(checked)
        register_fake(name, fallback)
        if float8:
            FLOAT8_PLANNERS[f"tritops::{name}"] = checked
        return planner

    return decorate
