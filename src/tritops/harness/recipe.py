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

from tritops.harness.agreement import Arguments, Reconcile
from tritops.runtime.specs import Shape


class Shapes(NamedTuple):
    """`checked` are just large enough for the kernels that use whole vectors, and quick even in the interpreter."""

    checked: tuple[Shape, ...]
    timed: tuple[Shape, ...]


ROWS = Shapes(((3, 5), (72, 512), (5, 9001)), ((32, 128), (4096, 1024), (16384, 4096), (1024, 50257)))


@dataclass(frozen=True)
class Inputs:
    """One case of an op, and the makers of its tensors."""

    name: str
    dtype: torch.dtype
    shape: Shape
    device: str

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Within every op's domain, and on both sides of a threshold of one half."""
        dtype, uniform = dtype or self.dtype, torch.rand(shape, device=self.device)
        if dtype.is_floating_point:
            return (uniform * 0.8 + 0.1).to(dtype)
        return uniform < 0.5 if dtype is torch.bool else (uniform * 6 + 1).to(dtype)

    def single(self, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def indices(self, size: int, *shape: int) -> Tensor:
        return torch.randint(size, shape, device=self.device)


Fit = Callable[[Inputs], dict[str, Any]]


@dataclass(frozen=True)
class Recipe:
    fit: Fit = lambda inputs: {}  # By name, the arguments that must fit the others. The schema gives the rest.
    shapes: Shapes = ROWS
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)
    overload: str | None = None  # By default the one that takes a dimension, or else the most tensors.
    entries: tuple[str, ...] = ()  # The OpInfo entries that reach the op, if its name does not give them away.
    unread: tuple[str, ...] = ()  # Arguments that are overwritten, or that give only a shape.
    unwritten: tuple[str, ...] = ()  # Arguments that the schema lets it write, although this call does not.
    reconcile: Reconcile | None = None  # For an op with many right answers.
    comparable: Callable[[Arguments], bool] = lambda arguments: True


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
    families = importlib.import_module("tritops.harness.recipes")
    for family in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{family.name}")
    matches = [pattern for pattern in _RECIPES if fnmatch.fnmatchcase(name, pattern)]
    return _RECIPES[max(matches, key=len)] if matches else Recipe()
