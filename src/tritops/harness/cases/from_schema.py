"""A call of any op for a given dtype and shape, made from its schema. Tests, benchmarks and the tuner share them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from tritops.dispatch.selection import aten_ops
from tritops.harness.cases.recipe import Inputs, is_pointwise, recipe_for
from tritops.harness.cases.timed_call import Call, TimedCall, shape_label
from tritops.harness.conformance.agreement import Arguments, Overload, bind, tensors_in
from tritops.runtime.planning.specs import Shape
from tritops.runtime.registry import Op

# Arguments that have no default, or one that leaves the op nothing to do.
_NUMBERS = {"min": 0.25, "min_val": 0.25, "max": 0.75, "max_val": 0.75, "eps": 1e-5, "epsilon": 1e-5, "lr": 1e-3}
_NUMBERS |= {"beta1": 0.9, "beta2": 0.999, "momentum": 0.9, "weight_decay": 0.01, "p": 0.1}
_OF_PROBABILITIES = ("bernoulli", "bernoulli_", "multinomial", "binary_cross_entropy", "binary_cross_entropy_backward")


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    shape: Shape
    transposed: bool = False  # The first tensor's last two dimensions are swapped in memory.

    @property
    def label(self) -> str:
        return shape_label(self.shape) + self._detail

    @property
    def _detail(self) -> str:
        return " transposed" * self.transposed

    @functools.cached_property
    def op(self) -> Op:
        overloads = [op for op in aten_ops() if op.name == self.name]
        if (named := recipe_for(self.name).overload) is not None:
            return next(op for op in overloads if op.schema.overload_name == named)

        def rank(op: Op) -> tuple[int, ...]:
            takes_dim = any(argument.name == "dim" for argument in op.schema.arguments)
            return takes_dim, op.types.count("List[Tensor]"), op.types.count("Tensor")

        return max((op for op in overloads if op.inputs == len(op.types)), key=rank)

    @property
    def overload(self) -> Overload:
        return getattr(getattr(torch.ops.aten, self.name), self.op.schema.overload_name or "default")

    def arguments(self, device: str) -> Arguments:
        """Shapes for conformance get values of many magnitudes, and shapes for timing get values in a narrow range."""
        varied = self.shape in recipe_for(self.name).shapes.checked
        make = Inputs(self.name, self.dtype, self.shape, device, varied, is_pointwise(self.op))
        given, args, kwargs = recipe_for(self.name).fit(make), [], {}
        for argument, kind in zip(self.op.schema.arguments, self.op.types):
            value = given[argument.name] if argument.name in given else _default_argument(make, argument, kind)
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        if self.transposed and args and isinstance(args[0], Tensor) and args[0].ndim > 1:
            args[0] = args[0].mT.contiguous().mT
        return tuple(args), kwargs

    def call(self, arguments: Arguments) -> Call:
        return bind(self.overload, arguments)

    def timed(self, device: str) -> TimedCall:
        def make() -> Call:
            return self.call(self.arguments(device))

        return TimedCall(self.name, make, self.dtype, self.shape, self._detail, self._bytes_moved)

    def _bytes_moved(self, call: Call) -> int:
        """Each argument whose values matter read once, and each result written once."""
        result = call()
        values = dict(zip([argument.name for argument in self.op.schema.arguments], call.args)) | call.keywords
        recipe = recipe_for(self.name)
        writable = [argument.name for argument in self.op.schema.arguments if argument.is_write]
        written = [values[name] for name in writable if name not in recipe.unwritten]
        read = [value for name, value in values.items() if name not in recipe.unread]
        fresh = [x for x in tensors_in(result) if not any(x is argument for argument in tensors_in(call.args))]
        return sum(x.nbytes for x in tensors_in((read, written, fresh)))


def _default_argument(make: Inputs, argument: torch.Argument, kind: str) -> object:
    """A value for an argument that the recipe does not give. `kind` is its type in the schema."""
    name = argument.name
    if kind == "List[Tensor]":
        return [member.clone() for member in make.values(*make.shape)]
    if kind == "Tensor" and make.name in _OF_PROBABILITIES:
        return make.probabilities(*make.shape)
    if kind == "Tensor" or (kind == "Optional[Tensor]" and name in ("min", "max")):
        return make.values(*make.shape, dtype=torch.bool if name in ("mask", "condition") else None)
    if name == "dim":
        return [-1] if "List" in kind else -1
    if name in _NUMBERS:
        return _NUMBERS[name] if make.dtype.is_floating_point else round(8 * _NUMBERS[name])
    if argument.has_default_value() or "Tensor" in kind:
        return argument.default_value
    if "bool" in kind:
        length = argument.N  # type: ignore[attr-defined]  # Of a list such as `bool[3]`.
        return [True] * length if length else name in ("train", "training")
    number = 0.5 if make.dtype.is_floating_point else 2
    return [number] * make.shape[0] if "List" in kind else number
