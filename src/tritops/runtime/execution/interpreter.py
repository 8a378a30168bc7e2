"""Triton's interpreter, made to compute what a GPU would.

The stock interpreter is switched on for a whole process, keeps bf16 as raw integers and has no libdevice. This one
patches `triton.language` only while a launch runs, so compiling still works in the same process. It also checks the
alignment hints that the compiler would take on trust.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import triton.language as tl
from triton.language.extra import libdevice

from tritops.runtime.compilation.variants import Const, Parameter, Variant, Word, like
from tritops.runtime.process.signals import uninterrupted
from tritops.runtime.triton_private import JITFunction, language_lock, parse_type
from tritops.runtime.triton_private import stock_interpreter as stock

Handle: TypeAlias = stock.TensorHandle  # A tile's NumPy array and dtype.
Function: TypeAlias = Callable[..., Any]
Patch: TypeAlias = tuple[object, str, object]  # An attribute's owner, name and value.

_ABSENT = object()

_ATTRIBUTES: dict[object, dict[str, object]] = {}  # Those of tiles and of block types, by what they derive from.
_NUMPY_DTYPES: dict[str, np.dtype] = {}
_PLAIN = ("int1", "int32", "int64", "fp32", "fp64")  # NumPy's operators mean for these what Triton's do.
_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"xor": np.bitwise_xor, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}

_LIBDEVICE: dict[str, Function] = {
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p".split()},
    **{name: getattr(np, name) for name in "sqrt trunc fmod hypot copysign".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},
    **{name: np.vectorize(getattr(math, name), otypes=[np.float64]) for name in ("erf", "erfc")},
    **{f"fast_{name}f": getattr(np, name) for name in ("sin", "cos", "tan", "exp", "log")},
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "pow": np.power,
    "nearbyint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _float8_values(codes: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """e5m2 is the upper half of fp16. The bits of e4m3, one place lower, are the fp16 that is 2^8 times smaller."""
    bits = codes.astype(np.uint16)
    if dtype == tl.float8e5:
        return (bits << 8).view(np.float16).astype(np.float32)
    smaller = (bits >> 7 << 15 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), smaller * 256)


def _nearest_e4m3(values: np.ndarray) -> np.ndarray:
    """As NVIDIA's instruction converts: ties go to the even code, and what is too large saturates."""
    finite = _float8_values(np.arange(0x7F), tl.float8e4nv)
    low, high = (np.searchsorted((finite[1:] + finite[:-1]) / 2, np.abs(values), side) for side in ("left", "right"))
    return np.where(np.isnan(values), 0x7F, np.where(low % 2, high, low) | np.signbit(values) << 7)


def _convert_float(builder: stock.InterpreterBuilder, source: Handle, to: tl.dtype, rounding: object) -> Handle:
    return _handle(_nearest_e4m3(_values(source)) if to.scalar == tl.float8e4nv else _values(source), to.scalar)


def _values(handle: Handle) -> np.ndarray:
    """A handle's numbers, with bf16 widened to the fp32 that has the same upper half."""
    if handle.dtype.scalar == tl.bfloat16 and handle.data.dtype == np.uint16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _handle(values: npt.ArrayLike, dtype: tl.dtype) -> Handle:
    if dtype != tl.bfloat16:
        return stock.TensorHandle(np.asarray(values).astype(stock._get_np_dtype(dtype), copy=False), dtype)
    single = np.asarray(values).astype(np.float32)
    bits = single.view(np.uint32)
    nearest_even = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return stock.TensorHandle(np.where(np.isnan(single), 0x7FFF, nearest_even).astype(np.uint16), dtype)


def _binary(
    builder: stock.InterpreterBuilder, left: Handle, right: Handle, function: Callable[..., np.ndarray]
) -> Handle:
    result = function(_values(left), _values(right))
    return _handle(result, tl.int1 if result.dtype == bool else left.dtype.scalar)


