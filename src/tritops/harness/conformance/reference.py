"""PyTorch's further answers to a call: in fp64, and for slightly different arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tritops.harness.cases.recipe import is_pointwise, recipe_for
from tritops.harness.conformance.accuracy import Neighbour, Rounding, epsilon
from tritops.harness.conformance.agreement import Arguments, Run, Tree, in_fp64, replicate, tensors_in
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.registry import Op
from tritops.runtime.torch_private import pytree

ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
NEIGHBOURS = 32
FACTORS = 100_003  # They repeat after this many elements, a prime, so that no two rows get the same.
FORMULA_UNITS = 16  # A random change is a fraction of its step, and a formula rounds several times.
FP32_ONLY = ("state_steps", "grad_scale", "found_inf", "inv_scale", "lr")  # CUDA would misread them in fp64.


def _step(dtype: torch.dtype) -> float:
    """Several units in the last place, and so far above `epsilon` that a jump in the results counts for little."""
    return max(1024 * epsilon(dtype), 4 * torch.finfo(dtype).eps)


def _shrunk(tree: Tree, step: float, generator: torch.Generator) -> Tree:
    """Towards zero, so that a probability stays one."""

    def shrink(x: Tensor) -> Tensor:
        if not (x.dtype in FLOATS and x.layout is torch.strided and x.numel()):
            return x
        uniform = torch.rand(min(x.numel(), FACTORS), generator=generator, dtype=opmath(x.dtype), device="cpu")
        factors = (1 - step * uniform).to(x.device).repeat(-(-x.numel() // FACTORS))[: x.numel()]
        return torch.empty_like(x).copy_(x * factors.view(x.shape))

    return pytree.tree_map_only(Tensor, shrink, tree)


@dataclass(frozen=True)
class Reference:
    """`function` is PyTorch's, and `arguments` are as they were before the call. Without an `op`, any will do."""

    function: Callable[..., object]
    arguments: Arguments
    op: Op | None = None
    device: str | None = None  # Where to run it, if not where the arguments are.
    fp64_device: str | None = None

    def _changed(self, arguments: Arguments, change: Callable[[dict], dict], device: str | None) -> Arguments:
        """Copies of the arguments, with `change` applied to all but those of FP32_ONLY."""
        args, kwargs = arguments
        names = [argument.name for argument in self.op.schema.arguments] if self.op else []
        kept: Collection[str | int] = {*FP32_ONLY, *(at for at, name in enumerate(names) if name in FP32_ONLY)}
        values: dict = replicate(dict([*enumerate(args), *kwargs.items()]), device)
        values |= change({key: value for key, value in values.items() if key not in kept})
        return tuple(values.pop(at) for at in range(len(args))), values

    def _run(self, arguments: Arguments) -> Run:
        args, kwargs = arguments
        return Run(self.function(*args, **kwargs), arguments)

    def _in_fp64(self, arguments: Arguments) -> Run:
        return self._run(self._changed(arguments, in_fp64, self.fp64_device or self.device))

    def exact(self) -> Run:
        return self._in_fp64(self.arguments)

    def _neighbours(self) -> Iterator[Neighbour]:
        steps = [_step(x.dtype) for x in tensors_in(self.arguments) if x.dtype in FLOATS]
        generator = torch.Generator("cpu").manual_seed(0)
        for _ in range(NEIGHBOURS if steps else 0):
            shrink = functools.partial(_shrunk, step=max(steps), generator=generator)
            arguments = self._changed(self.arguments, shrink, self.device)
            try:
                exact = tensors_in(self._in_fp64(arguments))
            except ERRORS:
                exact = []
            try:
                stock = tensors_in(self._run(arguments))
            except ERRORS:
                return
            yield Neighbour(stock, exact or stock, max(steps))

    def rounding(self) -> Rounding:
        """A sum's error grows as the root of its length, which for a product is about the root of an operand's size."""
        recipe = recipe_for(self.op.name if self.op else "")
        sizes = [] if self.op and is_pointwise(self.op) else [x.numel() for x in tensors_in(self.arguments)]
        units = max(FORMULA_UNITS, 4 * max(sizes, default=0) ** 0.25)
        if recipe.tf32(self.arguments):
            units += 8 * 2**13  # TF32 has 13 bits fewer.
        return Rounding(self._neighbours, units, recipe.slack and functools.partial(recipe.slack, self.arguments))
