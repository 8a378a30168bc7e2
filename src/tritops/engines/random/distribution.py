"""Pointwise formulas that also take a random number for each element.

An element's number depends on the generator's state and on its place in the first output's memory, never on the tiling.
On a device with `philox_threads` it is the number that PyTorch's CUDA kernel gives that element. That kernel is a
grid-stride loop in which each thread has a separate Philox subsequence, and these kernels work out, for a block of
elements, which threads would take them and in which iteration of the loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.elementwise.pointwise import (
    WARPS,
    FlatSpace,
    FormulaTypes,
    Functor,
    IterationSpace,
    Operand,
    map_block,
)
from tritops.engines.language import TYPES, Function, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import ceil_div
from tritops.engines.random import philox
from tritops.engines.random.philox import WORDS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

PER_THREAD = 8  # Two Philox counters, whose multiplications overlap, and a whole vector of half-precision floats.


class Layout(NamedTuple):
    """Which of Philox's numbers goes to which element."""

    vector: int  # Neighbouring elements that one thread takes. With 1, a counter's numbers lie `threads` apart.
    threads: int = 0  # Threads in the grid, or 0 for one thread per vector.
    increment: int = WORDS  # How far the call advances the generator's offset.


def precision(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the random numbers behind a result."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _numbers_per_counter(dtype: torch.dtype) -> int:
    return WORDS * 4 // dtype.itemsize


def matches_pytorch(plan: Builder) -> bool:
    return plan.device.philox_threads > 0


def require_match(plan: Builder, condition: object) -> None:
    """Hand back a call whose numbers PyTorch lays out in a way that these kernels do not follow."""
    require(condition or not matches_pytorch(plan), "PyTorch's random numbers have another layout")


def grid_stride(plan: Builder, numel: int, dtype: torch.dtype, vector: int = 1) -> Layout:
    """The layout of PyTorch's loop, or the cheapest one on a device where that cannot be matched.

    PyTorch launches fewer threads for few elements, but then they never loop, so a full grid gives the same numbers. It
    advances the offset as if `vector` were 1.
    """
    if not (threads := plan.device.philox_threads):
        return Layout(_numbers_per_counter(dtype))
    return Layout(vector, threads, WORDS * ceil_div(numel, threads * _numbers_per_counter(dtype)))


@triton.jit
def _map_random(numbers: Tile, block: Scalar, space: FlatSpace, types: FormulaTypes, FORMULA: tl.constexpr) -> None:
    """The formula takes the numbers after its inputs, and then the mask if it has a parameter left."""
    extras: Tuple = (numbers,)
    if len(types.through) > len(space.inputs) + 1:
        extras = extras + (block * space.BLOCK + tl.arange(0, space.BLOCK) < space.numel,)
    map_block(block, space, extras, types, FORMULA)


@kernel
def random_vectors(
    pid: Scalar,
    space: FlatSpace,
    state: philox.State,
    grid_blocks: Tuple,  # One `Divisor`: the blocks that one iteration of PyTorch's loop covers.
    types: FormulaTypes,
    FORMULA: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    DTYPE: tl.constexpr,
    CURAND: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block, and reads and writes each of its elements once.

    Each VECTOR neighbours belong to one of PyTorch's threads, which uses as many counters as they need.
    """
    THREADS: tl.constexpr = space.BLOCK // VECTOR
    COUNTERS: tl.constexpr = (VECTOR + 3) // 4
    block = program_id(pid, WIDE)
    grid_block, iteration = unravel_by(block, grid_blocks)
    thread = grid_block * THREADS + tl.arange(0, THREADS)
    numbers: Tuple = ()
    for k in tl.static_range(COUNTERS):
        numbers = numbers + DISTRIBUTION(philox.words(state, thread, iteration * COUNTERS + k), DTYPE, CURAND)
    _map_random(philox.interleave(numbers[:VECTOR]), block, space, types, FORMULA)


@kernel
def random_strided(
    pid: Scalar,
    space: FlatSpace,
    state: philox.State,
    grid_blocks: Tuple,  # One `Divisor`: the blocks that one iteration of PyTorch's loop covers.
    types: FormulaTypes,
    FORMULA: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    DTYPE: tl.constexpr,
    CURAND: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one counter from each of a block of PyTorch's threads.

    A counter's numbers go to elements a whole grid apart, so the program maps that many blocks, reading each once.
    """
    BLOCK: tl.constexpr = space.BLOCK
    grid_block, iteration = unravel_by(program_id(pid, WIDE), grid_blocks)
    thread = grid_block * BLOCK + 4 * tl.arange(0, BLOCK // 4)
    neighbours: Tuple = ()  # The numbers of four neighbouring threads, whose elements make one vector.
    for neighbour in tl.static_range(4):
        neighbours = neighbours + (DISTRIBUTION(philox.words(state, thread + neighbour, iteration), DTYPE, CURAND),)
    first, second, third, fourth = neighbours
    for k in tl.static_range(len(first)):
        block = (iteration * len(first) + k) * grid_blocks[0].size + grid_block
        if block * BLOCK < space.numel:
            numbers = philox.interleave((first[k], second[k], third[k], fourth[k]))
            _map_random(numbers, block, space, types, FORMULA)


def apply(
    plan: Builder,
    functor: Functor,
    outputs: Sequence[Tensor],
    inputs: Sequence[Operand],
    dtype: torch.dtype,
    layout: Layout | None = None,
    distribution: Function = philox.uniform,
    per_thread: int = PER_THREAD,
) -> None:
    """As `pointwise.apply`, for a formula that takes random numbers of `dtype` after its inputs.

    A formula that asserts also takes, last, a mask of the elements that exist, since the others' inputs are undefined.
    Without a `layout` the numbers need not be PyTorch's.
    """
    if not outputs[0].numel:
        return
    curand, per_counter = bool(layout) and matches_pytorch(plan), _numbers_per_counter(dtype)
    vector, threads, increment = layout or Layout(per_counter)
    space = IterationSpace(functor, outputs, inputs)
    largest_block = plan.device.block(WARPS, min(per_thread, 4) if space.small or vector == 1 else per_thread)
    block = math.gcd(largest_block, threads * vector)  # No block lies in two iterations of the loop.
    blocks = ceil_div(space.numel, block)
    blocks_per_grid = threads * vector // block or blocks
    grid_blocks = divisors([blocks_per_grid], space.wide)
    arguments = space.flattened(block), philox.generator_state(plan, increment), grid_blocks, functor.constants
    named = {"FORMULA": functor.formula, "DISTRIBUTION": distribution, "DTYPE": TYPES[dtype], "CURAND": curand}
    if vector > 1:
        plan.launch(random_vectors, blocks, *arguments, warps=WARPS, **named, VECTOR=vector, WIDE=space.wide)
    else:
        iterations, rest = divmod(blocks, blocks_per_grid * per_counter)
        programs = iterations * blocks_per_grid + min(rest, blocks_per_grid)
        plan.launch(random_strided, programs, *arguments, warps=WARPS, **named, WIDE=space.wide)
