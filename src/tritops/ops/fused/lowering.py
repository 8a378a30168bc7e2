"""The ATen ops that can be fused, as operations on values that are not computed yet."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tritops.engines.elementwise.formulas import FORMULAS, Formula
from tritops.engines.fusion import values
from tritops.engines.fusion.kernel import select
from tritops.engines.fusion.values import Value
from tritops.engines.layout import ceil_div, wrap_dim
from tritops.engines.reduction import combiners
from tritops.engines.reduction.combiners import Combiner
from tritops.ops.elementwise import arithmetic, transcendental
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import Number, Tensor, place_of

Lowering = Callable[..., Value]  # It takes the result's dtype, and then the schema's arguments.

# Their results jump, so they must see an operand as it would be stored. So must every comparison.
DISCONTINUOUS = {
    *map(id, (arithmetic.fmod, arithmetic.remainder, arithmetic.floor_divide, arithmetic.div_rounded)),
    *map(id, (transcendental.floor, transcendental.ceil, transcendental.trunc, transcendental.round_)),
    id(transcendental.frac),
}
LOWERINGS: dict[str, Lowering] = {}


def _lowers(name: str) -> Callable[[Lowering], Lowering]:
    return lambda lowering: LOWERINGS.setdefault(f"aten::{name}", lowering)


def can_lower(op: str) -> bool:
    """After an earlier formula, the lanes past a tensor's end may hold a value on which a loop would never end."""
    return op in LOWERINGS or (op in FORMULAS and not FORMULAS[op].loops)


def lower(op: str, arguments: Sequence[Any], dtype: torch.dtype, default: torch.dtype) -> Value:
    if op in LOWERINGS:
        require(not isinstance(arguments[0], Number), "scalar on the host")
        return LOWERINGS[op](dtype, *arguments)
    return _formula(FORMULAS[op], arguments, default).to(dtype)


def _spec(argument: Any, is_option: bool) -> Any:
    """What a formula's rules see of an argument."""
    if isinstance(argument, Value):
        return Tensor(argument.dtype, argument.shape, (), -1)
    is_constant = isinstance(argument, int | float) and not is_option
    return Number(type(argument), place_of(argument), -1) if is_constant else argument


def _formula(formula: Formula, given: Sequence[Any], default: torch.dtype) -> Value:
    arguments = formula.complete(given)
    functor, dtype = formula.typed([*map(_spec, arguments, formula.options)], default)
    function, compute = functor.formula, functor.compute
    operands = [
        x.to(through) if isinstance(x, Value) else values.of_number(x, through)
        for x, through in zip(formula.inputs(arguments), functor.through)
    ]
    if dtype not in FLOATS or formula.jumps or id(function) in DISCONTINUOUS:
        operands = [x.rounded() for x in operands]
    if function is arithmetic.div and not isinstance(arguments[1], Value):  # As PyTorch's GPU kernel does.
        function, operands[1] = arithmetic.mul, values.apply(arithmetic.reciprocal, operands[1:], compute[1])
    return values.apply(function, operands, dtype, compute, functor.options)


@_lowers("reshape")
def _reshape(dtype: torch.dtype, x: Value, shape: list[int]) -> Value:
    return x.reshape(shape)


@_lowers("permute")
def _permute(dtype: torch.dtype, x: Value, order: list[int]) -> Value:
    return x.permute(order)


@_lowers("expand")
def _expand(dtype: torch.dtype, x: Value, shape: list[int], implicit: bool) -> Value:
    return x.expand(shape)


def _bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The start and the length of a slice."""
    start, end = (
        default if bound is None else greatest(bound + size, 0) if bound < 0 else least(bound, size)
        for bound, default in ((start, 0), (end, size))
    )
    require(start < end, "empty")
    return start, ceil_div(end - start, step)


@_lowers("slice.Tensor")
def _slice(dtype: torch.dtype, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    dim = wrap_dim(dim, len(x.shape))
    return x.narrow(dim, *_bounds(x.shape[dim], start, end, step), step)


@_lowers("clone")
def _clone(dtype: torch.dtype, x: Value, *_: object) -> Value:
    return x


@_lowers("_to_copy")
def _to_copy(dtype: torch.dtype, x: Value, *_: object) -> Value:
    return x.to(dtype)


@_lowers("copy")
def _copy(dtype: torch.dtype, target: Value, source: Value, non_blocking: bool) -> Value:
    require(isinstance(source, Value), "scalar on the host")
    return source.to(dtype).expand(target.shape)


@_lowers("full")
def _full(dtype: torch.dtype, shape: list[int], value: Number | float, *_: object) -> Value:
    return values.of_number(value, dtype).expand(shape)


def _overwritten(base: Value, part: Value, dim: int, start: int, total: int) -> Value:
    padded, inside = part.padded(dim, start, total)
    result = values.apply(select, [inside, padded, base], base.dtype)
    return replace(result, is_rounded=part.is_rounded and base.is_rounded)


@_lowers("cat")
def _cat(dtype: torch.dtype, tensors: list[Value], dim: int) -> Value:
    parts, dim = [x.to(dtype) for x in tensors], wrap_dim(dim, len(tensors[0].shape))
    *starts, total = 0, *itertools.accumulate(part.shape[dim] for part in parts)
    result, _ = parts[0].padded(dim, 0, total)
    for part, start in zip(parts[1:], starts[1:]):
        result = _overwritten(result, part, dim, start, total)
    return replace(result, parts=tuple((part, dim, start) for part, start in zip(parts, starts)))


@_lowers("slice_scatter")
def _slice_scatter(
    dtype: torch.dtype, base: Value, part: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    shape, dim = base.shape, wrap_dim(dim, len(base.shape))
    start, length = _bounds(shape[dim], start, end, step)
    if step == 1:
        return _overwritten(base, part.to(dtype), dim, start, shape[dim])
    require(length * step == shape[dim], "an uneven step")
    base, part = (x.reshape((*shape[:dim], length, size, *shape[dim + 1 :])) for x, size in ((base, step), (part, 1)))
    return _overwritten(base, part.to(dtype), dim + 1, start, step).reshape(shape)


def _reduce(combiner: Combiner, dtype: torch.dtype, x: Value, dims: list[int] | None, keepdim: bool, *_: Any) -> Value:
    require(dtype in FLOATS, "unsupported dtype")
    rank = len(x.shape)
    dims = [wrap_dim(dim, rank) for dim in dims] if dims and rank else list(range(rank))
    result = x.to(dtype).reduce(combiner, dims)
    return result if keepdim else result.reshape([size for dim, size in enumerate(x.shape) if dim not in dims])


_lowers("sum.dim_IntList")(functools.partial(_reduce, combiners.SUM))
_lowers("amax")(functools.partial(_reduce, combiners.MAXIMUM))
_lowers("amin")(functools.partial(_reduce, combiners.MINIMUM))


@_lowers("mean.dim")
def _mean(dtype: torch.dtype, x: Value, dims: list[int] | None, keepdim: bool, *_: object) -> Value:
    total = _reduce(combiners.SUM, dtype, x, dims, keepdim)
    count = values.of_number(math.prod(x.shape) // math.prod(total.shape), opmath(dtype))
    return values.apply(arithmetic.div, [total, count], dtype)
