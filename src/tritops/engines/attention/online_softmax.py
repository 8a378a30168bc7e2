"""A softmax that takes its scores a tile at a time, and the merging of several over different keys."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.scores import LOG2_E, Options, to_base_2
from tritops.engines.language import Pointer, Tile, dot
from tritops.engines.reduction.combiners import shift_of


class Softmax(NamedTuple):
    """An online softmax, for each of a tile of rows."""

    maximum: Tile
    total: Tile  # Of the exponentials of the scores, each less the maximum.
    sums: Tile  # Of the values, weighted by those exponentials.


class Partials(NamedTuple):
    """Each split's `Softmax`, dense by query, head and split. A call with one split has an empty tuple in its place."""

    maxima: Pointer
    totals: Pointer
    sums: Pointer  # Its rows have the padded width.


@triton.jit
def absorb(softmax: Softmax, scores: Tile, values: Tile, options: Options) -> Softmax:
    maximum = tl.maximum(softmax.maximum, tl.max(scores, 1))
    weights = tl.exp2(to_base_2(scores - shift_of(maximum)[:, None], options))
    rescale = tl.exp2(to_base_2(softmax.maximum - shift_of(maximum), options))
    sums = dot(weights.to(values.dtype), values, softmax.sums * rescale[:, None], options.TF32)
    return Softmax(maximum, softmax.total * rescale + tl.sum(weights, 1), sums)


@triton.jit
def merge(splits: Softmax, BASE_E: tl.constexpr) -> Softmax:
    """The softmax of one query, from a row for each split of its keys."""
    maximum = tl.max(splits.maximum, 0)
    difference = splits.maximum - shift_of(maximum)
    rescale = tl.exp2(difference * LOG2_E if BASE_E else difference)
    sums = tl.sum(splits.sums * rescale[:, None], 0)
    return Softmax(maximum, tl.sum(splits.total * rescale, 0), sums)
