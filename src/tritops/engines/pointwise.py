"""Applies a formula to every element of broadcast operands of any rank and strides, reading each once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import (
    TYPES,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    convert,
    kernel,
    offset_of,
    program,
    store,
    unravel,
)
from tritops.engines.layout import SMALL, ceil_div, merge, needs_wide, power_of_two, stride_arguments
from tritops.runtime.builder import Argument, Builder, bind, constants, integer, number, pointer
from tritops.runtime.device import Device
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.specs import VECTOR_BYTES, Number, Tensor
from tritops.runtime.tuning import Tunable
from tritops.runtime.variants import const

WARPS = 4
FEW_TO_TILE = 512  # The lines of so small a matrix stay in the L1 cache, however they are read.
SMALL_RANK = 4  # Small strided calls are padded to a multiple of this rank.

Operand = Tensor | Number | Argument | float


@dataclass(frozen=True)
class Maths:
    """A formula with its types. Input k is cast to `through[k]`, then to `compute[k]`."""

    formula: Any
    through: tuple[torch.dtype, ...]
    compute: tuple[torch.dtype, ...]
    options: tuple[Any, ...] = ()  # Compile-time arguments, which follow the inputs.

    @functools.cached_property
    def constants(self) -> Argument:
        through, compute = ([TYPES[dtype] for dtype in dtypes] for dtypes in (self.through, self.compute))
        return bind([through, compute, constants(*self.options)])

    def scalar(self, index: int, value: Number | Argument | float) -> Argument:
        if isinstance(value, Argument):
            return value
        # Any non-zero number is true, however small.
        return number(value, torch.float64 if self.through[index] is torch.bool else self.compute[index])


@functools.cache
def uniform(formula: Any, inputs: int, dtype: torch.dtype, *options: Any) -> Maths:
    """A formula that takes all its inputs in one dtype."""
    return Maths(formula, (dtype,) * inputs, (dtype,) * inputs, options)


@triton.jit
def evaluate(values: Tuple, types: Tuple, FORMULA: tl.constexpr) -> Tuple:
    """Cast the inputs by `Maths.constants` and call the formula."""
    cast: Tuple = ()
    for k in tl.static_range(len(values)):
        cast = cast + (convert(convert(values[k], types[0][k]), types[1][k]),)
    return FORMULA(*cast, *types[2])


@triton.jit
def _locate(base: Pointer, strides: Tuple, index: Tile, coordinates: Tuple) -> Pointer:
    """No strides mean a single element. One means an operand that can be walked by the flat index."""
    if len(strides) == 0:
        located = base
    elif len(strides) == 1:
        located = base + index * strides[0]
    else:
        located = base + offset_of(coordinates, strides)
    return located


@triton.jit
def _apply(
    outputs: Tuple, inputs: Tuple, index: Tile, coordinates: Tuple, mask: Mask, types: Tuple, FORMULA: tl.constexpr
) -> None:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if not inputs[k][0].dtype.is_ptr():
            values = values + (inputs[k][0],)
        elif len(inputs[k][1]) == 0:
            values = values + (tl.load(inputs[k][0]),)
        else:
            values = values + (tl.load(_locate(inputs[k][0], inputs[k][1], index, coordinates), mask),)
    results = evaluate(values, types, FORMULA)
    if len(outputs) == 1:
        store(_locate(outputs[0][0], outputs[0][1], index, coordinates), results, mask)
    else:
        for k in tl.static_range(len(outputs)):
            store(_locate(outputs[k][0], outputs[k][1], index, coordinates), results[k], mask)


@triton.jit
def run_block(block: Scalar, walk: Tuple, types: Tuple, FORMULA: tl.constexpr) -> None:
    """One block of consecutive elements, in the order of the first output's memory. `walk` comes from `flat_walk`."""
    BLOCK: tl.constexpr = walk[4]
    index = block * BLOCK + tl.arange(0, BLOCK)
    if walk[5]:
        # A mask that can cut a vector in two makes every access scalar, so only the last block gets one.
        if (block + 1) * BLOCK <= walk[2]:
            _apply(walk[0], walk[1], index, unravel_by(index, walk[3]), None, types, FORMULA)
        else:
            _apply(walk[0], walk[1], index, unravel_by(index, walk[3]), index < walk[2], types, FORMULA)
    else:
        _apply(walk[0], walk[1], index, unravel_by(index, walk[3]), index < walk[2], types, FORMULA)


