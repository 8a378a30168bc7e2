"""Convolution, its transpose and its weight gradient, each as an implicit GEMM with an image's im2col matrix.

                 M                        N                 K
    forward      output pixels            output channels   taps x input channels
    transposed   input pixels             input channels    taps x output channels
    weight       taps x input channels    output channels   output pixels

A tap is one position in the filter, and pixels are counted over the whole batch. The groups are the GEMM's batch.
Here an image is viewed as (group, batch, *axes, channel), and a weight as (group, output channel, *taps, input
channel). A large one is first repacked if its channels cannot be read in whole vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import implicit_gemm
from tritops.engines.gemm.implicit_matrix import Bound, ImplicitMatrices
from tritops.engines.layout import SMALL, ceil_div, power_of_two
from tritops.runtime.dtypes import HALVES
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

# Up to this many pairs of channels in a group, as in a depthwise convolution, `tl.dot` is nearly all padding.
MAX_SKINNY_PAIRS = 4


class Axis(NamedTuple):
    """Tap t of output pixel p reads the input at `p * stride + t * dilation - padding`."""

    stride: int
    padding: int
    dilation: int


class _Phase(NamedTuple):
    """The input pixels along an axis that the same taps reach, and the `Axis` by which those taps read the output."""

    pixels: range
    taps: range
    axis: Axis


def _phases(axis: Axis, size: int, taps: int) -> list[_Phase]:
    """The transpose of a strided convolution is an unstrided one for each phase, so no inserted zero is multiplied."""
    common, phases = gcd(axis.stride, axis.dilation), []
    for tap in range(min(taps, axis.stride // common)):
        shift, first = divmod(tap * axis.dilation - axis.padding, axis.stride)
        backwards = Axis(stride=1, padding=shift, dilation=-axis.dilation // common)
        phases.append(_Phase(range(first, size, axis.stride), range(tap, taps, axis.stride // common), backwards))
    return [phase for phase in phases if phase.pixels]


def _sliced(tensor: Tensor, slices: Sequence[range]) -> Tensor:
    """Part of each axis of an image, or of a weight."""
    strides = tensor.strides[2:-1]
    return tensor.view(
        (*tensor.shape[:2], *map(len, slices), tensor.shape[-1]),
        (*tensor.strides[:2], *(stride * part.step for stride, part in zip(strides, slices)), tensor.strides[-1]),
        sum(stride * part.start for stride, part in zip(strides, slices)),
    )


def _grouped(tensor: Tensor, groups: int, dim: int) -> Tensor:
    """This module's view of an image, whose groups PyTorch has in `dim` 1, or of a weight, which has them in 0."""
    shape = [size // groups if each == dim else size for each, size in enumerate(tensor.shape)]
    split = tensor.view((groups, *shape), (shape[dim] * tensor.strides[dim], *tensor.strides))
    return split.permute((0, 1, *range(3, split.ndim), 2))


def _pixel_matrix(image: Tensor) -> ImplicitMatrices:
    """A row for each pixel and a column for each channel."""
    return ImplicitMatrices(image, row_dims=image.ndim - 2)


def _weight_matrix(weight: Tensor) -> ImplicitMatrices:
    """A row for each tap and input channel, and a column for each output channel."""
    return ImplicitMatrices(weight, row_dims=1).t


def _broadcast_bias(bias: Tensor, image: Tensor) -> Tensor:
    [stride] = bias.strides
    return bias.view(image.shape, (stride * image.shape[-1], *[0] * (image.ndim - 2), stride))


def _is_vectorised(tensor: Tensor) -> bool:
    """Whether its channels can be read in whole vectors."""
    vector = min(VECTOR_BYTES // tensor.dtype.itemsize, power_of_two(tensor.shape[-1]))
    strides = [stride for size, stride in zip(tensor.shape, tensor.strides[:-1]) if size > 1]
    aligned = gcd(tensor.alignment // tensor.dtype.itemsize, tensor.shape[-1], *strides) >= vector
    return aligned and (tensor.strides[-1] == 1 or vector == 1)


class Convolution:
    """The three GEMMs of one convolution `y = conv(x, weight)`. The methods take their result first."""

    def __init__(
        self,
        plan: Builder,
        x: Tensor,
        weight: Tensor,
        y: Tensor,
        axes: Sequence[Axis],
        groups: int,
        channels_last: bool,
        tf32: bool,
    ) -> None:
        """The tensors give only their shapes and layouts. `channels_last` describes the results."""
        self._plan, self._axes, self._groups, self._channels_last, self._tf32 = plan, axes, groups, channels_last, tf32
        self._small = max(x.numel, weight.numel, y.numel) <= SMALL
        self._skinny = (
            not self._small and groups > 1 and weight.shape[0] // groups * weight.shape[1] <= MAX_SKINNY_PAIRS
        )
        # A 1x1 convolution is a plain GEMM, which can read along the pixels instead, in vectors of 8 bytes or more.
        plain = math.prod(weight.shape[2:]) == 1 and all(axis.stride == 1 and axis.padding == 0 for axis in axes)
        aligned = math.prod(x.shape[2:]) * x.dtype.itemsize % 8 == 0
        self._reads_along_pixels = plain and aligned and x.is_contiguous() and y.is_contiguous()
        self._images: dict[int, Tensor] = {}

    def _repacked(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """The tensor if it suits the kernel, else a copy in this memory order, with zeros to fill the last vector."""
        if self._small or self._reads_along_pixels:
            return tensor
        if tensor.is_contiguous(order) if self._skinny else _is_vectorised(tensor):
            return tensor
        plan, channels = self._plan, tensor.shape[-1]
        vector = 1 if self._skinny else min(VECTOR_BYTES // tensor.dtype.itemsize, power_of_two(channels))
        shape = (*tensor.shape[:-1], ceil_div(channels, vector) * vector)
        copy = plan.empty(shape, tensor.dtype, dense_strides(shape, order))
        if channels % vector:
            pointwise.fill(plan, copy, 0)
        pointwise.copy(plan, copy.narrow(tensor.ndim - 1, 0, channels), tensor)
        return copy

    def _image(self, tensor: Tensor) -> Tensor:
        """An image as the kernel reads it. If it needs repacking, both gradients read the same copy."""
        if tensor.register not in self._images:
            group, batch, *axes, channel = range(tensor.ndim + 1)
            channels_first = self._skinny and not self._channels_last
            order = (batch, group, channel, *axes) if channels_first else (batch, *axes, group, channel)
            self._images[tensor.register] = self._repacked(_grouped(tensor, self._groups, 1), order)
        return self._images[tensor.register]

    def _weight(self, weight: Tensor) -> Tensor:
        """A grouped weight as the kernel reads it. Where lanes run along the groups, those go innermost."""
        group, *others = range(weight.ndim)
        return self._repacked(weight, (*others, group) if self._skinny and self._channels_last else (group, *others))

    def _im2col(
        self, image: Tensor, pixels: Sequence[int], taps: Sequence[int], axes: Sequence[Axis]
    ) -> ImplicitMatrices:
        """A view of the image as (group, batch, *pixels, *taps, channel). The pixels are those of the other image."""
        rank, strides, bounds = len(axes), image.strides[2:-1], []
        shape = (*image.shape[:2], *pixels, *taps, image.shape[-1])
        for dim, (axis, pixel_count, tap_count, size) in enumerate(zip(axes, pixels, taps, image.shape[2:])):
            last_tap, last_pixel = (tap_count - 1) * axis.dilation, (pixel_count - 1) * axis.stride - axis.padding
            # Only an axis on which a tap can leave the image needs a bound. A phase's dilation is negative.
            if self._small or min(last_tap, 0) < axis.padding or last_pixel + max(last_tap, 0) >= size:
                bound_strides = [0] * len(shape)
                bound_strides[2 + dim], bound_strides[2 + rank + dim] = axis.stride, axis.dilation
                bounds.append(Bound(tuple(bound_strides), -axis.padding, size))
        pixel_strides = [stride * axis.stride for stride, axis in zip(strides, axes)]
        tap_strides = [stride * axis.dilation for stride, axis in zip(strides, axes)]
        offset = -sum(stride * axis.padding for stride, axis in zip(strides, axes))
        view = image.view(shape, (*image.strides[:2], *pixel_strides, *tap_strides, image.strides[-1]))
        return ImplicitMatrices(view, rank + 1, bounds, offset)

    def _gemm(
        self, result: ImplicitMatrices, a: ImplicitMatrices, b: ImplicitMatrices, bias: ImplicitMatrices | None = None
    ) -> None:
        implicit_gemm.product(self._plan, result, a, b, bias, small=self._small, skinny=self._skinny, tf32=self._tf32)

    def _convolve(
        self, result: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[Axis]
    ) -> None:
        im2col = self._im2col(image, result.shape[2:-1], weight.shape[2:-1], axes)
        bias_matrix = _pixel_matrix(_broadcast_bias(bias, result)) if bias else None
        self._gemm(_pixel_matrix(result), im2col, _weight_matrix(weight), bias_matrix)

    def forward(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        weight = self._weight(_grouped(weight, self._groups, 0))
        self._convolve(_grouped(y, self._groups, 1), self._image(x), weight, bias, self._axes)

    def transposed(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        """This is also the input's gradient. It takes one GEMM for each combination of the axes' phases."""
        result, image, weight = _grouped(x, self._groups, 1), self._image(y), _grouped(weight, self._groups, 0)
        group, output_channel, *tap_dims, input_channel = range(weight.ndim)
        swapped = weight.permute((group, input_channel, *tap_dims, output_channel))
        # Matrix units take halves in either order, so their vectors may as well run along the input channels.
        either_order = weight.dtype in HALVES and not self._skinny and image.shape[-1] == weight.shape[output_channel]
        if not (either_order and _is_vectorised(weight)):
            swapped = self._weight(swapped)
        by_axis = list(map(_phases, self._axes, result.shape[2:], weight.shape[2:]))
        reached = math.prod(sum(len(phase.pixels) for phase in phases) for phases in by_axis)
        if reached < math.prod(x.shape[2:]):  # No GEMM writes the pixels that no tap reaches.
            if bias:
                pointwise.copy(self._plan, result, _broadcast_bias(bias, result))
            else:
                pointwise.fill(self._plan, x, 0)
        for phases in itertools.product(*by_axis):
            pixels, taps, axes = zip(*phases)
            self._convolve(_sliced(result, pixels), image, _sliced(swapped, taps), bias, axes)

    def weight_gradient(self, grad_weight: Tensor, x: Tensor, grad_y: Tensor) -> None:
        """If repacking has padded an image's channels, the GEMM writes a padded gradient, which is then cropped."""
        result, image, grad = _grouped(grad_weight, self._groups, 0), self._image(x), self._image(grad_y)
        shape = (result.shape[0], grad.shape[-1], *result.shape[2:-1], image.shape[-1])
        padded = result if shape == result.shape else self._plan.empty(shape, result.dtype)
        im2col = self._im2col(image, grad.shape[2:-1], result.shape[2:-1], self._axes)
        self._gemm(_weight_matrix(padded), im2col.t, _pixel_matrix(grad))
        if padded is not result:
            pointwise.copy(self._plan, result, padded.view(result.shape, padded.strides))
