"""Gives ops their planners for complex calls, from a formula or as they are written.

A formula's parameter is a Complex or a real Tile, and then takes part in type promotion. Else it is a Coefficient,
which does not, or a Mask. The formula's return annotation says whether the result is a Complex, a real Tile or a Mask.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import triton

from tritops.engines.elementwise import complex_parts
from tritops.engines.elementwise.complex_parts import Complex, is_complex, planes
from tritops.engines.elementwise.formulas import Formula, result_type
from tritops.engines.language import Function
from tritops.runtime import registry, torch_private
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import ComplexNumber, Number, Tensor

Coefficient: TypeAlias = Complex  # A parameter such as `alpha`.
Value: TypeAlias = Tensor | Number | ComplexNumber

COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}


class Substitute(NamedTuple):
    """What a rule may return: another formula to run, and the dtype of the parts that it takes."""

    function: Function
    part: torch.dtype


def _real_part(x: Value) -> Tensor | Number:
    if isinstance(x, ComplexNumber):
        return x.real
    return planes(x)[0] if isinstance(x, Tensor) and is_complex(x) else x


def plan_formula(formula: Formula, in_place: bool, plan: Builder, *arguments: Any) -> Tensor:
    """Complex operands promote as their real parts would."""
    roles = [parameter.annotation for parameter in formula.parameters]
    promoted = [x for x, role in zip(arguments, roles) if role in ("Complex", "Tile")]
    part = result_type([*map(_real_part, promoted)], plan.flags.default_dtype)
    require(part in COMPLEX_OF and any(map(is_complex, promoted)) == ("Complex" in roles), "unsupported dtype")
    require(all(getattr(x, "dtype", None) is torch.bool for x, role in zip(arguments, roles) if role == "Mask"))
    chosen = cast(Substitute | None, formula.rule and formula.rule(part, *arguments))
    returns = inspect.get_annotations(formula.function.fn)["return"]
    result = {"Complex": COMPLEX_OF[part], "Tile": part, "Mask": torch.bool}[returns]
    target = arguments[0] if in_place else plan.outs.pop() if plan.outs else None
    require(target is None or returns == "Complex" or target.dtype is result, "dtypes differ")
    output = formula.output(plan, arguments, result, target)
    as_is = [{"Tile": part, "Mask": torch.bool}.get(role) for role in roles]
    return complex_parts.apply(plan, *(chosen or Substitute(formula.function, part)), output, arguments, as_is)


def _register(schemas: Iterable[torch.FunctionSchema], planner: registry.Planner) -> None:
    registry.COMPLEX_PLANNERS.update(dict.fromkeys(map(torch_private.qualified_name, schemas), planner))


def complex_formula(*, is_new: bool = False, **traits: Any) -> Callable[[Callable[..., Any]], Function]:
    """Serve the complex calls of the op that has the function's name, in the overloads whose arguments it takes.

    An op that `is_new` has no other planner. `traits` are `Formula`'s `exact_out`, `layout` and `rule`.
    """

    def decorate(function: Callable[..., Any]) -> Function:
        entry, name = Formula(triton.jit(function), **traits), function.__name__.rstrip("_")
        for suffix in ("", "_"):
            planner = functools.partial(plan_formula, entry, bool(suffix))
            for schema in registry.leaves(name + suffix):
                if sum(not argument.is_out for argument in schema.arguments) == len(entry.parameters):
                    _register([schema], planner)
                    if is_new:
                        registry.register(schema, planner)
        return entry.function

    return decorate


def complex_op(*overloads: str) -> Callable[[registry.AnyPlanner], registry.AnyPlanner]:
    """As `registry.op`, for the complex calls of ops that have a planner for real ones."""

    def decorate(planner: registry.AnyPlanner) -> registry.AnyPlanner:
        _register([schema for overload in overloads for schema in registry.forms(overload)], planner)
        return planner

    return decorate
