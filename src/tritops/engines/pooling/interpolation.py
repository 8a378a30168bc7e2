"""The inputs that each output of an average or an interpolation reads along one axis, and their weights.

They are worked out on the host, with the roundings of ATen's kernels. Each is a linear map, and its gradient is the
transposed map.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tritops.engines.pooling.windows import Axis


class InterpolationWindow(NamedTuple):
    """Output o is the sum of `weight(o, i)` times input i, for i in `range(first[o], stop[o])`.

    Each such input is a tap. The window only moves forwards: neither `first` nor `stop` ever decreases.
    """

    inputs: int
    first: np.ndarray
    stop: np.ndarray
    weight: Callable[[np.ndarray, np.ndarray], np.ndarray | float] = lambda output, tap: 1.0

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        """The most inputs that any output reads."""
        return max(int((self.stop - self.first).max()), 1)

    def transposed(self) -> InterpolationWindow:
        first, stop = (np.searchsorted(ends, np.arange(self.inputs), "right") for ends in (self.stop, self.first))
        return InterpolationWindow(self.outputs, first, stop, lambda output, tap: self.weight(tap, output))

    def table(self) -> np.ndarray:
        """A column for each output: its first input, the number of its inputs, and then their weights."""
        taps = np.minimum(self.first + np.arange(self.taps)[:, None], self.inputs - 1)
        weights = np.broadcast_to(self.weight(np.arange(self.outputs), taps), taps.shape)
        return np.vstack([self.first, self.stop - self.first, weights])


def average(axis: Axis, count_include_pad: bool = False, divisor: int | None = None) -> InterpolationWindow:
    axis = Axis(*map(int, axis))  # The table holds for these sizes alone.
    window = np.arange(axis.windows)
    if axis.is_adaptive:
        start, end = window * axis.size // axis.windows, -(-(window + 1) * axis.size // axis.windows)
    else:
        start = window * axis.stride - axis.padding
        end = np.minimum(start + axis.kernel_size, axis.size + axis.padding)
    first, stop = np.maximum(start, 0), np.minimum(end, axis.size)
    counts = end - start if count_include_pad else stop - first
    return InterpolationWindow(axis.size, first, stop, lambda output, tap: 1 / (divisor or counts[output]))


def nearest(inputs: int, outputs: int, scale: float | None, centre: float) -> InterpolationWindow:
    """`centre` is where a pixel is sampled: at 0 for "nearest", and at one half for "nearest-exact"."""
    step = np.float32(1 / scale if scale else inputs / outputs)
    first = np.minimum(((np.arange(outputs) + centre).astype(np.float32) * step).astype(int), inputs - 1)
    return InterpolationWindow(inputs, first, first + 1)


def nearest_inverted(inputs: int, outputs: int, scale: float | None, centre: float) -> InterpolationWindow:
    """CUDA's gradient of `nearest`. It inverts the formula, so a rounding can make it differ from the transpose."""
    step = float(np.float32(scale or outputs / inputs))
    ends = np.minimum(np.ceil((np.arange(inputs + 1) * step - centre).astype(np.float32)).astype(int), outputs)
    return InterpolationWindow(outputs, ends[:-1], ends[1:])


def linear(
    inputs: int, outputs: int, scale: float | None, align_corners: bool, dtype: type[np.floating]
) -> InterpolationWindow:
    """Each output's position among the inputs is rounded once to `dtype`, as by a fused multiply-add."""
    if align_corners:
        step, centre = (inputs - 1) / max(outputs - 1, 1), 0.0
    else:
        step, centre = 1 / scale if scale else inputs / outputs, 0.5
    position = np.clip(((np.arange(outputs) + centre) * float(dtype(step)) - centre).astype(dtype), 0, inputs - 1)
    first = position.astype(int)
    stop = np.minimum(first + 2, inputs)
    return InterpolationWindow(inputs, first, stop, lambda output, tap: 1 - abs(position[output] - tap))
