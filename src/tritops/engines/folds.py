"""The ways to fold many values into one state: sums, extremes with their positions, and moments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.language import INFINITY, Scalar, Tile, Tuple, larger, smaller


@dataclass(frozen=True, eq=False)
class Fold:
    """A state is a tuple of tiles.

    `start(zeros)` is the empty state. `step(state, term, position, seen)` takes in one more term, where each lane has
    `seen` earlier ones at lower positions. `merge(*a, *b)` joins two states, in either order.
    """

    start: Any
    step: Any
    merge: Any
    parts: tuple[torch.dtype | None, ...] = (None,)  # The state's dtypes, with None for that of the terms.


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


SUM = Fold(_zero, _add_term, _add)
TWO_SUMS = Fold(_two_zeros, _add_pair_term, _add_pairs, (None, None))
PRODUCT = Fold(_one, _multiply_term, _multiply)
MAXIMUM = Fold(_lowest, _larger_term, larger)
MINIMUM = Fold(_highest, _smaller_term, smaller)
ARGMAX = Fold(_lowest_at_first, _argmax_term, _argmax, (None, torch.int32))
ARGMIN = Fold(_highest_at_first, _argmin_term, _argmin, (None, torch.int32))
MOMENTS = Fold(_no_moments, _moments_term, merge_moments, (None,) * 3)
