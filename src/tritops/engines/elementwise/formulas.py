"""Turns a pointwise formula into the planners of all its overloads: functional, in-place, out and foreach.

Arguments reach the formula's parameters by position. A parameter's annotation says what it is: a Tile takes part in
type promotion, a Scalar does not, a Mask is bool, and a constexpr gets the literal argument.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import triton

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.pointwise import Functor, Operand
from tritops.engines.language import Function, Tile
from tritops.engines.layout import broadcast, result_strides, strides_like, suggested_order
from tritops.runtime import registry, torch_private
from tritops.runtime.dtypes import ALL, FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides, place_of

Value: TypeAlias = Tensor | Number | float | str | None  # An op's argument, or the formula's default for it.
Substitute: TypeAlias = tuple[Function | float, ...]  # Another formula to run, followed by its options.
Rule: TypeAlias = Callable[..., Substitute | None]  # It takes the common dtype and the arguments, and checks the call.
Apply: TypeAlias = Callable[[Builder, Functor, Sequence[Tensor], Sequence[Operand]], None]


def result_type(operands: Sequence[Tensor | Number], default: torch.dtype) -> torch.dtype:
    """PyTorch's promotion: 0-dim tensors, and then Python scalars, count only if of a higher category."""
    by_rank: list[torch.dtype | None] = [None, None, None]  # Tensors with dimensions, 0-dim ones, Python scalars.
    for x in operands:
        if isinstance(x, Tensor):
            rank, dtype = (0 if x.shape else 1), x.dtype
        else:
            rank, dtype = (1, x.dtype) if x.dtype else (2, {bool: torch.bool, int: torch.int64}.get(x.kind, default))
        by_rank[rank] = torch.promote_types(by_rank[rank] or dtype, dtype)
    return max(filter(None, by_rank), key=_category)  # Of equal categories, the first wins.


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype in FLOATS else 0 if dtype is torch.bool else 1


class Typed(NamedTuple):
    functor: Functor
    result: torch.dtype


@dataclass(frozen=True, eq=False)
class Formula:
    """A pointwise function, with the rules by which its ops promote, check and lay out their arguments."""

    function: Function
    dtypes: frozenset[torch.dtype] = ALL  # The common dtypes that it serves.
    to_float: bool = False  # Integer and bool operands promote to the default float.
    returns: torch.dtype | None = None  # The result's dtype, if not the common one.
    rounds: bool = False  # As on CUDA, numbers are rounded to the common dtype rather than kept in fp32.
    same_dtype: bool = False  # Tensors of different dtypes are an error.
    exact_out: bool = False  # An `out=` of another dtype is an error.
    rule: Rule | None = None
    # The result's layout: a memory format, or the operands that decide its strides, in order of precedence.
    # `channels_last` stands for the format that the first operand suggests, and does not hold on the CPU.
    layout: tuple[int, ...] | torch.memory_format | None = None
    arrange: Callable[..., Sequence[Any]] | None = None  # Makes the function's arguments of the schema's.
    loops: bool = False  # How long it runs depends on the values, so lanes past the end must hold harmless ones.
    jumps: bool = False  # It is discontinuous, so when fused it must see its operands as they would be stored.

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function.fn).parameters.values())

    @functools.cached_property
    def options(self) -> list[bool]:
        """Which parameters are compile-time constants."""
        return [*map(_is_option, self.parameters)]

    @functools.cached_property
    def _typed(self) -> dict[Hashable, Typed]:
        return {}

    def complete(self, arguments: Sequence[Value | list[Value]]) -> list[Any]:
        """Add the formula's defaults for the arguments that an overload lacks."""
        arguments = self.arrange(*arguments) if self.arrange else arguments
        return [*arguments, *[parameter.default for parameter in self.parameters[len(arguments) :]]]

    def typed(self, arguments: Sequence[Value], default: torch.dtype) -> Typed:
        """The functor and the result's dtype for these arguments. The answer is kept, since long lists ask often."""
        key = (default, *map(_type_key, arguments))
        if (typed := self._typed.get(key)) is None:
            typed = self._typed[key] = self._promote(arguments, default)
        return typed

    def _promote(self, given: Sequence[Value], default: torch.dtype) -> Typed:
        arguments: list[Value] = []
        inputs: list[tuple[Tensor | Number, str]] = []  # Each with its parameter's annotation.
        options: list[object] = []
        for x, parameter in zip(given, self.parameters):
            if _is_option(parameter):
                options.append(x)
            elif isinstance(x, Tensor | Number | int | float):
                x = Number(type(x), place_of(x), -1) if isinstance(x, int | float) else x  # It is a default.
                inputs.append((x, parameter.annotation))
            arguments.append(x)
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
        functor = Functor(function, tuple(through), tuple(compute), tuple(options), self.loops)
        return Typed(functor, self.returns or common)

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments that the kernel gets at run time."""
        return [x for x, parameter in zip(arguments, self.parameters) if x is not None and not _is_option(parameter)]

    def output(self, plan: Builder, arguments: Sequence[Value], result: torch.dtype, given: Tensor | None) -> Tensor:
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
            tensors = [x for index in self.layout if type(x := arguments[index]) is Tensor]
        return plan.empty(shape, result, result_strides(shape, tensors))


FORMULAS: dict[str, Formula] = {}  # By the qualified names of the functional overloads that they serve.


def _is_option(parameter: inspect.Parameter) -> bool:
    return "constexpr" in parameter.annotation


def _type_key(x: Value) -> Hashable:
    """All that promotion and the rules read of an argument."""
    if type(x) is Tensor:
        return x.dtype, not x.shape
    return (x.kind, x.place, x.dtype) if type(x) is Number else x


def _plan_single(
    formula: Formula, in_place: bool, plan: Builder, *given: Value, apply: Apply = pointwise.apply
) -> Tensor:
    """A specialist may replace `apply`, to launch in another way."""
    arguments = formula.complete(given)
    functor, result = formula.typed(arguments, plan.flags.default_dtype)
    target = arguments[0] if in_place else plan.outs.pop() if plan.outs else None
    output = formula.output(plan, arguments, result, target)
    apply(plan, functor, [output], formula.inputs(arguments))
    return output


def planner_of(formula: Formula, in_place: bool = False) -> registry.Planner:
    """For an op that takes the formula's arguments."""
    return functools.partial(_plan_single, formula, in_place)


