"""The ways to reduce many terms to one state: sums, extremes with their positions, moments and the online softmax.

A `Combiner` is the one statement of a reduction. The reduce, row and scan engines each call the parts that they need.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import INFINITY, Function, Mask, Scalar, Tile, Tuple, is_finite, larger, smaller


@dataclass(frozen=True, eq=False)
class Combiner:
    """A state is a tuple of tiles. Whatever reduces a tile does so along its rows, and leaves one column."""

    combine: Function  # (*a, *b) joins two states, in either order. A state of one part comes back as a bare tile.
    dtypes: tuple[torch.dtype | None, ...] = (None,)  # Of the state's parts, with None for that of the terms.

    # For the reduce and scan engines, which keep a state in each lane.
    identity: Function | None = None  # (zeros) is the state of no terms.
    update: Function | None = None  # (state, term, position, seen) adds a term to the `seen` at lower positions.

    # For the row engine, which holds many terms at once.
    reduce_tile: Function | None = None  # (term, mask, count) is the state of `count` terms. The others are zero.

    # Optional shortcuts, which take less work than `combine` does pair by pair.
    combine_columns: Function | None = None  # (state) joins the lanes of each row.
    combine_in_order: Function | None = None  # As `combine`, where `b` is known to follow `a`.
    scan_tile: Function | None = None  # (state) is the running state along each row.
    counts_terms: bool = False  # The first part is the number of terms, so an engine that knows it need not carry it.


@triton.jit
def combine_states(a: Tuple, b: Tuple, COMBINE: tl.constexpr) -> Tuple:
    """`Combiner.combine`, from tuples to a tuple."""
    state = COMBINE(*a, *b)
    if len(a) == 1:
        state = (state,)
    return state


@functools.cache
def pairwise(combine: Function) -> Function:
    """A `combine_columns` for any combiner. `tl.reduce` takes its function only by name, so this is a closure."""

    @triton.jit
    def combine_columns(state: Tuple) -> Tuple:
        return tl.reduce(state, 1, combine, keep_dims=True)

    return combine_columns


@triton.jit
def _zero(zeros: Tile) -> Tuple:
    return (zeros,)


@triton.jit
def _add(a: Tile, b: Tile) -> Tile:
    return a + b


@triton.jit
def _add_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return (state[0] + term,)


@triton.jit
def _sum_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    return (tl.sum(term, 1, keep_dims=True),)


@triton.jit
def _cumsum(state: Tuple) -> Tuple:
    return (tl.cumsum(state[0], 1),)


SUM = Combiner(_add, identity=_zero, update=_add_term, reduce_tile=_sum_tile, scan_tile=_cumsum)


@triton.jit
def _masked_sum_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    return _sum_tile(tl.where(mask, term, 0), mask, count)


# For the row engine, with a term that is not zero where it is masked.
MASKED_SUM = Combiner(_add, reduce_tile=_masked_sum_tile)


@triton.jit
def _two_zeros(zeros: Tile) -> Tuple:
    return zeros, zeros


@triton.jit
def _add_pairs(first_a: Tile, second_a: Tile, first_b: Tile, second_b: Tile) -> Tuple:
    return first_a + first_b, second_a + second_b


@triton.jit
def _add_pair_term(state: Tuple, term: Tuple, position: Tile, seen: Scalar) -> Tuple:
    return _add_pairs(*state, *term)


@triton.jit
def _sum_pair_tile(term: Tuple, mask: Mask, count: Scalar) -> Tuple:
    first, second = term
    return tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)


# Its term is a pair.
TWO_SUMS = Combiner(_add_pairs, (None, None), identity=_two_zeros, update=_add_pair_term, reduce_tile=_sum_pair_tile)


@triton.jit
def _add_compensated(sum_a: Tile, error_a: Tile, sum_b: Tile, error_b: Tile) -> Tuple:
    """Knuth's two-sum, which finds what the addition rounded away."""
    total = sum_a + sum_b
    taken = total - sum_a
    return total, error_a + error_b + ((sum_a - (total - taken)) + (sum_b - taken))


@triton.jit
def _add_compensated_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return _add_compensated(*state, term, tl.zeros_like(term))


