"""The ways to fold many values into one state: sums, extremes with their positions, and moments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.language import INFINITY, Scalar, Tile, Tuple, is_finite, larger, smaller


@dataclass(frozen=True, eq=False)
class Combiner:
    """A state is a tuple of tiles.

    `start(zeros)` is the empty state. `step(state, term, position, seen)` takes in one more term, where each lane has
    `seen` earlier ones at lower positions. `merge(*a, *b)` joins two states, in either order. `across(state)`
    merges a tile's columns, where that can be done with less work than pair by pair.
    """

    start: Any
    step: Any
    merge: Any
    parts: tuple[torch.dtype | None, ...] = (None,)  # The state's dtypes, with None for that of the terms.
    across: Any = None
    counts: bool = False  # The first part is the number of terms, so an engine that knows it need not carry it.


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
def _two_zeros(zeros: Tile) -> Tuple:
    return zeros, zeros


@triton.jit
def _add_pairs(a0: Tile, a1: Tile, b0: Tile, b1: Tile) -> Tuple:
    return a0 + b0, a1 + b1


@triton.jit
def _add_pair_term(state: Tuple, term: Tuple, position: Tile, seen: Scalar) -> Tuple:
    return state[0] + term[0], state[1] + term[1]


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


# Position 0 is right for the empty state too: it wins only if every value, the first included, is the worst there is.
@triton.jit
def _lowest_at_first(zeros: Tile) -> Tuple:
    return _lowest(zeros)[0], tl.zeros(zeros.shape, tl.int32)


@triton.jit
def _highest_at_first(zeros: Tile) -> Tuple:
    return _highest(zeros)[0], tl.zeros(zeros.shape, tl.int32)


@triton.jit
def _pick(take_b: Tile, a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return tl.where(take_b, b, a), tl.where(take_b, at_b.to(tl.int32), at_a)


@triton.jit
def _pick_first_best(b_no_better: Tile, a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    """NaN beats every number, and the earlier position breaks a tie."""
    tied = (a == b) | ((a != a) & (b != b))
    return _pick(tl.where(tied, at_b < at_a, ~b_no_better & (a == a)), a, at_a, b, at_b)


@triton.jit
def _argmax(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick_first_best(b <= a, a, at_a, b, at_b)


@triton.jit
def _argmin(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    return _pick_first_best(b >= a, a, at_a, b, at_b)


@triton.jit
def _argmax_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return _pick(~(term <= state[0]) & (state[0] == state[0]), state[0], state[1], term, position)


@triton.jit
def _argmin_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    return _pick(~(term >= state[0]) & (state[0] == state[0]), state[0], state[1], term, position)


@triton.jit
def _first_of(best: Tile, state: Tuple) -> Tuple:
    found = (state[0] == best) | (state[0] != state[0])
    return found, tl.min(tl.where(found, state[1], 2**31 - 1), 1, keep_dims=True)


# The value is read again at its position, since an extreme may have the sign of another zero.
@triton.jit
def _argmax_across(state: Tuple) -> Tuple:
    found, position = _first_of(tl.reduce(state[0], 1, larger, keep_dims=True), state)
    chosen = tl.where(found & (state[1] == position), state[0], _lowest(tl.zeros_like(state[0]))[0])
    return tl.reduce(chosen, 1, larger, keep_dims=True), position


@triton.jit
def _argmin_across(state: Tuple) -> Tuple:
    found, position = _first_of(tl.reduce(state[0], 1, smaller, keep_dims=True), state)
    chosen = tl.where(found & (state[1] == position), state[0], _highest(tl.zeros_like(state[0]))[0])
    return tl.reduce(chosen, 1, smaller, keep_dims=True), position


@triton.jit
def _no_moments(zeros: Tile) -> Tuple:
    return zeros, zeros, zeros


@triton.jit
def _moments_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    """Welford's update of count, mean and summed squared deviation. All lanes share the one division."""
    count = tl.full((), seen + 1, term.dtype)
    deviation = term - state[1]
    mean = state[1] + deviation * (1 / count)
    return count, mean, state[2] + deviation * (term - mean)


@triton.jit
def merge_moments(count_a: Tile, mean_a: Tile, spread_a: Tile, count_b: Tile, mean_b: Tile, spread_b: Tile) -> Tuple:
    count, gap = count_a + count_b, mean_b - mean_a
    share = tl.where(count_a == 0, 1, count_b / count)
    return count, mean_a + gap * share, spread_a + spread_b + (gap * share) * (gap * count_a)


@triton.jit
def _moments_across(state: Tuple) -> Tuple:
    """The mean is corrected by that of what is left, so that equal values have no spread at all."""
    counts, means, spreads = state
    # This changes no count. Without it Triton may have every thread add up all of them, as they come from no load.
    counts = tl.maximum(counts, tl.minimum(means, 0))
    count = tl.sum(counts, 1, keep_dims=True)
    shares = counts * (1 / tl.maximum(count, 1))
    rough = tl.sum(shares * means, 1, keep_dims=True)
    mean = tl.where(is_finite(rough), rough + tl.sum(shares * (means - rough), 1, keep_dims=True), rough)
    return count, mean, tl.sum(spreads + (counts * (means - mean)) * (means - mean), 1, keep_dims=True)


@triton.jit
def shift_of(peak: Tile) -> Tile:
    """What to subtract before exponentiating. A part of a row may be all -inf when the rest is not."""
    return tl.where(peak == -INFINITY, 0, peak)


@triton.jit
def _no_mass(zeros: Tile) -> Tuple:
    return zeros - INFINITY, zeros


@triton.jit
def _mass_term(state: Tuple, term: Tile, position: Tile, seen: Scalar) -> Tuple:
    """The peak, and the sum of e^(term - peak). Of the two that meet only the lower needs an exponential."""
    peak = tl.maximum(state[0], term)
    ratio = tl.exp(smaller(state[0], term) - shift_of(peak))
    at_peak = term - term + 1  # e^0, but NaN for an infinite term, as in PyTorch.
    return peak, tl.where(term > state[0], state[1] * ratio + at_peak, state[1] + ratio)


@triton.jit
def merge_masses(peak_a: Tile, mass_a: Tile, peak_b: Tile, mass_b: Tile) -> Tuple:
    peak = tl.maximum(peak_a, peak_b)
    return peak, mass_a * tl.exp(peak_a - shift_of(peak)) + mass_b * tl.exp(peak_b - shift_of(peak))


@triton.jit
def _masses_across(state: Tuple) -> Tuple:
    peak = tl.max(state[0], 1, keep_dims=True)
    return peak, tl.sum(state[1] * tl.exp(state[0] - shift_of(peak)), 1, keep_dims=True)


SUM = Combiner(_zero, _add_term, _add)
TWO_SUMS = Combiner(_two_zeros, _add_pair_term, _add_pairs, (None, None))
PRODUCT = Combiner(_one, _multiply_term, _multiply)
MAXIMUM = Combiner(_lowest, _larger_term, larger)
MINIMUM = Combiner(_highest, _smaller_term, smaller)
ARGMAX = Combiner(_lowest_at_first, _argmax_term, _argmax, (None, torch.int32), _argmax_across)
ARGMIN = Combiner(_highest_at_first, _argmin_term, _argmin, (None, torch.int32), _argmin_across)
MOMENTS = Combiner(_no_moments, _moments_term, merge_moments, (None,) * 3, _moments_across, counts=True)
MASS = Combiner(_no_mass, _mass_term, merge_masses, (None, None), _masses_across)
