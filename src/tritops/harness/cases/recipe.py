"""What the harness must be told of an op, beyond its schema, in order to call it and to judge it."""

from __future__ import annotations

import fnmatch
import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.harness.conformance.agreement import Arguments, Reconcile, tensors_in
from tritops.runtime.planning.specs import Shape
from tritops.runtime.registry import Op


class Shapes(NamedTuple):
    """`checked` are just large enough for the kernels that use whole vectors, and quick even in the interpreter."""

    checked: tuple[Shape, ...]
    timed: tuple[Shape, ...]


ROWS = Shapes(((3, 5), (72, 512), (5, 9001)), ((32, 128), (4096, 1024), (16384, 4096), (1024, 50257)))
# The powers of two that scale a tensor's slices, cyclically. The last is the largest, so a sum that drops it fails.
SLICE_EXPONENTS = (16, 0, -16, 3)


@dataclass(frozen=True)
class Inputs:
    """One case of an op, with methods that make its tensors."""

    name: str
    dtype: torch.dtype
    shape: Shape
    device: str
    varied: bool = True  # Else values lie between 0.1 and 0.9, which keeps a timed call off every slow path.
    pointwise: bool = False  # No result depends on two elements of a tensor, so one may dwarf its neighbours.

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) * (high - low) + low

    def _signs(self, *shape: int) -> Tensor:
        return 1 - 2 * (self.uniform(0, 1, *shape) < 0.5).float()

    def positive(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        sample = self.uniform(-6, 2, *shape).exp2() if self.varied else self.uniform(0.1, 0.9, *shape)
        return sample.to(dtype or self.dtype)

    def probabilities(self, *shape: int) -> Tensor:
        return self.uniform(-9, 6, *shape).sigmoid().to(self.dtype) if self.varied else self.positive(*shape)

    def terms(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Of both signs, and near enough in size that a sum along any dimension changes if one is dropped."""
        sample = self.positive(*shape, dtype=dtype)
        return sample * self._signs(*shape).to(sample.dtype) if self.varied else sample

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Of both signs and many magnitudes: element by element for a pointwise op, and else slice by slice."""
        dtype, uniform = dtype or self.dtype, self.uniform(0, 1, *shape)
        if dtype is torch.bool:
            return uniform < 0.5
        if not self.varied:
            return (uniform * 0.8 + 0.1 if dtype.is_floating_point else uniform * 6 + 1).to(dtype)
        if not dtype.is_floating_point:
            sizes = (uniform * (torch.iinfo(dtype).bits - 2)).exp2()
            return (sizes * self._signs(*shape) if dtype.is_signed else sizes).to(dtype)
        exponent_scale = 0.125 if dtype is torch.float16 else 1  # fp16 has a narrow range.
        if self.pointwise:  # Halves bring ties, zeros and the ends of domains. Activations bend within 16 of zero.
            far = (self.uniform(-30, 30, *shape) * exponent_scale).exp2() * self._signs(*shape)
            near = self.terms(*shape, dtype=torch.float32) * 4
            halves = self.uniform(-4, 4, *shape).round() / 2
            return torch.where(uniform < 0.4, far, near.where(uniform < 0.9, halves)).to(dtype)
        sample = self.terms(*shape, dtype=torch.float32)
        if len(shape) > 1:
            exponents = [
                SLICE_EXPONENTS[slices % len(SLICE_EXPONENTS)] * exponent_scale for slices in reversed(range(shape[0]))
            ]
            sample *= sample.new_tensor(exponents).exp2().view(-1, *[1] * (len(shape) - 1))
        return sample.to(dtype)

    def single(self, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def indices(self, size: int, *shape: int) -> Tensor:
        return torch.randint(size, shape, device=self.device)


def is_pointwise(op: Op) -> bool:
    """Whether the op works element by element. `host_scalars` tells: no other takes a number in place of a tensor."""
    return op.host_scalars


NamedArguments = dict[str, Any]  # By their names in the schema. Names that an overload lacks are ignored.
Fit = Callable[[Inputs], NamedArguments]


@dataclass(frozen=True)
class Recipe:
    fit: Fit = lambda inputs: {}  # The arguments that must fit the others. The rest are made from the schema.
    shapes: Shapes = ROWS
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)
    transposes: bool = True  # Whether PyTorch's kernel survives a first tensor whose last dimensions are swapped.
    overload: str | None = None  # By default the one that takes a dimension, or else the most tensors.
    entries: tuple[str, ...] = ()  # The OpInfo entries that reach the op, if its name does not give them away.
    unread: tuple[str, ...] = ()  # Arguments that are overwritten, or that give only a shape.
    unwritten: tuple[str, ...] = ()  # Arguments that the schema lets it write, although this call does not.
    promotes: bool = False  # Integers in its first argument stand for floats, which the fp64 reference must be given.
    reconcile: Reconcile | None = None  # For an op with many right answers.
    comparable: Callable[[Arguments], bool] = lambda arguments: True
    # Whether CUDA's kernel is known to be wrong for this call, so that the CPU's must be the reference.
    wrong_on_cuda: Callable[[Arguments], bool] = lambda arguments: False
    # Changes, in place, those elements of an OpInfo sample on which PyTorch's own kernel would never finish.
    shorten: Callable[[Arguments], None] = lambda arguments: None
    tf32: Callable[[Arguments], bool] = lambda arguments: False  # Whether this call may round its operands to TF32.
    # A further error that a result may have, where terms cancel inside the op whatever its arguments are.
    slack: Callable[[Arguments, Tensor], Tensor | float] | None = None

    def misleads(self, arguments: Arguments) -> bool:
        """Whether PyTorch's kernel on the arguments' device is wrong for this call, and so cannot be the reference."""
        return any(x.is_cuda for x in tensors_in(arguments)) and self.wrong_on_cuda(arguments)


_RECIPES: dict[str, Recipe] = {}


def add(*patterns: str, **fields: Any) -> None:
    """Give a recipe to ATen names or globs. The longest pattern that matches a name is the one that counts."""
    _RECIPES.update(dict.fromkeys(patterns, Recipe(**fields)))


def recipe(*patterns: str, **fields: Any) -> Callable[[Fit], Fit]:
    def decorate(fit: Fit) -> Fit:
        add(*patterns, fit=fit, **fields)
        return fit

    return decorate


@functools.cache
def recipe_for(name: str) -> Recipe:
    package = importlib.import_module("tritops.harness.recipes")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    matches = [pattern for pattern in _RECIPES if fnmatch.fnmatchcase(name, pattern)]
    return _RECIPES[max(matches, key=len)] if matches else Recipe()
