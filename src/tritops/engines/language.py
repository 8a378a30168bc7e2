"""The vocabulary that kernels and formulas share, where Triton's own differs from PyTorch's or between releases."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
import triton
import triton.language as tl

from tritops.runtime.dtypes import TRITON_NAMES
from tritops.runtime.process.triton_release import RELEASE
from tritops.runtime.triton_private import JITFunction, Specialisation, parse_type

Tile: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor  # In a formula: a parameter such as `alpha`, which takes no part in type promotion.
Mask: TypeAlias = tl.tensor  # In a formula: a bool operand that stays bool.
Pointer: TypeAlias = tl.tensor
Tuple: TypeAlias = tl.tuple  # Of like things, such as operands or coordinates. Unlike ones go in a NamedTuple.

Function: TypeAlias = JITFunction  # One that kernels can call.
Kernel: TypeAlias = JITFunction

TYPES: dict[torch.dtype, tl.dtype] = {dtype: parse_type(name) for dtype, name in TRITON_NAMES.items()}
INFINITY = tl.constexpr(float("inf"))
NAN = tl.constexpr(float("nan"))
_DOTS_FP64 = tl.constexpr(RELEASE >= (3, 5))


def kernel(function: Callable[..., None]) -> Kernel:
    """An entry point. A profiler shows it as tritops_<formula>_<kernel>. For `pid`, see `persistent`."""

    def name(specialisation: Specialisation) -> str:
        formula = specialisation.constants.get("FORMULA")
        parts = ([formula.__name__] if formula else []) + [function.__name__]
        return "_".join(["tritops", *(part.strip("_") for part in parts)])

    return triton.jit(function, repr=name)


def flushing(entry: Kernel) -> Kernel:
    """Lets a kernel's math functions flush subnormal numbers to zero, which makes `exp2` a single instruction."""
    entry.flushes = True
    return entry


@triton.jit
def convert(x: Tile, dtype: tl.constexpr) -> Tile:
    """A cast by PyTorch's rules."""
    if x.dtype == dtype:
        converted = x
    elif dtype == tl.int1:
        converted = x != 0
    elif dtype == tl.float16 or dtype == tl.bfloat16:
        converted = x.to(tl.float32).to(dtype)
    elif x.dtype.is_floating() and dtype.is_int() and dtype.primitive_bitwidth < 32:
        converted = x.to(tl.int32).to(dtype)
    else:
        converted = x.to(dtype)
    return converted


@triton.jit
def widen(x: Tile) -> Tile:
    """Half-precision floats as fp32; anything else as it is."""
    if x.dtype == tl.float16 or x.dtype == tl.bfloat16:
        wide = x.to(tl.float32)
    else:
        wide = x
    return wide


@triton.jit
def store(pointer: Pointer, x: Tile, mask: Mask) -> None:
    tl.store(pointer, convert(x, pointer.dtype.element_ty), mask)


@triton.jit
def constant(value: tl.constexpr, like: Tile) -> Scalar:
    """A literal in the dtype of `like`. Triton would round a bare float to fp32 in some places."""
    return tl.full((), value, like.dtype)


@triton.jit
def divide(x: Tile, y: Tile) -> Tile:
    """Correctly rounded, where `/` on fp32 may be two units off."""
    if x.dtype == tl.float32:
        quotient = tl.div_rn(x, y)
    else:
        quotient = x / y
    return quotient


@triton.jit
def square_root(x: Tile) -> Tile:
    """Correctly rounded, and right for subnormal numbers."""
    if x.dtype == tl.float32:
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def _nearest_tf32(x: Tile) -> Tile:
    """Matrix units drop the last 13 bits, which would shrink every product a little. cuBLAS rounds them."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a: Tile, b: Tile, total: Tile, TF32: tl.constexpr) -> Tile:
    """`total + a @ b`, for a total in fp32 or fp64. With TF32 a target uses that format if it has it."""
    if TF32:
        result = tl.dot(_nearest_tf32(a), _nearest_tf32(b), total)
    elif a.dtype == tl.float64 and not _DOTS_FP64:
        result = total + tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        result = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    return result


@triton.jit
def larger(x: Tile, y: Tile) -> Tile:
    """The maximum, or NaN if either is."""
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def smaller(x: Tile, y: Tile) -> Tile:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def where_each(condition: Mask, a: Tuple, b: Tuple) -> Tuple:
    """`tl.where` for tuples of tiles."""
    chosen: Tuple = ()
    for k in tl.static_range(len(a)):
        chosen = chosen + (tl.where(condition, a[k], b[k]),)
    return chosen


@triton.jit
def is_finite(x: Tile) -> Mask:
    return tl.abs(x) < INFINITY


@triton.jit
def anywhere(condition: Mask) -> Scalar:
    """Whether any lane has it, which lets a whole program skip a branch or leave a loop."""
    if len(condition.shape) == 0:
        found = condition
    else:
        found = tl.max(condition.to(tl.int32)) > 0
    return found


@triton.jit
def program_id(pid: Scalar, WIDE: tl.constexpr = False) -> Scalar:
    """This program's id, in 64 bits where offsets that derive from it need them. `pid` is a kernel's first argument."""
    if pid is None:
        number = tl.program_id(0)
    else:
        number = pid
    if WIDE:
        wide = number.to(tl.int64)
    else:
        wide = number
    return wide


@triton.jit
def unravel(index: Tile, sizes: Tuple) -> Tuple:
    """Coordinates from a flat index, innermost first. `sizes` leaves out the outermost dimension."""
    coordinates: Tuple = ()
    for dim in tl.static_range(len(sizes)):
        coordinates = coordinates + (index % sizes[dim],)
        index = index // sizes[dim]
    return coordinates + (index,)


@triton.jit
def unravel_unsigned(index: Tile, sizes: Tuple) -> Tuple:
    """`unravel` for an index that is not negative, in half the instructions."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    coordinates: Tuple = ()
    for dim in tl.static_range(len(sizes)):
        coordinates = coordinates + ((index.to(UNSIGNED) % sizes[dim].to(UNSIGNED)).to(index.dtype),)
        index = (index.to(UNSIGNED) // sizes[dim].to(UNSIGNED)).to(index.dtype)
    return coordinates + (index,)


@triton.jit
def grouped_order(index: Scalar, height: Scalar, width: Scalar, group_size: Scalar) -> Tuple:
    """A tile's row and column. Programs go down the columns of a group of rows, whose data so stays in the L2 cache."""
    within, group = unravel(index, (group_size * width,))
    down, across = unravel(within, (tl.minimum(height - group * group_size, group_size),))
    return group * group_size + down, across


@triton.jit
def offset_of(coordinates: Tuple, strides: Tuple) -> Tile:
    offset = coordinates[0] * strides[0]
    for dim in tl.static_range(1, len(strides)):
        offset = offset + coordinates[dim] * strides[dim]
    return offset
