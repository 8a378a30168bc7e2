"""Which planner stands for which overload of which operator."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tritops.runtime import torch_private
from tritops.runtime.errors import HandBack

Planner = Callable[..., Any]
AnyPlanner = TypeVar("AnyPlanner", bound=Planner)


class Role(enum.IntFlag):
    """What an encoder must know of an argument beyond its value. signature.h has the same bits."""

    NUMBER = 1  # An integer here is an operand that goes to the kernel, not a dimension or a size.
    WRITTEN = 2
    EXACT = 4  # The planner needs the number's value, so each value gets its own plan.


@dataclass(frozen=True, eq=False)
class Op:
    """One overload. Its planner takes a Builder and the schema's arguments, less those that follow `out=`."""

    schema: torch.FunctionSchema
    planner: Planner
    host_scalars: bool = False  # The planner takes a Number where the schema has a Tensor.
    checks_aliases: bool = False  # The planner checks for itself arguments that cover the same memory.
    comparable: bool = True  # The kernel that it replaces gives the same answers, so `--verify` can ask that one.
    backends: tuple[str, ...] = ()  # If only some vendors' PyTorch reaches it, their backends' names.
    exact: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()  # Arguments that the op writes although its schema does not say so.
    continuation: Callable[..., Any] | None = None  # Makes results whose shape depends on the data.
    rewrite: Callable[..., tuple[object, ...]] | None = None  # Makes other arguments, after `NeedsRewrite`.
    composite: Callable[..., None] | None = (
        None  # Hands back what continuation cannot differentiate, from real arguments.
    )

    def is_reached_on(self, backend: str) -> bool:
        return not self.backends or backend in self.backends

    @functools.cached_property
    def name(self) -> str:
        return self.schema.name.partition("::")[2]

    @property
    def family(self) -> str:
        """The module that defines it. A partial planner's first argument may be its formula."""
        source = self.planner
        if isinstance(source, functools.partial):
            formula = getattr(source.args[0], "function", None) if source.args else None
            source = getattr(formula, "fn", source.func)
        return source.__module__

    @functools.cached_property
    def counted_as(self) -> str:
        """Its name in `stats()`. A step has none, since the op that it belongs to is counted."""
        return "" if self.schema.name.startswith("tritops_steps::") else self.name

    @property
    def qualified_name(self) -> str:
        return torch_private.qualified_name(self.schema)

    @functools.cached_property
    def complex_planner(self) -> Planner | None:
        """It gets the calls that have a complex tensor, number or dtype, so that `planner` never meets one."""
        return COMPLEX_PLANNERS.get(self.qualified_name)

    @functools.cached_property
    def types(self) -> tuple[str, ...]:
        return tuple(str(argument.real_type) for argument in self.schema.arguments)

    @functools.cached_property
    def inputs(self) -> int:
        """How many arguments come before the `out=` ones."""
        return sum(not argument.is_out for argument in self.schema.arguments)

    @functools.cached_property
    def returns(self) -> int:
        return len(self.schema.returns)

    @functools.cached_property
    def roles(self) -> tuple[int, ...]:
        return tuple(
            int(
                Role.NUMBER * any(word in kind for word in ("Tensor", "number", "float"))
                | Role.WRITTEN * (argument.is_write or argument.name in self.writes)
                | Role.EXACT * (argument.name in self.exact)
            )
            for argument, kind in zip(self.schema.arguments, self.types)
        )


OPS: dict[str, Op] = {}
STEPS: dict[str, Op] = {}
COMPLEX_PLANNERS: dict[str, Planner] = {}
FLOAT8_PLANNERS: dict[str, Planner] = {}


def register(schema: torch.FunctionSchema, planner: Planner, **traits: Any) -> None:
    entry = Op(schema, planner, **traits)
    if OPS.setdefault(entry.qualified_name, entry) is not entry:
        raise ValueError(f"{entry.qualified_name} has two planners")


def leaves(name: str) -> list[torch.FunctionSchema]:
    """The overloads of an operator that may be overridden: replacing a composite would remove its gradient."""
    return [schema for schema in torch_private.schemas(name) if torch_private.is_leaf(schema)]


