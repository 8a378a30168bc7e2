"""Convolution, its transpose and its weight gradient, as products with the matrix of an image's windows.

Here an image is (group, batch, *axes, channel), and a weight is (group, output channel, *taps, input channel). A large
one is first copied if its channels cannot be read in whole vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import implicit_gemm
from tritops.engines.gemm.implicit_matrix import Bound, Stack
from tritops.engines.layout import SMALL, ceil_div, power_of_two
from tritops.runtime.dtypes import HALVES
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

THIN = 4  # Up to this many pairs of channels in a group, as in a depthwise convolution, `tl.dot` is nearly all padding.


class Axis(NamedTuple):
    """Tap t of window w lies at `w * stride + t * dilation - padding`."""

    stride: int
    padding: int
    dilation: int


class _Phase(NamedTuple):
    """The places along an axis that the same taps reach, and how those taps find their windows."""

    places: range
    taps: range
    axis: Axis


def _phases(axis: Axis, size: int, taps: int) -> list[_Phase]:
    """The transpose of a strided convolution is an unstrided one for each phase, so no inserted zero is multiplied."""
    common, phases = gcd(axis.stride, axis.dilation), []
    for tap in range(min(taps, axis.stride // common)):
        window, place = divmod(tap * axis.dilation - axis.padding, axis.stride)
        backwards = Axis(1, window, -axis.dilation // common)
        phases.append(_Phase(range(place, size, axis.stride), range(tap, taps, axis.stride // common), backwards))
    return [phase for phase in phases if phase.places]


def _sliced(tensor: Tensor, slices: Sequence[range]) -> Tensor:
    """Part of each axis of an image, or of a weight."""
    strides = tensor.strides[2:-1]
    return tensor.view(
        (*tensor.shape[:2], *map(len, slices), tensor.shape[-1]),
        (*tensor.strides[:2], *(stride * part.step for stride, part in zip(strides, slices)), tensor.strides[-1]),
        sum(stride * part.start for stride, part in zip(strides, slices)),
    )


def _grouped(tensor: Tensor, groups: int, dim: int) -> Tensor:
    """The view of an image (`dim` is 1) or of a weight (it is 0) that this engine works on."""
    shape = [size // groups if d == dim else size for d, size in enumerate(tensor.shape)]
    split = tensor.view((groups, *shape), (shape[dim] * tensor.strides[dim], *tensor.strides))
    return split.permute((0, 1, *range(3, split.ndim), 2))


def _places(image: Tensor) -> Stack:
    return Stack(image, image.ndim - 2)


def _is_vectorised(tensor: Tensor) -> bool:
    vector = min(VECTOR_BYTES // tensor.dtype.itemsize, power_of_two(tensor.shape[-1]))
    strides = [stride for size, stride in zip(tensor.shape, tensor.strides[:-1]) if size > 1]
    whole = gcd(tensor.alignment // tensor.dtype.itemsize, tensor.shape[-1], *strides) >= vector
    return whole and (tensor.strides[-1] == 1 or vector == 1)


class Convolution:
    """The three products of one convolution from `source` to `target`, which give only their shapes and layouts."""

    def __init__(
        self,
        plan: Builder,
        source: Tensor,
        weight: Tensor,
        target: Tensor,
        axes: Sequence[Axis],
        groups: int,
        planar: bool,
        tf32: bool,
    ) -> None:
        """`planar` says that the results have their channels outside their axes, and `tf32` that it may be used."""
        self._plan, self._axes, self._groups, self._planar, self._tf32 = plan, axes, groups, planar, tf32
        self._small = max(source.numel, weight.numel, target.numel) <= SMALL
        self._thin = not self._small and groups > 1 and weight.shape[0] // groups * weight.shape[1] <= THIN
        # A convolution that is a plain product can read along the planes instead, in vectors of 8 bytes or more.
        plain = math.prod(weight.shape[2:]) == 1 and all(axis[:2] == (1, 0) for axis in axes)
        whole = math.prod(source.shape[2:]) * source.dtype.itemsize % 8 == 0
        self._along_planes = plain and whole and source.is_contiguous() and target.is_contiguous()
        self._copies: dict[int, Tensor] = {}

    def _staged(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """The tensor, or a copy with its dimensions in this order and with zeros to fill the last vector."""
        plan, size = self._plan, tensor.shape[-1]
        if self._small or self._along_planes or (tensor.is_contiguous(order) if self._thin else _is_vectorised(tensor)):
            return tensor
        vector = 1 if self._thin else min(VECTOR_BYTES // tensor.dtype.itemsize, power_of_two(size))
        shape = (*tensor.shape[:-1], ceil_div(size, vector) * vector)
        copy = plan.empty(shape, tensor.dtype, dense_strides(shape, order))
        if size % vector:
            pointwise.fill(plan, copy, 0)
        pointwise.copy(plan, copy.narrow(tensor.ndim - 1, 0, size), tensor)
        return copy

    def _image(self, tensor: Tensor) -> Tensor:
        """Both gradients read the same copy."""
        if tensor.register not in self._copies:
            axes, channel = range(2, tensor.ndim), tensor.ndim
            order = (1, 0, channel, *axes) if self._thin and self._planar else (1, *axes, 0, channel)
            self._copies[tensor.register] = self._staged(_grouped(tensor, self._groups, 1), order)
        return self._copies[tensor.register]

    def _weight(self, weight: Tensor) -> Tensor:
        dims = range(weight.ndim)
        return self._staged(weight, (*dims[1:], 0) if self._thin and not self._planar else dims)

    def _windows(self, image: Tensor, counts: Sequence[int], taps: Sequence[int], axes: Sequence[Axis]) -> Stack:
        rank, strides, bounds = len(axes), image.strides[2:-1], []
        shape = (*image.shape[:2], *counts, *taps, image.shape[-1])
        for dim, (axis, count, width, size) in enumerate(zip(axes, counts, taps, image.shape[2:])):
            span, last = (width - 1) * axis.dilation, (count - 1) * axis.stride - axis.padding
            if self._small or min(span, 0) < axis.padding or last + max(span, 0) >= size:
                steps = [0] * len(shape)
                steps[2 + dim], steps[2 + rank + dim] = axis.stride, axis.dilation
                bounds.append(Bound(tuple(steps), -axis.padding, size))
        between = [stride * axis.stride for stride, axis in zip(strides, axes)]
        within = [stride * axis.dilation for stride, axis in zip(strides, axes)]
        start = -sum(stride * axis.padding for stride, axis in zip(strides, axes))
        return Stack(
            image.view(shape, (*image.strides[:2], *between, *within, image.strides[-1])), rank + 1, bounds, start
        )

    def _bias(self, bias: Tensor, image: Tensor) -> Tensor:
        [stride] = bias.strides
        return bias.view(image.shape, (stride * image.shape[-1], *[0] * (image.ndim - 2), stride))

    def _slide(self, result: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[Axis]) -> None:
        windows = self._windows(image, result.shape[2:-1], weight.shape[2:-1], axes)
        operands = _places(result), windows, Stack(weight, 1).t, _places(self._bias(bias, result)) if bias else None
        implicit_gemm.product(self._plan, *operands, small=self._small, thin=self._thin, tf32=self._tf32)

    def forward(self, target: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        weight = self._weight(_grouped(weight, self._groups, 0))
        self._slide(_grouped(target, self._groups, 1), self._image(source), weight, bias, self._axes)

    def transposed(self, source: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        result, image, weight = (
            _grouped(source, self._groups, 1),
            self._image(target),
            _grouped(weight, self._groups, 0),
        )
        swapped = weight.permute((0, weight.ndim - 1, *range(2, weight.ndim - 1), 1))
        # Matrix units take halves in either order, so their vectors may as well run along the input channels.
        either = weight.dtype in HALVES and not self._thin and image.shape[-1] == weight.shape[1]
        if not (either and _is_vectorised(weight)):
            swapped = self._weight(swapped)
        by_axis = list(map(_phases, self._axes, result.shape[2:], weight.shape[2:]))
        if math.prod(sum(len(phase.places) for phase in phases) for phases in by_axis) < math.prod(source.shape[2:]):
            if bias:  # No tap reaches some of the places.
                pointwise.copy(self._plan, result, self._bias(bias, result))
            else:
                pointwise.fill(self._plan, source, 0)
        for phases in itertools.product(*by_axis):
            places, taps, axes = zip(*phases)
            self._slide(_sliced(result, places), image, _sliced(swapped, taps), bias, axes)

    def weight_gradient(self, weight: Tensor, source: Tensor, target: Tensor) -> None:
        result, image, grad = _grouped(weight, self._groups, 0), self._image(source), self._image(target)
        shape = (result.shape[0], grad.shape[-1], *result.shape[2:-1], image.shape[-1])
        padded = result if shape == result.shape else self._plan.empty(shape, result.dtype)
        windows = self._windows(image, grad.shape[2:-1], result.shape[2:-1], self._axes)
        operands = Stack(padded, 1).t, windows.t, _places(grad), None
        implicit_gemm.product(self._plan, *operands, small=self._small, thin=self._thin, tf32=self._tf32)
        if padded is not result:
            pointwise.copy(self._plan, result, padded.view(result.shape, padded.strides))
