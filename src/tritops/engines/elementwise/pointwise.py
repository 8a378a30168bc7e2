"""Applies a formula to every element of broadcast operands of any rank and strides, reading each once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import (
    TYPES,
    Function,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    convert,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
)
from tritops.engines.layout import SMALL, ceil_div, merge, needs_wide, power_of_two, stride_arguments
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.device import Device
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, bind, constants, integer, number, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor, dense_strides

WARPS = 4
VECTORS = 2  # For each thread. That is enough bytes in flight to cover memory latency, at full occupancy.
FEW_TO_TILE = 512  # The lines of so small a matrix stay in the L1 cache, however they are read.
SMALL_RANK = 4  # Small strided calls get dimensions of size 1 up to a multiple of this, so that ranks share a kernel.

Operand = Tensor | Number | Argument | float
Strides = Argument | Sequence[int]


class FormulaTypes(NamedTuple):
    """A `Functor` as a kernel gets it, less the formula."""

    through: Tuple
    compute: Tuple
    options: Tuple
    ZEROED: tl.constexpr


@dataclass(frozen=True)
class Functor:
    """A formula with its types. Input k is cast to `through[k]`, then to `compute[k]`.

    The two differ where PyTorch rounds an operand first: an integer that is added to bf16 goes through bf16 to fp32.
    """

    formula: Function
    through: tuple[torch.dtype, ...]
    compute: tuple[torch.dtype, ...]
    options: tuple[object, ...] = ()  # Compile-time arguments, which follow the inputs.
    zeroed: bool = False  # Lanes past the end hold zeros, as a formula needs if it loops on its values or asserts.

    @functools.cached_property
    def constants(self) -> Argument:
        through, compute = ([TYPES[dtype] for dtype in dtypes] for dtypes in (self.through, self.compute))
        return bind(FormulaTypes(through, compute, constants(*self.options), self.zeroed))

    def scalar(self, index: int, value: Number | Argument | float) -> Argument:
        if isinstance(value, Argument):
            return value
        # Any non-zero number is true, however small.
        return number(value, torch.float64 if self.through[index] is torch.bool else self.compute[index])


@functools.cache
def typed(formula: Function, inputs: int, dtype: torch.dtype, *options: object) -> Functor:
    """A formula that takes all its inputs in one dtype."""
    return Functor(formula, (dtype,) * inputs, (dtype,) * inputs, options)


class View(NamedTuple):
    """An operand as a kernel gets it."""

    data: Pointer  # Or the value itself, for a number.
    strides: Tuple  # Empty for a single element, one if the flat index finds the element, else one for each coordinate.


class FlatSpace(NamedTuple):
    """All the elements of a call, numbered in the order of the first output's memory."""

    outputs: Tuple
    inputs: Tuple
    numel: Scalar
    sizes: Tuple  # A `Divisor`, which is a size to divide the flat index by, for each dimension but the outermost.
    BLOCK: tl.constexpr  # The elements that a program takes.
    ENDS_MID_VECTOR: tl.constexpr


@triton.jit
def evaluate(values: Tuple, types: FormulaTypes, FORMULA: tl.constexpr) -> Tuple:
    """Cast the inputs and call the formula. The loop is unrolled when the kernel compiles."""
    cast: Tuple = ()
    for k in tl.static_range(len(values)):
        cast = cast + (convert(convert(values[k], types.through[k]), types.compute[k]),)
    return FORMULA(*cast, *types.options)


@triton.jit
def _address(view: View, index: Tile, coordinates: Tuple) -> Pointer:
    if len(view.strides) == 0:
        address = view.data
    elif len(view.strides) == 1:
        address = view.data + index * view.strides[0]
    else:
        address = view.data + offset_of(coordinates, view.strides)
    return address


@triton.jit
def _load(view: View, index: Tile, coordinates: Tuple, mask: Mask, ZEROED: tl.constexpr) -> Tile:
    """A number or a single element stays a scalar, which the formula broadcasts."""
    if not view.data.dtype.is_ptr():
        value = view.data
    elif len(view.strides) == 0:
        value = tl.load(view.data)
    elif ZEROED and mask is not None:
        value = tl.load(_address(view, index, coordinates), mask, other=0)
    else:
        value = tl.load(_address(view, index, coordinates), mask)
    return value


