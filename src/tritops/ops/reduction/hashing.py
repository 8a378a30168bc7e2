"""A hash of a tensor's slices: the exclusive or of their elements' bits, as int64 or fp64."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.reduce import Reduction
from tritops.ops.reduction.reductions import Dims, Over, Results
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@triton.jit
def _no_bits(zeros: Tile) -> Tuple:
    return (zeros.to(tl.int64),)


@triton.jit
def _xor(a: Tile, b: Tile) -> Tile:
    return a ^ b


@triton.jit
def _xor_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return (state[0] ^ term.to(tl.int64, bitcast=True),)


XOR = Combiner(_xor, (torch.int64,), identity=_no_bits, update=_xor_term)


@op("hash_tensor")
def hash_tensor(plan: Builder, x: Tensor, dims: Dims, keepdim: bool, mode: int) -> Results:
    require(mode == 0)
    reduction = Reduction(XOR, torch.float64 if x.dtype in FLOATS else torch.int64)
    return Over(plan, x, dims, keepdim).reduce(reduction, torch.uint64)