_custom, _steps = torch.library.Library("tritops", "DEF"), torch.library.Library("tritops_steps", "DEF")


def _define(
    library: torch.library.Library, schema: str, fallback: Callable[..., Any], differentiable: bool = False
) -> torch.FunctionSchema:
    name = library.define(schema)
    library.impl(name, fallback, "CompositeExplicitAutograd")
    for key in () if differentiable else ("Autograd", "ADInplaceOrView"):  # Their defaults would walk every list again.
        library.impl(name, torch.library.fallthrough_kernel, key)
    return torch_private.schemas(f"{library.ns}::{name}")[0]


def custom_op(
    schema: str, fallback: Callable[..., Any], differentiable: bool = False, **traits: Any
) -> Callable[[AnyPlanner], AnyPlanner]:
    """Define `torch.ops.tritops.<name>`. `fallback` answers on a device with no backend, and takes the hand-backs.

    A `differentiable` op gets its gradient from `tritops.fused`.
    """
    defined = _define(_custom, schema, fallback, differentiable)

    def decorate(planner: AnyPlanner) -> AnyPlanner:
        register(defined, planner, **{"comparable": False, **traits})
        return planner

    return decorate


def layer_op(schema: str, fallback: Callable[..., Any], **traits: Any) -> Callable[[AnyPlanner], AnyPlanner]:
    """An `custom_op` that torch.compile can trace, since its fallback lays out the results as its planner does."""
    decorate = custom_op(schema, fallback, comparable=True, **traits)
    register_fake(schema.partition("(")[0], fallback)
    return decorate


def register_fake(name: str, function: Callable[..., Any]) -> None:
    """How a trace finds the results' layouts of one of our custom ops."""
    torch.library.register_fake(f"tritops::{name}", function, lib=_custom)


def _not_served(*args: object, **kwargs: object) -> None:
    raise HandBack("a later step is not supported")


def step(schema: str) -> Callable[[Planner], Op]:
    """Make a planner one that an op's continuation can run."""
    defined = _define(_steps, schema, _not_served)
    return lambda planner: STEPS.setdefault(torch_private.qualified_name(defined), Op(defined, planner))


@functools.cache
def first_step(op: Op) -> Op:
    """What the planner of an op's functional form does before its continuation, as a step."""
    return step(f"{op.name}({str(op.schema).partition('(')[2].partition(' -> ')[0]} -> Tensor[]")(op.planner)


def _inputs(schema: torch.FunctionSchema) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema.arguments if not argument.is_out]


def forms(overload: str) -> Iterator[torch.FunctionSchema]:
    """An overload and its `out=` forms."""
    name, _, overload_name = overload.partition(".")
    by_name = {schema.overload_name: schema for schema in torch_private.schemas(name)}
    if (named := by_name.get(overload_name)) is None:
        known = ", ".join(f"{name}.{each}".rstrip(".") for each in by_name) or "no op of that name"
        raise ValueError(f"PyTorch has no overload {overload}; it has {known}")
    for schema in leaves(name):
        # An out= form that takes a list is composed from the functional one.
        listed = any(argument.is_out and "List" in str(argument.type) for argument in schema.arguments)
        if _inputs(schema) == _inputs(named) and not listed:
            yield schema


def op(*overloads: str, **traits: Any) -> Callable[[AnyPlanner], AnyPlanner]:
    """Make a function the planner of ATen overloads such as "sum.dim_IntList", and of their `out=` forms."""

    def decorate(planner: AnyPlanner) -> AnyPlanner:
        for overload in overloads:
            for schema in forms(overload):
                register(schema, planner, **traits)
        return planner

    return decorate


def float8_op(*overloads: str) -> Callable[[AnyPlanner], AnyPlanner]:
    """As `op`, for the calls that have an fp8 dtype, which an overload's own planner never gets."""

    def decorate(planner: AnyPlanner) -> AnyPlanner:
        for overload in overloads:
            FLOAT8_PLANNERS.update(dict.fromkeys(map(torch_private.qualified_name, forms(overload)), planner))
        return planner

    return decorate
