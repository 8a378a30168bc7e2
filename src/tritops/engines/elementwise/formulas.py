"""Turns a pointwise formula into the planners of all its overloads: functional, in-place, out and foreach.

Arguments reach the formula's parameters by position. A parameter's annotation says what it is: a Tile takes part in
type promotion, a Scalar does not, a Mask is bool, and a constexpr gets the literal argument.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.layout import broadcast, result_strides, strides_like, suggested_order
from tritops.runtime import registry
from tritops.runtime.dtypes import ALL, FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides, place_of

# Checks a call beyond its dtype. It takes the common dtype and the arguments, and may return a tuple of another
# formula and its options.
Rule = Callable[..., Any]


def result_type(operands: Sequence[Tensor | Number], default: torch.dtype) -> torch.dtype:
    """PyTorch's promotion: 0-dim tensors, and then Python scalars, count only if of a higher category."""
    ranks: list[torch.dtype | None] = [None, None, None]
    for x in operands:
        if isinstance(x, Tensor):
            rank, dtype = (0 if x.shape else 1), x.dtype
        else:
            rank, dtype = (1, x.dtype) if x.dtype else (2, {bool: torch.bool, int: torch.int64}.get(x.kind, default))
        ranks[rank] = torch.promote_types(ranks[rank] or dtype, dtype)
    return max(filter(None, ranks), key=lambda dtype: 2 if dtype in FLOATS else dtype is not torch.bool)


class Typed(NamedTuple):
    functor: Functor
    result: torch.dtype


@dataclass(frozen=True, eq=False)
class Formula:
    function: Any
    dtypes: frozenset[torch.dtype] = ALL  # The common dtypes that it serves.
    to_float: bool = False  # Integer and bool operands promote to the default float.
    returns: torch.dtype | None = None  # The result's dtype, if not the common one.
    rounds: bool = False  # As on CUDA, numbers are rounded to the common dtype rather than kept in fp32.
    same_dtype: bool = False  # Tensors of different dtypes are an error.
    exact_out: bool = False  # An `out=` of another dtype is an error.
    rule: Rule | None = None
    # The operands that decide strides, if not in order, or a format. `channels_last` stands for the one that the first
    # operand suggests, and holds only off the CPU.
    layout: tuple[int, ...] | torch.memory_format | None = None

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function.fn).parameters.values())

    @functools.cached_property
    def _typed(self) -> dict[tuple[Any, ...], Typed]:
        return {}

    def complete(self, arguments: Sequence[Any]) -> list[Any]:
        """Add the formula's defaults for the arguments that an overload lacks."""
        return [*arguments, *[parameter.default for parameter in self.parameters[len(arguments) :]]]

    def typed(self, arguments: Sequence[Any], default: torch.dtype) -> Typed:
        key = (default, *map(_type_key, arguments))
        if (typed := self._typed.get(key)) is None:
            typed = self._typed[key] = self._type(arguments, default)
        return typed

    def _type(self, arguments: Sequence[Any], default: torch.dtype) -> Typed:
        roles = [parameter.annotation for parameter in self.parameters]
        options = [x for x, role in zip(arguments, roles) if "constexpr" in role]
        arguments = [
            Number(type(x), place_of(x), -1) if isinstance(x, int | float) and "constexpr" not in role else x
            for x, role in zip(arguments, roles)
        ]
        inputs = [(x, role) for x, role in zip(arguments, roles) if x is not None and "constexpr" not in role]
        promoted = [x for x, role in inputs if role == "Tile"]
        common = result_type(promoted, default)
        if self.to_float and common not in FLOATS:
            common = default
        require(common in self.dtypes, "unsupported dtype")
        require(not self.same_dtype or all(x.dtype is common for x in promoted), "dtypes differ")
        function, *options = (self.rule and self.rule(common, *arguments)) or (self.function, *options)
        through, compute = [], []
        for x, role in inputs:
            if role == "Mask":
                require(x.dtype is torch.bool or getattr(x, "kind", None) is bool)
                through.append(torch.bool)
            elif isinstance(x, Number):
                through.append(common if self.rounds or common not in FLOATS else opmath(common))
                require(x.fits(through[-1]), "scalar out of range")
            else:
                through.append(common)
            compute.append(torch.bool if role == "Mask" else opmath(common))
        return Typed(Functor(function, tuple(through), tuple(compute), tuple(options)), self.returns or common)

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [x for x, p in zip(arguments, self.parameters) if x is not None and "constexpr" not in p.annotation]

    def output(self, plan: Builder, arguments: Sequence[Any], result: torch.dtype, given: Tensor | None) -> Tensor:
        """A new tensor for the result, or the given one once it is known to suit."""
        tensors = [x for x in arguments if type(x) is Tensor]
        shape = broadcast(tensors) if tensors else ()
        if given is not None:
            require(given.shape == shape, "out= has another shape")
            if given.dtype is not result:
                require(
                    not (self.same_dtype or self.exact_out) and torch.can_cast(result, given.dtype), "dtypes differ"
                )
                require(self.returns or result is opmath(result), "dtypes differ")  # ATen would round twice.
            pointwise.check_overlap(given, tensors)
            return given
        if self.layout is torch.contiguous_format:
            return plan.empty(shape, result, dense_strides(shape))
        if self.layout is torch.preserve_format:
            require(tensors[0].shape == shape)
            return plan.empty(shape, result, strides_like(tensors[0]))
        if self.layout is torch.channels_last and not plan.device.is_cpu:
            require(tensors[0].shape == shape)
            return plan.empty(shape, result, dense_strides(shape, suggested_order(tensors[0])))
        if isinstance(self.layout, tuple):
            tensors = [arguments[index] for index in self.layout if type(arguments[index]) is Tensor]
        return plan.empty(shape, result, result_strides(shape, tensors))


