"""The one form in which a single call reaches the timer, whether it comes from an op's schema or from a suite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tritops.runtime.planning.specs import Shape

Call = partial  # A function with its arguments, which a peer can take apart again.

_aten = torch.ops.aten


def shape_label(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _nbytes(value: object) -> int:
    return sum(map(_nbytes, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)


def _argument_and_result_bytes(call: Call) -> int:
    """Each positional argument read once and each result written once."""
    read = list(call.args)
    if call.func in (_aten.adaptive_max_pool3d_backward, _aten.max_pool2d_with_indices_backward):
        del read[1]  # The forward's input gives only a shape.
    return _nbytes([*read, call()])


@dataclass(frozen=True)
class TimedCall:
    """`name`, `dtype` and `label` identify its row in a result file, so they must stay the same between releases."""

    name: str
    make: Callable[[], Call]  # Allocates the arguments, unless they exist already.
    dtype: torch.dtype | None = None
    shape: Shape = ()
    detail: str = ""  # What follows the shape in the label.
    bytes_moved: Callable[[Call], int] = _argument_and_result_bytes  # The least memory traffic. It runs the call once.

    @property
    def label(self) -> str:
        return shape_label(self.shape) + self.detail


def timed(name: str, call: Call) -> TimedCall:
    """For a call whose arguments exist already, and whose name says all."""
    return TimedCall(name, lambda: call)