class _Member(NamedTuple):
    output: Tensor
    inputs: list[Operand]


def _plan_lists(formula: Formula, in_place: bool, plan: Builder, *given: Value | list[Value]) -> list[Tensor]:
    """Members that are alike in dtypes share a launch. One that broadcasts or has gaps gets a separate launch."""
    arguments = formula.complete(given)
    lists = [x for x in arguments if isinstance(x, list)]
    multi_tensor.check_lists(*lists)
    require(all(not x.shape and x.alias_group is None for x in arguments if type(x) is Tensor))
    outputs: list[Tensor] = []
    groups: dict[tuple[Functor, tuple[torch.dtype, ...]], list[_Member]] = {}
    for index in range(len(lists[0])):
        member = [x[index] if isinstance(x, list) else x for x in arguments]
        tensors = [x[index] for x in lists if type(x[index]) is Tensor]
        require(len(tensors) == sum(type(x[0]) is Tensor for x in lists) and tensors, "scalar on the host")
        functor, result = formula.typed(member, plan.flags.default_dtype)
        if not in_place and multi_tensor.is_regular(tensors):
            output = plan.empty(tensors[0].shape, result, tensors[0].strides)
        else:
            output = formula.output(plan, member, result, member[0] if in_place else None)
        outputs.append(output)
        if multi_tensor.is_regular([output, *tensors]):
            dtypes = output.dtype, *[tensor.dtype for tensor in tensors]
            groups.setdefault((functor, dtypes), []).append(_Member(output, formula.inputs(member)))
        else:
            pointwise.apply(plan, functor, [output], formula.inputs(member))
    for (functor, _), members in groups.items():
        columns = zip(*[each.inputs for each in members])
        inputs = [_list_input(x, column) for x, column in zip(formula.inputs(arguments), columns)]
        results = [each.output for each in members]
        if in_place:
            inputs[0] = results  # The same list, so that the kernel finds both in one column of its table.
        multi_tensor.apply(plan, functor, [results], inputs)
    if in_place:
        plan.bump(outputs)
    return outputs


def _list_input(argument: Operand | list[Operand], column: Sequence[Operand]) -> multi_tensor.Input:
    """An argument of a foreach op as `multi_tensor` takes it. `column` has its value for each member of a group."""
    if not isinstance(argument, list):
        return argument
    return cast(list[Tensor], list(column)) if type(column[0]) is Tensor else multi_tensor.ScalarList(column)


def formula(*names: str, **traits: Any) -> Callable[[Callable[..., Tile]], Function]:
    """Serve the ATen ops in `names`, or else the one that has the function's name. `traits` are fields of `Formula`.

    Only the overloads whose arguments the function takes are served.
    """

    def decorate(function: Callable[..., Tile]) -> Function:
        entry = Formula(triton.jit(function), **traits)
        for name in names or (function.__name__.rstrip("_"),):
            for prefix, planner in (("", _plan_single), ("_foreach_", _plan_lists)):
                for suffix in ("", "_"):
                    for schema in registry.leaves(prefix + name + suffix):
                        if _suits(schema, entry, foreach=bool(prefix)):
                            bound = functools.partial(planner, entry, schema.arguments[0].is_write)
                            registry.register(schema, bound, host_scalars=True, checks_aliases=True)
                            if not (prefix or schema.is_mutable):
                                FORMULAS[torch_private.qualified_name(schema)] = entry
        return entry.function

    return decorate


def _suits(schema: torch.FunctionSchema, entry: Formula, foreach: bool) -> bool:
    inputs = [argument for argument in schema.arguments if not argument.is_out]
    has_out = len(inputs) < len(schema.arguments)
    scalars_in_tensor = any(argument.name == "scalars" and str(argument.type) == "Tensor" for argument in inputs)
    # A foreach op's out= form is composed from the functional one, and a tensor of `scalars` is read on the host.
    if foreach and (has_out or scalars_in_tensor):
        return False
    required = sum(parameter.default is parameter.empty for parameter in entry.parameters)
    return required <= len(inputs) <= len(entry.parameters)
