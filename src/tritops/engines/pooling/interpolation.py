"""Linear maps along one axis in which an output reads a run of inputs: averages and interpolations.

They are worked out on the host, with the roundings of ATen's kernels. A gradient is the transposed map.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tritops.engines.pooling.max_pool import Axis


class Band(NamedTuple):
    """Output o is the sum of `weight(o, i)` times input i, from `first[o]` up to `stop[o]`. Neither ever falls."""

    inputs: int
    first: np.ndarray
    stop: np.ndarray
    weight: Callable[[np.ndarray, np.ndarray], np.ndarray | float] = lambda output, tap: 1.0

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        """The length of the longest run."""
        return max(int((self.stop - self.first).max()), 1)

    def transposed(self) -> Band:
        first, stop = (np.searchsorted(ends, np.arange(self.inputs), "right") for ends in (self.stop, self.first))
        return Band(self.outputs, first, stop, lambda output, tap: self.weight(tap, output))

    def table(self) -> np.ndarray:
        """A column for each output: its first input, the number of its inputs, and then their weights."""
        taps = np.minimum(self.first + np.arange(self.taps)[:, None], self.inputs - 1)
        weights = np.broadcast_to(self.weight(np.arange(self.outputs), taps), taps.shape)
        return np.vstack([self.first, self.stop - self.first, weights])


def average(axis: Axis, count_padding: bool = False, divisor: int | None = None) -> Band:
    axis = Axis(*map(int, axis))  # The table holds for these sizes alone.
    window = np.arange(axis.windows)
    if axis.taps:
        start = window * axis.stride - axis.padding
        end = np.minimum(start + axis.taps, axis.size + axis.padding)
    else:
        start, end = window * axis.size // axis.windows, -(-(window + 1) * axis.size // axis.windows)
    first, stop = np.maximum(start, 0), np.minimum(end, axis.size)
    counts = end - start if count_padding else stop - first
    return Band(axis.size, first, stop, lambda output, tap: 1 / (divisor or counts[output]))


def nearest(inputs: int, outputs: int, scale: float | None, centre: float) -> Band:
    """`centre` is where a pixel is sampled: at 0, or at one half for the exact kind."""
    step = np.float32(1 / scale if scale else inputs / outputs)
    first = np.minimum(((np.arange(outputs) + centre).astype(np.float32) * step).astype(int), inputs - 1)
    return Band(inputs, first, first + 1)


def nearest_inverted(inputs: int, outputs: int, scale: float | None, centre: float) -> Band:
    """CUDA's gradient of `nearest`. It inverts the formula, so a rounding can make it differ from the transpose."""
    step = float(np.float32(scale or outputs / inputs))
    ends = np.minimum(np.ceil((np.arange(inputs + 1) * step - centre).astype(np.float32)).astype(int), outputs)
    return Band(outputs, ends[:-1], ends[1:])


def linear(inputs: int, outputs: int, scale: float | None, align_corners: bool, real: type[np.floating]) -> Band:
    """Places are rounded once to `real`, as by a fused multiply-add."""
    if align_corners:
        step, centre = (inputs - 1) / max(outputs - 1, 1), 0.0
    else:
        step, centre = 1 / scale if scale else inputs / outputs, 0.5
    place = np.clip(((np.arange(outputs) + centre) * float(real(step)) - centre).astype(real), 0, inputs - 1)
    first = place.astype(int)
    return Band(inputs, first, np.minimum(first + 2, inputs), lambda output, tap: 1 - abs(place[output] - tap))
