"""Pointwise formulas that also take a random number for each element.

An element's number depends on the generator's state and on its place in the first output's memory, never on the tiling.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tile, Tuple, constant, kernel, program
from tritops.engines.philox import random_bits
from tritops.engines.pointwise import WARPS, Maths, Operand, Space, run_block
from tritops.runtime.builder import Builder
from tritops.runtime.specs import Tensor

PER_THREAD = 8  # Two Philox counters, whose multiplications overlap, and a whole vector of half-precision floats.
PI = tl.constexpr(math.pi)


def precision(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the random numbers behind a result."""
    return torch.float64 if dtype is torch.float64 else torch.float32


@triton.jit
def _pairs(x: Tile) -> Tuple:
    return tl.split(tl.reshape(x, (x.shape[0] // 2, 2)))


@triton.jit
def uniform(state: Tuple, block: Scalar, BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    """Numbers strictly between 0 and 1. Small ones keep all their random bits, which rare events need."""
    if DTYPE == tl.float64:
        high, low = _pairs(random_bits(state, block, 2 * BLOCK).to(DTYPE))
        u = tl.minimum((high + (low + 0.5) * 2.0**-32) * 2.0**-32, constant(1 - 2.0**-53, high))
    else:
        u = tl.minimum(random_bits(state, block, BLOCK).to(DTYPE) * 2.0**-32 + 2.0**-33, 1 - 2.0**-24)
    return u


@triton.jit
def _on_circle(u: Tile) -> Tuple:
    """The cosine and sine of an angle that goes once round as `u` goes from 0 to 1."""
    if u.dtype == tl.float64:
        angle = u * constant(2 * PI, u)
        cosine, sine = tl.cos(angle), tl.sin(angle)
    else:
        # A library's sine would cost more than Philox does. A quarter of the angle needs only a short series.
        x = u * (PI / 2) - PI / 4
        square = x * x
        sine = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
        cosine = tl.sqrt(1 - sine * sine)
        for _ in tl.static_range(2):
            cosine, sine = 1 - (sine + sine) * sine, (sine + sine) * cosine
    return cosine, sine


@triton.jit
def standard_normal(u: Tile) -> Tile:
    """Box and Muller's transform, which turns each two neighbours into two independent normal numbers."""
    first, second = _pairs(u)
    radius = tl.sqrt(-2 * tl.log(first))
    cosine, sine = _on_circle(second)
    return tl.interleave(radius * cosine, radius * sine)


@kernel
def drawn(turn: Scalar, walk: Tuple, state: Tuple, types: Tuple, FORMULA: tl.constexpr, WIDE: tl.constexpr) -> None:
    """The pointwise engine's flat walk, with inputs added that come from no memory."""
    BLOCK: tl.constexpr = walk[4]
    block = program(turn, WIDE)
    added: Tuple = ((uniform(state, program(turn, True), BLOCK, types[0][len(walk[1])]), ()),)
    if len(types[0]) > len(walk[1]) + 1:
        added = added + ((block * BLOCK + tl.arange(0, BLOCK) < walk[2], ()),)
    run_block(block, (walk[0], walk[1] + added, walk[2], walk[3], walk[4], walk[5]), types, FORMULA)


def apply(plan: Builder, maths: Maths, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
    """As `pointwise.apply`, for a formula that takes `uniform` numbers after its inputs.

    One that asserts takes a mask after those, of the elements that exist: the others' inputs are undefined.
    """
    if outputs[0].numel:
        space = Space(maths, outputs, inputs)
        walk, blocks = space.flat_walk(plan.device.block(WARPS, 4 if space.small else PER_THREAD))
        state = plan.random_state()
        plan.launch(drawn, blocks, walk, state, maths.constants, warps=WARPS, FORMULA=maths.formula, WIDE=space.wide)
