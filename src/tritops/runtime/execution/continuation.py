"""Ops whose results have a shape that depends on the data, which no single plan can allocate.

Such an op's planner checks the arguments, hands back as any other does, and plans what comes before the shape is known.
It returns a list of tensors. The op's `continuation(steps, tensors, *arguments)` is ordinary Python on real tensors: it
reads a size from the device, makes the results and runs further plans. Until it writes to an argument it may still hand
back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tritops.runtime.errors import HandBack, require
from tritops.runtime.execution.executor import Executor
from tritops.runtime.planning import signature
from tritops.runtime.planning.specs import Shape, dense_strides
from tritops.runtime.registry import Op


@dataclass(slots=True)
class Steps:
    """The rest of one call. Its plans are not counted and cannot be excluded."""

    executor: Executor
    device: torch.device
    outs: list[torch.Tensor]  # The `out=` arguments that are yet to be taken.
    natively: Callable[..., Any] | None = None  # A quicker `run`, which may decline.

    def run(self, step: Op, *arguments: object) -> Any:
        if self.natively:
            with contextlib.suppress(HandBack):
                return self.natively(step, *arguments)
        call = signature.encode(step, arguments, self.device.type)
        entry = self.executor.lookup(step, call)
        require(entry.plan.served, "a later step is not supported")
        return self.executor.run(entry, call)

    def output(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> torch.Tensor:
        """The op's next result: a new tensor, or the caller's `out=` if it is empty or laid out as a new one is."""
        strides = dense_strides(shape) if strides is None else strides
        if not self.outs:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        out = self.outs.pop(0)
        require(out.dtype == dtype and (out.shape == shape or not out.numel()), "out= has another shape or dtype")
        if out.shape != shape:
            out.resize_(shape).as_strided_(shape, strides)
        require(all(size < 2 or a == b for size, a, b in zip(shape, strides, out.stride())), "out= has another layout")
        return out


def start_of(result: torch.Tensor) -> torch.Tensor:
    """Stands for a result in a step's arguments, where its shape would ask for a new plan at every size."""
    return result.as_strided((1,), (1,))