@triton.jit
def _load_all(inputs: Tuple, index: Tile, coordinates: Tuple, mask: Mask, ZEROED: tl.constexpr) -> Tuple:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        values = values + (_load(inputs[k], index, coordinates, mask, ZEROED),)
    return values


@triton.jit
def _store_all(outputs: Tuple, results: Tuple, index: Tile, coordinates: Tuple, mask: Mask) -> None:
    """A formula with one output returns a bare tile."""
    if len(outputs) == 1:
        store(_address(outputs[0], index, coordinates), results, mask)
    else:
        for k in tl.static_range(len(outputs)):
            store(_address(outputs[k], index, coordinates), results[k], mask)


@triton.jit
def _map(
    space: FlatSpace, index: Tile, extras: Tuple, types: FormulaTypes, FORMULA: tl.constexpr, MASKED: tl.constexpr
) -> None:
    coordinates = unravel_by(index, space.sizes)
    mask = index < space.numel if MASKED else None
    results = evaluate(_load_all(space.inputs, index, coordinates, mask, types.ZEROED) + extras, types, FORMULA)
    _store_all(space.outputs, results, index, coordinates, mask)


@triton.jit
def map_block(block: Scalar, space: FlatSpace, extras: Tuple, types: FormulaTypes, FORMULA: tl.constexpr) -> None:
    """One block of consecutive elements. The `extras` are tiles that the formula takes after the loaded inputs."""
    index = block * space.BLOCK + tl.arange(0, space.BLOCK)
    if space.ENDS_MID_VECTOR:
        # A mask that can cut a vector in two makes every access scalar, so only the last block gets one.
        if (block + 1) * space.BLOCK <= space.numel:
            _map(space, index, extras, types, FORMULA, MASKED=False)
        else:
            _map(space, index, extras, types, FORMULA, MASKED=True)
    else:
        _map(space, index, extras, types, FORMULA, MASKED=True)


@kernel
def flat(pid: Scalar, space: FlatSpace, types: FormulaTypes, FORMULA: tl.constexpr, WIDE: tl.constexpr) -> None:
    """A program takes one block, and reads and writes each of its elements once."""
    map_block(program_id(pid, WIDE), space, (), types, FORMULA)


