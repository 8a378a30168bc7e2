"""What a planner sees of a call's arguments: layouts and classes of numbers, never addresses or values."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tritops.runtime.dtypes import FLOATS, LIMITS
from tritops.runtime.planning.sizes import gcd

VECTOR_BYTES = 16  # The widest memory access of one thread, and so the alignment that a signature records.

Shape = tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


@dataclass(slots=True, eq=False)
class Tensor:
    """A strided view of one of the call's tensors, or of one that the plan allocates."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    register: int  # Position among the call's tensors, followed by the plan's allocations.
    aligned: bool = True  # Whether the register's address is a multiple of VECTOR_BYTES.
    offset: int = 0  # Elements from the register's address to this view.
    alias_group: int | None = None  # Equal among arguments that cover the same memory, when one of them is written.
    # PyTorch's lazy bits, which only the planners of `COPIES` meet. A view of the tensor is of its bare memory.
    negated: bool = False
    conjugated: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to just past the last, gaps included."""
        extent = 1
        for size, stride in zip(self.shape, self.strides):
            extent += (size - 1) * stride
        return 0 if 0 in self.shape else extent

    @property
    def alignment(self) -> int:
        """A power of two that divides the address, in bytes."""
        itemsize = self.dtype.itemsize
        return gcd(self.offset * itemsize, VECTOR_BYTES) if self.aligned else itemsize

    def is_contiguous(self, order: Sequence[int] | None = None) -> bool:
        step = 1
        for dim in reversed(range(len(self.shape)) if order is None else order):
            if self.shape[dim] != 1 and self.strides[dim] != step:
                return 0 in self.shape
            step *= self.shape[dim]
        return True

    def order(self) -> list[int]:
        """The dimensions from outermost to innermost in memory."""
        return sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)

    def is_dense(self) -> bool:
        """Whether some permutation of the dimensions is contiguous."""
        return self.is_contiguous() or self.is_contiguous(self.order())

    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += (size - 1) * stride
        return False

    def view(self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0) -> Tensor:
        strides = dense_strides(shape) if strides is None else tuple(strides)
        return Tensor(
            self.dtype, tuple(shape), strides, self.register, self.aligned, self.offset + offset, self.alias_group
        )

    def permute(self, order: Sequence[int]) -> Tensor:
        return self.view([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def transposed(self) -> Tensor:
        """With the last two dimensions swapped. A vector stays as it is."""
        return self.permute((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)) if self.ndim > 1 else self

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.view(shape, self.strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> Tensor:
        return self.view((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def unbind(self) -> list[Tensor]:
        return [self.view(self.shape[1:], self.strides[1:], k * self.strides[0]) for k in range(self.shape[0])]

    def broadcast_strides(self, shape: Shape) -> Shape:
        if self.shape == shape:
            return self.strides
        missing = len(shape) - len(self.shape)
        kept = [stride if size == full else 0 for size, stride, full in zip(self.shape, self.strides, shape[missing:])]
        return (0,) * missing + tuple(kept)


# The values that planners compare numbers with: exponents with a formula of their own, and each dtype's range.
LANDMARKS = tuple(
    sorted(
        {-math.inf, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, math.inf}
        | {float(limit) for limits in LIMITS.values() for limit in limits}
    )
)
NAN_PLACE = 2 * len(LANDMARKS)


def place_of(value: float) -> int:
    """Where a value lies among the landmarks: odd on one, even between two."""
    if value != value:
        return NAN_PLACE
    index = bisect.bisect_left(LANDMARKS, value)
    return 2 * index + (LANDMARKS[index] == value)


_PLACES = {landmark: place_of(landmark) for landmark in LANDMARKS}


@dataclass(slots=True, eq=False)
class Number:
    """A Python scalar, or a 0-dim tensor on the host. One plan serves all values between two landmarks."""

    kind: type  # bool, int or float
    place: int
    register: int  # Position among the call's numbers.
    dtype: torch.dtype | None = None  # Set for a host tensor, which outranks a Python scalar in type promotion.

    def equals(self, landmark: float) -> bool:
        return self.place == _PLACES[landmark]

    def within(self, low: float, high: float) -> bool:
        """Whether the value lies in the closed range between two landmarks."""
        return _PLACES[low] <= self.place <= _PLACES[high]

    @property
    def is_nan(self) -> bool:
        return self.place == NAN_PLACE

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch converts the value to `dtype` without an overflow error."""
        if dtype is torch.bool:
            return True
        if dtype in FLOATS and (self.is_nan or self.equals(math.inf) or self.equals(-math.inf)):
            return True
        low, high = LIMITS[dtype]
        if dtype is torch.int64 and self.kind is float and self.equals(float(high)):
            return False  # The float nearest to the limit lies just past it.
        return self.within(float(low), float(high))


@dataclass(slots=True, eq=False)
class ComplexNumber:
    """A complex Python scalar, or a complex 0-dim tensor on the host."""

    real: Number
    imag: Number
