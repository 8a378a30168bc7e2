"""The op that runs a user's Triton function of single elements, for FlagGems' `pointwise_dynamic`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import result_type
from tritops.engines.layout import broadcast, result_strides
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op
from tritops.runtime.triton_private import JITFunction

KINDS = "DEFAULT", "NO_OPMATH", "INT_TO_FLOAT", "ALWAYS_BOOL", "COMPLEX_TO_FLOAT", "BOOL_TO_LONG"


class Promotion(NamedTuple):
    """How one result's dtype follows from some of the inputs."""

    inputs: Sequence[int]
    kind: str

    def dtype(self, operands: Sequence[Tensor | Number], default: torch.dtype) -> torch.dtype:
        common = result_type([operands[k] for k in self.inputs], default)
        if self.kind == "INT_TO_FLOAT" and common not in FLOATS:
            return default
        if self.kind == "BOOL_TO_LONG" and common is torch.bool:
            return torch.int64
        return torch.bool if self.kind == "ALWAYS_BOOL" else common


class UserFunction(NamedTuple):
    formula: JITFunction
    is_tensor: list[bool]  # For each input.
    promotions: list[Promotion]  # For each result.


FUNCTIONS: dict[str, UserFunction] = {}


def _refuse(name: str, tensors: list[torch.Tensor], numbers: Any, outs: list[torch.Tensor], places: Any) -> NoReturn:
    """PyTorch has no kernel to which a call could go back."""
    name, shape = FUNCTIONS[name].formula.__name__, torch.broadcast_shapes(*[x.shape for x in tensors])
    if wrong := [out.shape for out in outs if out.shape != shape]:
        raise RuntimeError(f"{name} gives the shape {tuple(shape)}, not {tuple(wrong[0])}")
    found = ", ".join(f"{x.dtype} on {x.device}" for x in (*tensors, *outs))
    raise RuntimeError(
        f"{name} cannot run on {found}. It must compile, its tensors must be real ones on tritops' device, and an "
        "output must not overlap itself or a part of another"
    )


@custom_op(
    "user_pointwise(str name, Tensor[] tensors, Scalar[] numbers, Tensor(a!)[] outs, int[] places) -> Tensor[]",
    _refuse,
    checks_aliases=True,
)
def user_pointwise(
    plan: Builder, name: str, tensors: list[Tensor], numbers: list[Number], outs: list[Tensor], places: list[int]
) -> list[Tensor]:
    """The `outs` take the results at those `places`, and the other results are returned."""
    formula, is_tensor, promotions = FUNCTIONS[name]
    require(all(isinstance(x, Tensor) for x in tensors), "scalar on the host")
    shape, given, sources = broadcast(tensors), dict(zip(map(int, places), outs)), (iter(numbers), iter(tensors))
    for out in outs:
        require(out.shape == shape, "out= has another shape")
        pointwise.check_overlap(out, [x for x in (*tensors, *outs) if x is not out])
    inputs: list[Any] = [next(sources[each]) for each in is_tensor]
    results = [
        given.get(k) or plan.empty(shape, each.dtype(inputs, plan.flags.default_dtype), result_strides(shape, tensors))
        for k, each in enumerate(promotions)
    ]
    is_double = any(x.dtype is torch.float64 for x in (*tensors, *results))
    by_kind = {bool: torch.bool, int: torch.int64, float: torch.float64 if is_double else torch.float32}
    types = tuple(x.dtype if isinstance(x, Tensor) else by_kind[x.kind] for x in inputs)
    pointwise.apply(plan, pointwise.Functor(formula, types, types), results, inputs)
    plan.bump(outs)
    return [result for k, result in enumerate(results) if k not in given]