@triton.jit
def compensate(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The `finish` of a compensated sum. Near overflow and past it, the error is not finite."""
    total, error = state
    return (tl.where(is_finite(error), total + error, total),)


# The state is the sum and its rounding errors.
COMPENSATED_SUM = Combiner(_add_compensated, (None, None), identity=_two_zeros, update=_add_compensated_term)


@triton.jit
def _one(zeros: Tile) -> Tuple:
    return (zeros + 1,)


@triton.jit
def _multiply(a: Tile, b: Tile) -> Tile:
    return a * b


@triton.jit
def _multiply_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return (state[0] * term,)


@triton.jit
def _cumprod(state: Tuple) -> Tuple:
    return (tl.cumprod(state[0], 1),)


PRODUCT = Combiner(_multiply, identity=_one, update=_multiply_term, scan_tile=_cumprod)


@triton.jit
def _lowest(zeros: Tile) -> Tuple:
    if zeros.dtype.is_floating():
        lowest = zeros - INFINITY
    else:
        lowest = tl.full(zeros.shape, zeros.dtype.get_int_min_value(), zeros.dtype)
    return (lowest,)


@triton.jit
def _highest(zeros: Tile) -> Tuple:
    if zeros.dtype.is_floating():
        highest = zeros + INFINITY
    else:
        highest = tl.full(zeros.shape, zeros.dtype.get_int_max_value(), zeros.dtype)
    return (highest,)


@triton.jit
def _larger_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return (larger(state[0], term),)


@triton.jit
def _smaller_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return (smaller(state[0], term),)


MAXIMUM = Combiner(larger, identity=_lowest, update=_larger_term)
MINIMUM = Combiner(smaller, identity=_highest, update=_smaller_term)


@triton.jit
def _no_extremes(zeros: Tile) -> Tuple:
    return _highest(zeros)[0], _lowest(zeros)[0]


@triton.jit
def _combine_extremes(low_a: Tile, high_a: Tile, low_b: Tile, high_b: Tile) -> Tuple:
    return smaller(low_a, low_b), larger(high_a, high_b)


@triton.jit
def _extremes_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return _combine_extremes(*state, term, term)


# The state is the minimum and the maximum.
EXTREMES = Combiner(_combine_extremes, (None, None), identity=_no_extremes, update=_extremes_term)


@triton.jit
def _log_add_exp(a: Tile, b: Tile) -> Tile:
    low, high = smaller(a, b), larger(a, b)
    return tl.where(tl.abs(high) == INFINITY, high, high + libdevice.log1p(libdevice.exp(low - high)))


LOG_SUM_EXP = Combiner(_log_add_exp, identity=_lowest)


# Position 0 is right for the identity too: it wins only if every value, the first included, is the worst there is.
@triton.jit
def _lowest_at_first(zeros: Tile) -> Tuple:
    return _lowest(zeros)[0], tl.zeros(zeros.shape, tl.int32)


@triton.jit
def _highest_at_first(zeros: Tile) -> Tuple:
    return _highest(zeros)[0], tl.zeros(zeros.shape, tl.int32)


@triton.jit
def _pick(take_b: Mask, a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return tl.where(take_b, b, a), tl.where(take_b, at_b.to(tl.int32), at_a)


@triton.jit
def _pick_first_best(b_no_better: Mask, a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    """NaN beats every number, and the lower position breaks a tie."""
    tied = (a == b) | ((a != a) & (b != b))
    return _pick(tl.where(tied, at_b < at_a, ~b_no_better & (a == a)), a, at_a, b, at_b)


@triton.jit
def _argmax(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick_first_best(b <= a, a, at_a, b, at_b)


@triton.jit
def _argmin(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick_first_best(b >= a, a, at_a, b, at_b)


# A tie goes to `b`. The scan engine negates positions, so the later of two terms has the lower one.
@triton.jit
def _argmax_in_order(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick((b >= a) | (b != b), a, at_a, b, at_b)


@triton.jit
def _argmin_in_order(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick((b <= a) | (b != b), a, at_a, b, at_b)


@triton.jit
def _argmax_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    best, at_best = state
    return _pick(~(term <= best) & (best == best), best, at_best, term, position)


@triton.jit
def _argmin_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    best, at_best = state
    return _pick(~(term >= best) & (best == best), best, at_best, term, position)


@triton.jit
def _first_holder(best: Tile, value: Tile, position: Tile) -> Tuple:
    """Which lane holds its row's `best` value at the lowest position, and that position."""
    found = (value == best) | (value != value)
    first = tl.min(tl.where(found, position, 2**31 - 1), 1, keep_dims=True)
    return found & (position == first), first


# The value is taken again from its lane, since an extreme may have the sign of another zero.
@triton.jit
def _argmax_columns(state: Tuple) -> Tuple:
    value, position = state
    holds, first = _first_holder(tl.reduce(value, 1, larger, keep_dims=True), value, position)
    return tl.reduce(tl.where(holds, value, _lowest(tl.zeros_like(value))[0]), 1, larger, keep_dims=True), first


@triton.jit
def _argmin_columns(state: Tuple) -> Tuple:
    value, position = state
    holds, first = _first_holder(tl.reduce(value, 1, smaller, keep_dims=True), value, position)
    return tl.reduce(tl.where(holds, value, _highest(tl.zeros_like(value))[0]), 1, smaller, keep_dims=True), first


# The state is the extreme value and its position.
ARGMAX = Combiner(
    _argmax,
    (None, torch.int32),
    identity=_lowest_at_first,
    update=_argmax_term,
    combine_columns=_argmax_columns,
    combine_in_order=_argmax_in_order,
)
ARGMIN = Combiner(
    _argmin,
    (None, torch.int32),
    identity=_highest_at_first,
    update=_argmin_term,
    combine_columns=_argmin_columns,
    combine_in_order=_argmin_in_order,
)


@triton.jit
def _no_moments(zeros: Tile) -> Tuple:
    return zeros, zeros, zeros


@triton.jit
def _moments_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    """Welford's update. All lanes have the same count, and so share the one division."""
    _, old_mean, m2 = state
    count = tl.full((), seen + 1, term.dtype)
    deviation = term - old_mean
    mean = old_mean + deviation * (1 / count)
    return count, mean, m2 + deviation * (term - mean)


@triton.jit
def combine_moments(count_a: Tile, mean_a: Tile, m2_a: Tile, count_b: Tile, mean_b: Tile, m2_b: Tile) -> Tuple:
    count, delta = count_a + count_b, mean_b - mean_a
    share = tl.where(count_a == 0, 1, count_b / count)
    return count, mean_a + delta * share, m2_a + m2_b + (delta * share) * (delta * count_a)


@triton.jit
def _moments_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    mean = tl.sum(term, 1, keep_dims=True) / tl.maximum(count, 1)
    deviation = tl.where(mask, term - mean, 0)
    return count, mean, tl.sum(deviation * deviation, 1, keep_dims=True)


@triton.jit
def _moments_columns(state: Tuple) -> Tuple:
    """The mean is corrected by the mean deviation from it, so that equal values have a variance of exactly zero."""
    counts, means, m2s = state
    # This changes no count. Without it Triton may have every thread add up all of them, as they come from no load.
    counts = tl.maximum(counts, tl.minimum(means, 0))
    count = tl.sum(counts, 1, keep_dims=True)
    shares = counts * (1 / tl.maximum(count, 1))
    rough = tl.sum(shares * means, 1, keep_dims=True)
    mean = tl.where(is_finite(rough), rough + tl.sum(shares * (means - rough), 1, keep_dims=True), rough)
    return count, mean, tl.sum(m2s + (counts * (means - mean)) * (means - mean), 1, keep_dims=True)


# The state is the count, the mean and m2, which is the sum of squared deviations from the mean.
MOMENTS = Combiner(
    combine_moments,
    (None, None, None),
    identity=_no_moments,
    update=_moments_term,
    reduce_tile=_moments_tile,
    combine_columns=_moments_columns,
    counts_terms=True,
)


@triton.jit
def shift_of(maximum: Tile) -> Tile:
    """What to subtract before exponentiating. A part of a row may be all -inf when the rest is not."""
    return tl.where(maximum == -INFINITY, 0, maximum)


@triton.jit
def _no_softmax(zeros: Tile) -> Tuple:
    return zeros - INFINITY, zeros


@triton.jit
def _softmax_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    """Of the term and the maximum so far, only the lower needs an exponential."""
    old_maximum, sum_exp = state
    maximum = tl.maximum(old_maximum, term)
    ratio = tl.exp(smaller(old_maximum, term) - shift_of(maximum))
    one = term - term + 1  # e^0, but NaN for an infinite term, as in PyTorch.
    return maximum, tl.where(term > old_maximum, sum_exp * ratio + one, sum_exp + ratio)


@triton.jit
def combine_softmax(maximum_a: Tile, sum_a: Tile, maximum_b: Tile, sum_b: Tile) -> Tuple:
    maximum = tl.maximum(maximum_a, maximum_b)
    return maximum, sum_a * tl.exp(maximum_a - shift_of(maximum)) + sum_b * tl.exp(maximum_b - shift_of(maximum))


@triton.jit
def softmax_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    maximum = tl.max(tl.where(mask, term, -INFINITY), 1, keep_dims=True)
    return maximum, tl.sum(tl.where(mask, tl.exp(term - shift_of(maximum)), 0), 1, keep_dims=True)


@triton.jit
def _softmax_columns(state: Tuple) -> Tuple:
    maxima, sums = state
    maximum = tl.max(maxima, 1, keep_dims=True)
    return maximum, tl.sum(sums * tl.exp(maxima - shift_of(maximum)), 1, keep_dims=True)


# The state is the maximum, and sum_exp, which is the sum of e^(term - maximum).
ONLINE_SOFTMAX = Combiner(
    combine_softmax,
    (None, None),
    identity=_no_softmax,
    update=_softmax_term,
    reduce_tile=softmax_tile,
    combine_columns=_softmax_columns,
)


@triton.jit
def _count_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    return (count,)


# For a row op that needs no statistics. It ignores the terms, so the compiler drops the first of a row's two readings.
NO_STATISTICS = Combiner(_add, reduce_tile=_count_tile)