@kernel
def flat(turn: Scalar, walk: Tuple, types: Tuple, FORMULA: tl.constexpr, WIDE: tl.constexpr) -> None:
    run_block(program(turn, WIDE), walk, types, FORMULA)


@kernel
def tiled(
    turn: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    columns: Scalar,
    rows: Scalar,
    column_sizes: Tuple,
    row_sizes: Tuple,
    batch_sizes: Tuple,
    types: Tuple,
    FORMULA: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one rectangle, so that operands that run along either side are all read in whole lines.

    A side may span several short dimensions. Its flat index is one more coordinate, for operands that are dense in it.
    """
    tile = unravel(program(turn, WIDE), (tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)))
    column = tile[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tile[1] * ROWS + tl.arange(0, ROWS)[:, None]
    by_side = unravel_by(column, column_sizes) + unravel_by(row, row_sizes)
    coordinates = (column, row) + by_side + unravel(tile[2], batch_sizes)
    _apply(outputs, inputs, None, coordinates, (column < columns) & (row < rows), types, FORMULA)


# Two vectors a thread are enough bytes in flight to cover memory latency, at full occupancy.
FLAT = Tunable("flat", flat, warps=(WARPS, 2, 8), vectors=(2, 1, 4))
# A transposed operand is read in squares whose rows are whole 128-byte lines, even of 2-byte floats.
TILED = Tunable("tiled", tiled, warps=(8, 4), side=(64, 32, 128))


class Space:
    """The merged dimensions of one call, innermost first, and its tensors' strides in them."""

    def __init__(self, maths: Maths, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
        self.maths, self.outputs, self.inputs = maths, outputs, inputs
        shape = outputs[0].shape
        self.numel = math.prod(shape)
        # A single element is loaded once, as a scalar, unless it is all that there is to walk.
        self.tensors = [*outputs, *[x for x in inputs if type(x) is Tensor and (x.shape == shape or x.numel > 1)]]
        operands = [tensor.broadcast_strides(shape) for tensor in self.tensors]
        self.sizes, merged = merge(shape, operands, outputs[0].order()[::-1])
        self.strides = dict(zip(self.tensors, merged))
        self.small = self.numel <= SMALL
        # With one vector length for all, tiles of different dtypes need no shuffling between threads.
        widest = max([tensor.dtype.itemsize for tensor in self.tensors if tensor.shape == shape])
        self.vector = 1 if self.small else VECTOR_BYTES // widest
        self.wide = needs_wide(*self.tensors)

    def _operands(self, strides: dict[Tensor, Any]) -> tuple[Any, Any]:
        def operand(index: int, x: Operand) -> tuple[Any, ...]:
            if isinstance(x, Tensor):
                return pointer(x, self.vector), strides.get(x, ())
            return self.maths.scalar(index, x), ()

        return [operand(0, x) for x in self.outputs], [operand(index, x) for index, x in enumerate(self.inputs)]

    def block(self, device: Device, warps: int = WARPS, vectors: int = FLAT.default[1]) -> int:
        return device.block(warps, min(self.vector, 8) * vectors)

    def flat_walk(self, block: int) -> tuple[tuple[Any, ...], int]:
        """The argument of `run_block`, and the number of blocks."""
        sizes, vector = self.sizes, self.vector
        if self.small:
            padding = [1] * (-len(sizes) % SMALL_RANK if len(sizes) > 1 else 0)
            padded = {tensor: (*strides, *padding) for tensor, strides in self.strides.items()}
            walk = *self._operands(padded), self.numel, divisors((sizes + padding)[:-1], True), const(block), False
            return walk, ceil_div(self.numel, block)
        steps = [math.prod(sizes[:dim]) for dim in range(len(sizes))]
        strides = {
            tensor: stride_arguments([1] if strides == steps else strides, vector)
            for tensor, strides in self.strides.items()
        }
        ragged = self.numel % vector > 0
        numel = integer(self.numel, vector)
        # The compiler sees whole vectors only through a plain division.
        if self.wide or len(sizes) == 1 or sizes[0] % vector == 0:
            inner = divisors([integer(size, 1 if dim else vector) for dim, size in enumerate(sizes[:-1])], True)
        else:
            inner = divisors(sizes[:-1], False)
        return (*self._operands(strides), numel, inner, const(block), ragged), ceil_div(self.numel, block)

    def launch_flat(self, plan: Builder, block: int, warps: int, wide: bool = False) -> None:
        walk, blocks = self.flat_walk(block)
        maths = self.maths
        plan.launch(flat, blocks, walk, maths.constants, warps=warps, FORMULA=maths.formula, WIDE=wide or self.wide)

    def crossing(self) -> Tensor | None:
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

    def launch_tiled(self, plan: Builder, crossing: Tensor) -> None:
        warps, side = plan.choose(TILED, self.outputs[0].dtype, self.numel)
        down = self._side(crossing, self.strides[crossing].index(1), [0], side)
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
            self.maths.constants,
            warps=warps,
            FORMULA=self.maths.formula,
            COLUMNS=width,
            ROWS=height,
            WIDE=self.wide,
        )


def check_overlap(output: Tensor, inputs: Sequence[Any]) -> None:
    """An output may share memory with an input only element for element."""
    require(output.is_contiguous() or not output.may_overlap_itself(), "output overlaps itself")
    if output.twin is not None:
        for x in inputs:
            if isinstance(x, Tensor) and x.twin == output.twin:
                require((x.shape, x.strides) == (output.shape, output.strides), "operands overlap")


def apply(plan: Builder, maths: Maths, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
    """Write the formula's results, one for each output. The inputs broadcast to the outputs' shape."""
    if 0 in outputs[0].shape:
        return
    space = Space(maths, outputs, inputs)
    if crossing := space.crossing():
        space.launch_tiled(plan, crossing)
    else:
        warps, vectors = FLAT.default if space.small else plan.choose(FLAT, outputs[0].dtype, space.numel)
        space.launch_flat(plan, space.block(plan.device, warps, vectors), warps)


@triton.jit
def identity(x: Tile) -> Tile:
    return x


def copy(plan: Builder, target: Tensor, source: Tensor) -> Tensor:
    apply(plan, uniform(identity, 1, source.dtype), [target], [source])
    return target


def fill(plan: Builder, target: Tensor, value: Number | float) -> Tensor:
    apply(
        plan, uniform(identity, 1, opmath(target.dtype) if target.dtype in FLOATS else target.dtype), [target], [value]
    )
    return target


def contiguous(plan: Builder, tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else copy(plan, plan.empty(tensor.shape, tensor.dtype), tensor)


@kernel
def batched(turn: Scalar, walks: Tuple, ends: Tuple, types: Tuple, FORMULA: tl.constexpr, WIDE: tl.constexpr) -> None:
    """Several walks in one launch. Walk k takes the programs from `ends[k]` to `ends[k + 1]`."""
    block = program(turn, WIDE)
    for k in tl.static_range(len(walks)):
        if (block >= ends[k]) & (block < ends[k + 1]):
            run_block(block - ends[k], walks[k], types, FORMULA)


def copy_all(plan: Builder, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy a few (target, source) pairs, in one launch if the sources have one dtype and need no transposing."""
    maths = uniform(identity, 1, pairs[0][1].dtype)
    spaces = [Space(maths, [target], [source]) for target, source in pairs]
    if len(pairs) == 1 or len({source.dtype for _, source in pairs}) > 1 or any(map(Space.crossing, spaces)):
        for target, source in pairs:
            copy(plan, target, source)
        return
    walks, blocks = zip(*[space.flat_walk(space.block(plan.device)) for space in spaces])
    ends, wide = [0, *itertools.accumulate(blocks)], any(space.wide for space in spaces)
    plan.launch(batched, ends[-1], walks, ends, maths.constants, warps=WARPS, FORMULA=identity, WIDE=wide)
