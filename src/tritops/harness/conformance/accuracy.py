"""How far rounding may take a floating-point result from the right one, element by element.

No tolerance is absolute. An element is right if it is within a few units in its own last place of PyTorch's. Else it
may be as far from the fp64 result as the sum of those units, a multiple of PyTorch's own error in that element, and the
change that rounding the arguments would make to it, which is large where terms cancel. The last two are measured on
calls with slightly different arguments, since in any one call they may vanish by luck.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP32_UNITS = 8  # A formula chains a few functions, each up to two units off. A half result is rounded once, from fp32.
STOCK_ERRORS = 4  # An error like PyTorch's exceeds this many times the worst of 32 of those once in 10^9 elements.
# PyTorch's own error in fp64 cannot be measured. This allows for it, and is 8,000 times finer than fp32.
FP64_EPSILON = 2.0**-36


class Neighbour(NamedTuple):
    """PyTorch's results for arguments that were each scaled by a separate random factor within `step` of 1."""

    stock: Sequence[Tensor]
    exact: Sequence[Tensor]
    step: float


@dataclass(frozen=True)
class Rounding:
    """What rounding can do to one call."""

    neighbours: Callable[[], Iterable[Neighbour]] = tuple
    units: float = 0  # The results may be those of arguments that are this many times `epsilon` off.
    slack: Callable[[Tensor], Tensor | float] | None = None  # A further error, given one of PyTorch's results.
    rounds_complex: bool = False  # Each part of a complex result is then judged as a real one. Else it must be exact.


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj().resolve_neg()) if x.is_complex() else x


def epsilon(dtype: torch.dtype) -> float:
    """The relative precision in which a result of this dtype is computed."""
    return FP64_EPSILON if dtype is torch.float64 else torch.finfo(torch.float32).eps


def _last_place_units(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The error that a result of this dtype may always have. Subnormal numbers are spaced as the least normal ones."""
    info = torch.finfo(dtype)
    return x.abs().clamp(info.tiny, info.max) * max(info.eps, FP32_UNITS * epsilon(dtype))


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def fetch(answers: Sequence[Tensor]) -> list[bool]:
    """Read boolean tensors with one wait for the device, however many there are."""
    pending = [answer for answer in answers if not answer.is_cpu]
    fetched = iter(torch.stack([answer.to(pending[0].device) for answer in pending]).tolist() if pending else ())
    return [bool(answer) if answer.is_cpu else next(fetched) for answer in answers]


def _near(ours: Tensor, stock: Tensor) -> Tensor:
    dtype, wide = ours.dtype, torch.float64 if ours.dtype is torch.float64 else torch.float32
    ours, stock = ours.to(wide), stock.to(wide)
    return _same(ours, stock) | ((ours - stock).abs() <= _last_place_units(stock, dtype))


class _Outliers:
    """The elements of one result that are not near PyTorch's, with the tolerance that each has earned so far."""

    def __init__(self, ours: Tensor, stock: Tensor, near: Tensor, exact: Tensor | None, rounding: Rounding) -> None:
        exact = stock if exact is None or exact.shape != stock.shape else exact
        self._dtype, self._shape, self._units = ours.dtype, ours.shape, rounding.units
        # Results without an fp64 reference may lie on a device that lacks fp64.
        self._positions = (~near).flatten().nonzero()[:, 0].to(exact.device if exact.dtype is torch.float64 else "cpu")
        self._ours, self._stock, self._exact = map(self._pick, (ours, stock, exact))
        self._error = (self._ours - self._exact).abs().where(~_same(self._ours, self._exact.to(ours.dtype)), 0)
        self._base_tolerance = _finite(_last_place_units(self._exact, ours.dtype))
        if rounding.slack:
            self._base_tolerance += _finite(self._pick(torch.as_tensor(rounding.slack(stock)).expand(ours.shape)))
        self._stock_error, self._sensitivity = (
            self._error_of_stock(self._stock, self._exact),
            torch.zeros_like(self._error),
        )
        self._previous: Tensor | None = None

    def _pick(self, x: Tensor) -> Tensor:
        return x.to(self._positions.device).flatten()[self._positions].double()

    def _error_of_stock(self, stock: Tensor, exact: Tensor) -> Tensor:
        """Less the last rounding, which is allowed for already, and which is larger where a neighbour's result is."""
        return _finite((stock - exact).abs() - exact.abs() * torch.finfo(self._dtype).eps / 2).clamp(min=0)

    def widen_tolerance(self, stock: Tensor, exact: Tensor, step: float) -> None:
        """Neighbours are compared with each other, since the call itself may lie on a jump, as `floor(3.0)` does."""
        if stock.shape == exact.shape == self._shape:
            stock, exact = self._pick(stock), self._pick(exact)
            self._stock_error = self._stock_error.maximum(self._error_of_stock(stock, exact))
            if self._previous is not None:
                self._sensitivity = self._sensitivity.maximum(_finite(exact - self._previous).abs() / step)
            self._previous = exact

    def _allowed(self) -> Tensor:
        return (
            self._base_tolerance
            + STOCK_ERRORS * self._stock_error
            + self._units * epsilon(self._dtype) * self._sensitivity
        )

    def right(self) -> Tensor:
        return self._error <= self._allowed()

    def __str__(self) -> str:
        wrong, allowed = ~self.right(), self._allowed()
        worst = int((self._error / allowed).nan_to_num(torch.inf).where(wrong, -1).argmax())
        index = tuple(map(int, torch.unravel_index(self._positions[worst].cpu(), self._shape or (1,))))
        ours, stock, exact, limit = (float(x[worst]) for x in (self._ours, self._stock, self._exact, allowed))
        return (
            f"Tensor-likes are not close!\nMismatched elements: {int(wrong.sum())} / {self._shape.numel()}\n"
            f"Worst at {index}: {ours:.9g}, where PyTorch has {stock:.9g} and {exact:.9g} +- {limit:.2g} is right"
        )


def _unsettled(outliers: dict[int, _Outliers]) -> dict[int, _Outliers]:
    settled = fetch([elements.right().all() for elements in outliers.values()])
    return {index: elements for (index, elements), right in zip(outliers.items(), settled) if not right}


def faults(
    pairs: dict[int, tuple[Tensor, Tensor]], exact: Callable[[int], Tensor | None], rounding: Rounding
) -> Iterator[tuple[int, str]]:
    """What is wrong with our tensor of each pair. The keys are positions among the exact and the neighbours' results.

    A neighbour only ever widens a tolerance, so no more neighbours are run once every element has passed.
    """
    near = {index: _near(*pair) for index, pair in pairs.items()}
    far = [index for index, all_near in zip(near, fetch([mask.all() for mask in near.values()])) if not all_near]
    outliers = _unsettled({index: _Outliers(*pairs[index], near[index], exact(index), rounding) for index in far})
    for neighbour in rounding.neighbours() if outliers else ():
        for index, elements in outliers.items():
            elements.widen_tolerance(neighbour.stock[index], neighbour.exact[index], neighbour.step)
        if not (outliers := _unsettled(outliers)):
            break
    return ((index, str(elements)) for index, elements in outliers.items())