def _shift_right(builder: stock.InterpreterBuilder, left: Handle, right: Handle) -> Handle:
    signed = f"i{left.data.itemsize}"
    return _handle(left.data.view(signed) >> right.data.astype(signed), left.dtype.scalar)


def _dot(builder: stock.InterpreterBuilder, left: Handle, right: Handle, total: Handle, *precision: object) -> Handle:
    a, b = (_float8_values(x.data, x.dtype.scalar) if x.dtype.scalar.is_fp8() else _values(x) for x in (left, right))
    return _handle(np.matmul(a, b, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def _assert(builder: stock.InterpreterBuilder, condition: Handle, message: str) -> None:
    if not condition.data.all():
        raise RuntimeError(message)


_BUILDER: dict[str, Function] = {
    "binary_op": _binary,
    "cast_impl": lambda _, source, to: _handle(_values(source), to.scalar),
    "create_fp_to_fp": _convert_float,
    "create_fneg": lambda _, source: _handle(-_values(source), source.dtype.scalar),
    "create_fma": lambda _, a, b, c: _handle(a.data.astype(np.longdouble) * b.data + c.data, c.dtype.scalar),
    "create_maxnumf": lambda builder, a, b: _binary(builder, a, b, np.fmax),
    "create_minnumf": lambda builder, a, b: _binary(builder, a, b, np.fmin),
    "create_ashr": _shift_right,
    "create_assert": _assert,
    "create_dot": _dot,
    "get_bf16": lambda _, value: _handle([value], tl.bfloat16),
    "get_all_ones_value": lambda _, kind: _handle([-1], kind.scalar),
}


def _combine(
    operation: stock.ReduceScanOpInterface, tiles: Sequence[tl.tensor], left: list[np.ndarray], right: list[np.ndarray]
) -> list[np.ndarray]:
    operands = [operation.to_tensor(data, tile.dtype) for data, tile in zip(left + right, [*tiles, *tiles])]
    combined = operation.combine_fn.fn(*operands)
    return [part.handle.data for part in (combined if isinstance(combined, tuple) else [combined])]


def _reduce(operation: stock.ReduceScanOpInterface, tiles: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Reduce the axis in halves, on whole arrays: the stock version makes a Python call for each element."""
    axis = operation.axis
    parts = [tile.handle.data.ravel() if axis is None else np.moveaxis(tile.handle.data, axis, 0) for tile in tiles]
    while len(parts[0]) > 1:
        parts = _combine(operation, tiles, [part[::2] for part in parts], [part[1::2] for part in parts])
    parts = [np.moveaxis(part, 0, axis or 0) if operation.keep_dims else part[0] for part in parts]
    return [operation.to_tensor(part, tile.dtype) for part, tile in zip(parts, tiles)]


def _cumsum(operation: stock.ReduceScanOpInterface, tile: tl.tensor) -> list[tl.tensor]:
    """Sum at doubling distances, as a GPU's lanes do. The stock version's errors add up along the whole axis."""
    sums, distance = np.moveaxis(tile.handle.data, operation.axis, 0).copy(), 1
    while distance < len(sums):
        sums[distance:], distance = sums[distance:] + sums[:-distance], 2 * distance
    return [operation.to_tensor(np.moveaxis(sums, 0, operation.axis), tile.dtype)]


def _scan(operation: stock.ReduceScanOpInterface, tiles: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Combine at doubling distances, on whole arrays: the stock version makes a Python call for each element."""
    parts, distance = [np.moveaxis(tile.handle.data, operation.axis, 0) for tile in tiles], 1
    while distance < len(parts[0]):
        earlier = [part[np.arange(len(part)) - distance] for part in parts]  # Whole tiles, whose sizes are powers of 2.
        combined = _combine(operation, tiles, earlier, parts)
        parts = [np.concatenate([part[:distance], new[distance:]]) for part, new in zip(parts, combined)]
        distance *= 2
    return [operation.to_tensor(np.moveaxis(part, 0, operation.axis), tile.dtype) for part, tile in zip(parts, tiles)]


def _libdevice(name: str) -> Function:
    def call(*operands: tl.tensor | tl.constexpr | float) -> tl.tensor:
        tiles = [each if isinstance(each, tl.tensor) else tl.core.to_tensor(each) for each in operands]
        dtype = tiles[0].dtype
        allowed = (dtype, tl.int32) if name == "pow" else (dtype,)
        if dtype not in (tl.float32, tl.float64) or any(tile.dtype not in allowed for tile in tiles):
            raise TypeError(f"libdevice.{name} does not compile for {[tile.dtype for tile in tiles]}")
        result = _LIBDEVICE[name](*(tile.handle.data.astype(np.float64) for tile in tiles))
        is_block = any(tile.type.is_block() for tile in tiles)
        return tl.tensor(_handle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call


def _forward(*operands: object, to: Function) -> tl.tensor:
    return to(*operands)


def _libdevice_patches(name: str) -> dict[tuple[object, str], Any]:
    """A module may keep the function under a name of its own, so the function's empty body is replaced too."""
    empty, ours = getattr(libdevice, name, None), _libdevice(name)
    if not isinstance(empty, types.FunctionType) or empty.__closure__:  # A vendor's Triton may have put its own there.
        return {(libdevice, name): ours}
    return {(libdevice, name): ours, (empty, "__code__"): _forward.__code__, (empty, "__kwdefaults__"): {"to": ours}}


def _multiple_of(tile: tl.tensor, divisor: int) -> tl.tensor:
    if isinstance(tile, tl.tensor) and (tile.handle.data % divisor).any():
        raise AssertionError(f"a value that is declared a multiple of {divisor} is not")
    return tile


def _constant_operator(name: str) -> Function:
    """A constant on the left of a tile gives a tile, as it does when compiled."""
    stock_operator = getattr(tl.constexpr, name)

    def apply(constant: tl.constexpr, other: object) -> tl.tensor | tl.constexpr:
        result = stock_operator(constant, other)
        return result.value if isinstance(other, tl.tensor) else result

    return apply


def _initialise(tile: tl.tensor, handle: Handle, type: tl.dtype, stock_init: Function = tl.tensor.__init__) -> None:
    """A tile's attributes take longer to derive than most tiles do to compute."""
    if (known := _ATTRIBUTES.get(type.name)) is None:
        stock_init(tile, None, type)
        known = _ATTRIBUTES[type.name] = dict(vars(tile))
    vars(tile).update(known, handle=handle)


def _initialise_block(
    block: tl.block_type, element_ty: tl.dtype, shape: Sequence[int], stock_init: Function = tl.block_type.__init__
) -> None:
    key = element_ty.name, *[getattr(side, "value", side) for side in shape]
    if (known := _ATTRIBUTES.get(key)) is None:
        stock_init(block, element_ty, shape)
        known = _ATTRIBUTES[key] = dict(vars(block))
    vars(block).update(known)


def _operator(stock_operator: Function, function: Callable[..., np.ndarray]) -> Function:
    """Triton checks each pair of types once. After that, operands that need no conversion go straight to NumPy."""
    results: dict[tuple[str, str], tl.dtype] = {}

    def apply(left: tl.tensor, right: tl.tensor | tl.constexpr, **named: object) -> tl.tensor:
        value, kind = right.value if type(right) is tl.constexpr else right, left.dtype.name
        if type(value) is tl.tensor:
            key, other, operand = (left.type.name, value.type.name), value.dtype.name, value.handle.data
        elif type(value) is int and abs(value) < 1 << 24 and kind != "int1":
            key, other, operand = (left.type.name, ""), kind, value
        else:
            return stock_operator(left, right, **named)
        if (result := results.get(key)) is not None:
            if kind == other and kind in _PLAIN:
                return tl.tensor(stock.TensorHandle(function(left.handle.data, operand), result.scalar), result)
            if function is np.add and left.dtype.is_ptr() and other in ("int32", "int64"):
                offset = operand.astype(np.uint64) * np.uint64(max(left.dtype.element_ty.primitive_bitwidth // 8, 1))
                return tl.tensor(stock.TensorHandle(left.handle.data + offset, left.handle.dtype), result)
        tile = stock_operator(left, right, **named)
        results[key] = tile.type
        return tile

    return apply


def _numpy_dtype(dtype: tl.dtype, stock_function: Function = stock._get_np_dtype) -> np.dtype:
    if dtype.name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[dtype.name] = stock_function(dtype)
    return _NUMPY_DTYPES[dtype.name]


def _stock_patches() -> dict[tuple[object, str], Any]:
    """What the stock interpreter does to the language, which is then undone. Before 3.6 it keeps no record of that."""
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    before = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    if scope := stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})):
        patches = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
        scope.restore()
    else:
        after = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
        patches = {key: value for key, value in after.items() if value is not before.get(key, _ABSENT)}
        _assign([(*key, before.get(key, _ABSENT)) for key in patches])
    return patches


def _make_patches() -> list[Patch]:
    patches = _stock_patches()
    builder = stock.interpreter_builder
    patches |= {(type(builder), name): method for name, method in _BUILDER.items()}
    for name in _LIBDEVICE:
        patches |= _libdevice_patches(name)
    patches |= {(tl.constexpr, name): _constant_operator(name) for name in ("__add__", "__sub__", "__mul__")}
    patches[builder, "options"] = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    patches[stock.ReduceOps, "generic_reduce"] = _reduce
    patches[stock.ScanOps, "generic_scan"] = _scan
    patches[stock.ScanOps, "cumsum"] = _cumsum
    patches[JITFunction, "__call__"] = lambda function, *arguments, **named: function.fn(*arguments, **named)
    patches[tl.tensor, "__index__"] = lambda tile: int(tile.handle.data.item())
    patches[tl, "multiple_of"] = _multiple_of
    for name, function in _OPERATORS.items():
        patches[tl.tensor, f"__{name}__"] = _operator(patches[tl.tensor, f"__{name}__"], function)
    patches |= {(tl.tensor, "__init__"): _initialise, (tl.block_type, "__init__"): _initialise_block}
    patches[stock, "_get_np_dtype"] = _numpy_dtype
    return [(owner, name, value) for (owner, name), value in patches.items()]


@functools.cache
def _patches() -> list[Patch]:
    return uninterrupted(_make_patches)  # It patches the language for a moment.


def _own(owner: object, name: str) -> object:
    return getattr(owner, name) if isinstance(owner, types.FunctionType) else vars(owner).get(name, _ABSENT)


def _assign(attributes: list[Patch]) -> None:
    for owner, name, value in attributes:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


def _argument(parameter: Parameter, value: Any) -> Any:
    if isinstance(parameter, Const):
        return value
    if isinstance(parameter, Word):
        dtype = parse_type(parameter.type)
        tile = tl.tensor(stock.TensorHandle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)
        # On the host even an element may be misaligned, as in a weights file that is mapped into memory.
        least = dtype.element_ty.primitive_bitwidth // 8 if dtype.is_ptr() else 0
        return _multiple_of(tile, parameter.divisor) if parameter.divisor > max(least, 1) else tile
    return like(parameter, map(_argument, parameter, value))


def run(variant: Variant, programs: int, arguments: tuple[object, ...]) -> None:
    builder = stock.interpreter_builder
    with language_lock, np.errstate(all="ignore"):
        saved = [(owner, name, _own(owner, name)) for owner, name, _ in _patches()]
        try:
            _assign(_patches())
            tiles = _argument(variant.parameters, arguments)
            builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                variant.kernel.fn(*tiles)
            _assign(saved)
        except BaseException:  # It may have come from a signal, in the middle of either assignment.
            uninterrupted(lambda: _assign(saved))
            raise
