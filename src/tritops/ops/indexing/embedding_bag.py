"""Embedding bags. The tensors that are saved for the gradient are CUDA's, and the CPU's backward takes them too."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor, Operand, typed
from tritops.engines.indexing import bags, gather, scatter
from tritops.engines.indexing.bags import Bags, Lookup
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.indexing.segmented_sum import SharedRows
from tritops.engines.language import Scalar, Tile, Tuple, divide
from tritops.runtime.dtypes import FLOATS, HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor
from tritops.runtime.registry import op

SUM, MEAN, MAX = MODES = range(3)
MAX_UNALIGNED_HALVES = 1 << 21  # Reading more of them one by one takes longer than the host's share of a call.
REDUCTIONS: tuple[bags.Reduction, ...] = ("sum", "mean", "argmax")


def _check(matrix: Tensor, indices: Tensor, mode: int, weights: Tensor | None, *vectors: Tensor) -> None:
    """`matrix` is the table or the gradient, and the `vectors` have the indices' dtype."""
    require(matrix.dtype in FLOATS and matrix.ndim == 2 and indices.dtype in INDEX_DTYPES and mode in MODES)
    require(all(x.ndim == 1 and x.is_contiguous() for x in (indices, *vectors)), "unsupported layout")
    require(all(x.dtype is indices.dtype for x in vectors), "dtypes differ")
    require(matrix.numel and indices.numel, "empty")
    require(weights is None or (mode == SUM and weights.dtype is matrix.dtype and weights.shape == indices.shape))


@op("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    plan: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_index: int,
) -> list[Tensor]:
    """The first bag starts at 0 and the last takes all that is left, whatever the offsets say."""
    require(offsets.dtype in INDEX_DTYPES and offsets.ndim == 1)
    _check(table, indices, mode, weights)
    count, dtype = offsets.numel - include_last_offset, torch.promote_types(indices.dtype, offsets.dtype)
    require(count > 0, "empty")
    if table.dtype in HALVES and indices.numel * table.shape[1] > MAX_UNALIGNED_HALVES:
        plan.slower_if(table.shape[1] * table.dtype.itemsize % VECTOR_BYTES, "unaligned rows")
    result = plan.output((count, table.shape[1]), table.dtype)
    bag_of, sizes = plan.output(indices.shape, dtype), plan.output(offsets.shape, dtype)
    winners = plan.output(result.shape if mode == MAX else (0,), dtype)
    pointwise.fill(plan, sizes.narrow(0, count, offsets.numel - count), 0)
    ends = pointwise.contiguous(plan, offsets).narrow(0, 1, offsets.numel - 1)
    weights = weights and pointwise.contiguous(plan, weights)
    lookup = Lookup(indices, padding_index, bag_of, sizes, winners)
    cuts = Bags(ends, 0, count, indices.numel, FROM_START=True, TO_END=True)
    bags.reduce(plan, result, table, cuts, REDUCTIONS[mode], 0, 0, lookup, weights)
    return [result, bag_of, sizes, winners]


@triton.jit
def _to_winner(grad: Tile, winner: Tile, size: Tile, padding_index: Scalar) -> Tuple:
    """An empty bag adds zero to the first row. CUDA marks it with a winner of -1, and the CPU only by its size."""
    has_winner = (size > 0) & (winner >= 0) & (winner != padding_index)
    return tl.where(has_winner, grad, 0), tl.where(has_winner, winner, 0)


def _max_gradient(
    plan: Builder, result: Tensor, grad: Tensor, winners: Tensor, sizes: Tensor, padding_index: int
) -> None:
    require(winners.shape == grad.shape and winners.dtype is sizes.dtype)
    require(grad.dtype is not torch.bfloat16 or plan.device.is_cpu, "unsupported dtype")
    plan.slower_if(True, "the gradient of a maximum")  # PyTorch needs no pass to prepare its terms.
    terms, rows = plan.empty(grad.shape, grad.dtype), plan.empty(grad.shape, winners.dtype)
    types = opmath(grad.dtype), winners.dtype, sizes.dtype, torch.int64
    operands: list[Operand] = [grad, winners, sizes.unsqueeze(1), padding_index]
    pointwise.apply(plan, Functor(_to_winner, types, types), [terms, rows], operands)
    scatter.write(plan, result, pointwise.fill(plan, result, 0), Selection.along(0, rows, rows.shape), terms, "sum")


@triton.jit
def _share_of_bag(size: Tile, weight: Tile, MEAN: tl.constexpr) -> Tile:
    if MEAN:
        weight = divide(weight, tl.maximum(size, 1))
    return weight


def _factors(
    plan: Builder, bag_of: Tensor, sizes: Tensor, mode: int, weights: Tensor | None, compute: torch.dtype
) -> Tensor:
    """What each position's row was multiplied by. Looking its bag's size up also checks that the bag exists."""
    size_of_bag, factors = plan.empty(bag_of.shape, sizes.dtype), plan.empty(bag_of.shape, compute)
    gather.read(plan, size_of_bag, sizes, Selection.along(0, bag_of, bag_of.shape))
    pointwise.apply(plan, typed(_share_of_bag, 2, compute, mode == MEAN), [factors], [size_of_bag, weights or 1.0])
    return factors


@op("_embedding_bag_dense_backward")
def dense_backward(
    plan: Builder,
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding_index: int,
) -> Tensor:
    _check(grad, indices, mode, weights, bag_of, sizes)
    require(bag_of.shape == indices.shape, "the positions' bags were not saved")
    require(rows > 0 and sizes.numel >= grad.shape[0])
    require(not scale_by_frequency, "scaling by frequency")
    result, sizes = plan.output((rows, grad.shape[1]), grad.dtype), sizes.narrow(0, 0, grad.shape[0])
    if mode == MAX:
        _max_gradient(plan, result, grad, winners, sizes, padding_index)
    else:
        shared = SharedRows(bag_of, _factors(plan, bag_of, sizes, mode, weights, opmath(grad.dtype)))
        bags.table_gradient(plan, result, pointwise.contiguous(plan, grad), indices, shared, padding_index)
    return result


@op("_embedding_bag_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_index: int,
) -> Tensor:
    require(not sparse, "a sparse gradient")
    require(offsets.dtype in INDEX_DTYPES and offsets.is_contiguous())
    saved = bag_of, sizes, winners
    return dense_backward(plan, grad, indices, *saved, rows, scale_by_frequency, mode, weights, padding_index)


@op("_embedding_bag_per_sample_weights_backward")
def weights_backward(
    plan: Builder,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    mode: int,
    padding_index: int,
) -> Tensor:
    _check(grad, indices, mode, None, bag_of)
    require(mode == SUM and table.dtype is grad.dtype and table.shape[1:] == grad.shape[1:])
    require(bag_of.shape == indices.shape, "the positions' bags were not saved")
    require(grad.dtype is not torch.bfloat16 or plan.device.is_cpu, "unsupported dtype")
    result = plan.output(indices.shape, grad.dtype)
    bags.weights_gradient(plan, result, table, grad, indices, bag_of, padding_index)
    return result