def _type_key(x: Any) -> Any:
    if type(x) is Tensor:
        return x.dtype, not x.shape
    return (x.kind, x.place, x.dtype) if type(x) is Number else x


def _plan_single(
    formula: Formula, in_place: bool, plan: Builder, *given: Any, apply: Callable[..., None] = pointwise.apply
) -> Tensor:
    """A specialist may bring an `apply` of its own."""
    arguments = formula.complete(given)
    functor, result = formula.typed(arguments, plan.flags.default_dtype)
    target = arguments[0] if in_place else plan.outs.pop() if plan.outs else None
    output = formula.output(plan, arguments, result, target)
    apply(plan, functor, [output], formula.inputs(arguments))
    return output


def _plan_lists(formula: Formula, in_place: bool, plan: Builder, *given: Any) -> list[Tensor]:
    """Members that are alike in dtypes share a launch. One that broadcasts or has gaps gets a launch of its own."""
    arguments = formula.complete(given)
    lists = [x for x in arguments if isinstance(x, list)]
    multi_tensor.check_lists(*lists)
    require(all(not x.shape and x.alias_group is None for x in arguments if type(x) is Tensor))
    outputs: list[Tensor] = []
    groups: dict[tuple[Any, ...], list[tuple[Tensor, list[Any]]]] = {}
    for index in range(len(lists[0])):
        member = [x[index] if isinstance(x, list) else x for x in arguments]
        tensors = [x[index] for x in lists if type(x[index]) is Tensor]
        require(len(tensors) == sum(type(x[0]) is Tensor for x in lists) and tensors, "scalar on the host")
        functor, result = formula.typed(member, plan.flags.default_dtype)
        if not in_place and multi_tensor.is_regular(tensors):
            outputs.append(plan.empty(tensors[0].shape, result, tensors[0].strides))
        else:
            outputs.append(formula.output(plan, member, result, member[0] if in_place else None))
        if multi_tensor.is_regular([outputs[-1], *tensors]):
            key = (functor, outputs[-1].dtype, *[tensor.dtype for tensor in tensors])
            groups.setdefault(key, []).append((outputs[-1], formula.inputs(member)))
        else:
            pointwise.apply(plan, functor, [outputs[-1]], formula.inputs(member))
    for (functor, *_), members in groups.items():
        columns = zip(formula.inputs(arguments), zip(*[inputs for _, inputs in members]))
        inputs: list[Any] = [
            x if not isinstance(x, list) else list(column) if type(column[0]) is Tensor else multi_tensor.Each(column)
            for x, column in columns
        ]
        multi_tensor.apply(plan, functor, [inputs[0] if in_place else [output for output, _ in members]], inputs)
    if in_place:
        plan.bump(outputs)
    return outputs


def formula(*names: str, **traits: Any) -> Callable[[Callable[..., Any]], Any]:
    """Serve ATen's op of the function's name, or those in `names`: the overloads whose arguments the function takes."""

    def decorate(function: Callable[..., Any]) -> Any:
        entry = Formula(triton.jit(function), **traits)
        for name in names or (function.__name__.rstrip("_"),):
            for prefix, planner in (("", _plan_single), ("_foreach_", _plan_lists)):
                for suffix in ("", "_"):
                    for schema in registry.leaves(prefix + name + suffix):
                        if _suits(schema, entry, foreach=bool(prefix)):
                            bound = functools.partial(planner, entry, bool(suffix))
                            registry.register(schema, bound, host_scalars=True, checks_aliases=True)
        return entry.function

    return decorate


def _suits(schema: torch.FunctionSchema, entry: Formula, foreach: bool) -> bool:
    inputs = [argument for argument in schema.arguments if not argument.is_out]
    if (
        foreach
    ):  # Their out= forms are composed from the functional ones, and `scalars` as a tensor is read on the host.
        if len(inputs) < len(schema.arguments) or any(a.name == "scalars" and str(a.type) == "Tensor" for a in inputs):
            return False
    required = sum(parameter.default is parameter.empty for parameter in entry.parameters)
    return required <= len(inputs) <= len(entry.parameters)