@kernel
def tiled(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    columns: Scalar,
    rows: Scalar,
    column_sizes: Tuple,
    row_sizes: Tuple,
    batch_sizes: Tuple,
    types: FormulaTypes,
    FORMULA: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one rectangle, so that operands that run along either side are all read in whole lines.

    A side may span several short dimensions. Its flat index is one more coordinate, for operands that are dense in it.
    """
    across, down, batch = unravel(program_id(pid, WIDE), (tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)))
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    by_side = unravel_by(column, column_sizes) + unravel_by(row, row_sizes)
    coordinates = (column, row) + by_side + unravel(batch, batch_sizes)
    mask = (column < columns) & (row < rows)
    results = evaluate(_load_all(inputs, None, coordinates, mask, types.ZEROED), types, FORMULA)
    _store_all(outputs, results, None, coordinates, mask)


FLAT = Tunable("flat", flat, warps=(WARPS, 2, 8), vectors=(VECTORS, 1, 4))
# A transposed operand is read in squares whose rows are whole 128-byte lines, even of 2-byte floats.
TILED = Tunable("tiled", tiled, warps=(8, 4), side=(64, 32, 128))


class IterationSpace:
    """The merged dimensions of one call, innermost first, and its tensors' strides in them."""

    def __init__(self, functor: Functor, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
        self.functor, self.outputs, self.inputs = functor, outputs, inputs
        shape = outputs[0].shape
        self.numel = math.prod(shape)
        # A single element is loaded once, as a scalar, unless it is all that there is.
        self.tensors = [*outputs, *[x for x in inputs if type(x) is Tensor and (x.shape == shape or x.numel > 1)]]
        operands = [tensor.broadcast_strides(shape) for tensor in self.tensors]
        self.sizes, merged = merge(shape, operands, outputs[0].order()[::-1])
        self.strides = dict(zip(self.tensors, merged))
        self.small = self.numel <= SMALL
        # With one vector length for all, tiles of different dtypes need no shuffling between threads.
        widest = max([tensor.dtype.itemsize for tensor in self.tensors if tensor.shape == shape])
        self.vector = 1 if self.small else VECTOR_BYTES // widest
        self.wide = needs_wide(*self.tensors)

    def _operands(self, strides: Mapping[Tensor, Strides]) -> tuple[list[View], list[View]]:
        """The outputs and the inputs."""

        def view(index: int, x: Operand) -> View:
            if isinstance(x, Tensor):
                return View(pointer(x, self.vector), strides.get(x, ()))
            return View(self.functor.scalar(index, x), ())

        return [view(0, x) for x in self.outputs], [view(index, x) for index, x in enumerate(self.inputs)]

    def block(self, device: Device, warps: int = WARPS, vectors: int = VECTORS) -> int:
        """A thread takes no more elements of one byte than of two, since each needs a register of its own."""
        return device.block(warps, min(self.vector, 8) * vectors)

    def flattened(self, block: int) -> FlatSpace:
        """A large call tells the compiler which sizes and strides are multiples of the vector. A small one does not."""
        sizes, vector = self.sizes, self.vector
        if self.small:
            padding = [1] * (-len(sizes) % SMALL_RANK if len(sizes) > 1 else 0)
            padded = {tensor: (*strides, *padding) for tensor, strides in self.strides.items()}
            inner = divisors((sizes + padding)[:-1], plain=True)
            return FlatSpace(*self._operands(padded), self.numel, inner, const(block), ENDS_MID_VECTOR=False)
        dense = [math.prod(sizes[:dim]) for dim in range(len(sizes))]
        strides = {
            tensor: stride_arguments([1] if strides == dense else strides, vector)
            for tensor, strides in self.strides.items()
        }
        ends_mid_vector = self.numel % vector > 0
        numel = integer(self.numel, vector)
        # The compiler sees whole vectors only through a plain division.
        if self.wide or len(sizes) == 1 or sizes[0] % vector == 0:
            inner = divisors([integer(size, 1 if dim else vector) for dim, size in enumerate(sizes[:-1])], plain=True)
        else:
            inner = divisors(sizes[:-1], plain=False)
        return FlatSpace(*self._operands(strides), numel, inner, const(block), ends_mid_vector)

    def launch_flat(self, plan: Builder, block: int, warps: int, wide: bool = False) -> None:
        arguments, blocks = (self.flattened(block), self.functor.constants), ceil_div(self.numel, block)
        plan.launch(flat, blocks, *arguments, warps=warps, FORMULA=self.functor.formula, WIDE=wide or self.wide)

    def transposed_input(self) -> Tensor | None:
        """An input that is contiguous along another dimension than the output."""
        for tensor, strides in () if self.small else self.strides.items():
            if strides[0] > 1 and 1 in strides and min(self.sizes[0], self.sizes[strides.index(1)]) > 1:
                return tensor
        return None

    def _side(self, tensor: Tensor, first: int, taken: Sequence[int], side: int) -> list[int]:
        """Dimensions that follow `first` in a tensor's memory, until a tile's `side` would waste little of them."""
        dims, length, strides = [first], self.sizes[first], self.strides[tensor]
        while length < 4 * side and length % side and length * strides[first] in strides:
            if (dim := strides.index(length * strides[first])) in (*taken, *dims):
                break
            dims, length = [*dims, dim], length * self.sizes[dim]
        return dims

    def _side_strides(self, tensor: Tensor, dims: Sequence[int]) -> tuple[int, list[int]]:
        """The stride of a side's flat index and those of its dimensions. One or the other is zero."""
        _, [merged] = merge(tuple(self.sizes), [tuple(self.strides[tensor])], dims)
        return (merged[0], [0] * len(dims)) if len(merged) == 1 else (0, [self.strides[tensor][dim] for dim in dims])

    def launch_tiled(self, plan: Builder, transposed: Tensor) -> None:
        warps, side = plan.choose(TILED, self.outputs[0].dtype, self.numel)
        down = self._side(transposed, self.strides[transposed].index(1), [0], side)
        across = self._side(self.outputs[0], 0, down, side)
        others = [dim for dim in range(len(self.sizes)) if dim not in across + down]
        column_sizes, row_sizes, batch = ([self.sizes[dim] for dim in dims] for dims in (across, down, others))
        columns, rows, strides = math.prod(column_sizes), math.prod(row_sizes), {}
        if columns * rows <= FEW_TO_TILE:
            return self.launch_flat(plan, self.block(plan.device), WARPS)
        if self.vector >= 8 and (columns % self.vector or rows % self.vector):
            warps //= 2  # Single halves keep too few bytes in flight, unless a thread takes more of them.
        for tensor, merged in self.strides.items():
            (by_column, in_columns), (by_row, in_rows) = (self._side_strides(tensor, dims) for dims in (across, down))
            steps = by_column, by_row, *in_columns, *in_rows, *(merged[dim] for dim in others)
            strides[tensor] = stride_arguments(steps, self.vector, 1 if by_row == 1 and by_column != 1 else 0)
        # A short side makes the other longer, so that a program's work stays the same.
        area = min(side**2 * min(self.vector, 8) // 8, plan.device.max_block)
        if (needed := power_of_two(columns) * power_of_two(rows)) < area:
            area, warps = needed, max(warps * needed // area, 1)
        short = min(side, power_of_two(min(columns, rows)))
        width, height = (short, area // short) if columns <= rows else (area // short, short)
        plan.launch(
            tiled,
            ceil_div(columns, width) * ceil_div(rows, height) * math.prod(batch),
            *self._operands(strides),
            integer(columns, self.vector),
            integer(rows, self.vector),
            divisors(column_sizes[:-1], self.wide),
            divisors(row_sizes[:-1], self.wide),
            batch[:-1],
            self.functor.constants,
            warps=warps,
            FORMULA=self.functor.formula,
            COLUMNS=width,
            ROWS=height,
            WIDE=self.wide,
        )


def check_overlap(output: Tensor, inputs: Sequence[object]) -> None:
    """An output may share memory with an input only element for element."""
    require(output.is_contiguous() or not output.may_overlap_itself(), "output overlaps itself")
    if output.alias_group is not None:
        for x in inputs:
            if isinstance(x, Tensor) and x.alias_group == output.alias_group:
                require((x.shape, x.strides) == (output.shape, output.strides), "operands overlap")


def apply(plan: Builder, functor: Functor, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
    """Write the formula's results, one for each output. The inputs broadcast to the outputs' shape."""
    if 0 in outputs[0].shape:
        return
    space = IterationSpace(functor, outputs, inputs)
    if transposed := space.transposed_input():
        space.launch_tiled(plan, transposed)
    else:
        warps, vectors = FLAT.default if space.small else plan.choose(FLAT, outputs[0].dtype, space.numel)
        space.launch_flat(plan, space.block(plan.device, warps, vectors), warps)


@triton.jit
def identity(x: Tile) -> Tile:
    return x


def copy(plan: Builder, target: Tensor, source: Tensor) -> Tensor:
    apply(plan, typed(identity, 1, source.dtype), [target], [source])
    return target


def fill(plan: Builder, target: Tensor, value: Number | float) -> Tensor:
    apply(plan, typed(identity, 1, opmath(target.dtype) if target.dtype in FLOATS else target.dtype), [target], [value])
    return target


def contiguous(plan: Builder, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """`order` lists the dimensions from outermost to innermost."""
    if tensor.is_contiguous(order):
        return tensor
    return copy(plan, plan.empty(tensor.shape, tensor.dtype, dense_strides(tensor.shape, order)), tensor)


@kernel
def batched(
    pid: Scalar, spaces: Tuple, ends: Tuple, types: FormulaTypes, FORMULA: tl.constexpr, WIDE: tl.constexpr
) -> None:
    """Several calls in one launch. Space k takes the programs from `ends[k]` to `ends[k + 1]`."""
    block = program_id(pid, WIDE)
    for k in tl.static_range(len(spaces)):
        if (block >= ends[k]) & (block < ends[k + 1]):
            map_block(block - ends[k], spaces[k], (), types, FORMULA)


def copy_all(plan: Builder, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy a few (target, source) pairs, in one launch if the sources have one dtype and need no transposing."""
    functor = typed(identity, 1, pairs[0][1].dtype)
    spaces = [IterationSpace(functor, [target], [source]) for target, source in pairs]
    if (
        len(pairs) == 1
        or len({source.dtype for _, source in pairs}) > 1
        or any(map(IterationSpace.transposed_input, spaces))
    ):
        for target, source in pairs:
            copy(plan, target, source)
        return
    flattened = [space.flattened(space.block(plan.device)) for space in spaces]
    blocks = [ceil_div(space.numel, space.block(plan.device)) for space in spaces]
    ends, wide = [0, *itertools.accumulate(blocks)], any(space.wide for space in spaces)
    plan.launch(batched, ends[-1], flattened, ends, functor.constants, warps=WARPS, FORMULA=identity, WIDE=wide)
