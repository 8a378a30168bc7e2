"""What follows a GEMM's sum along K: `alpha * (a @ b) + beta * addend`."""

from __future__ import annotations

from typing import NamedTuple

import triton

from tritops.engines.language import Tile, Tuple
from tritops.runtime.planning.builder import Argument
from tritops.runtime.planning.specs import Tensor


class Epilogue(NamedTuple):
    """It has no operands, alpha alone, or all three. The addend has the result's shape."""

    alpha: Argument | None = None
    beta: Argument | None = None
    addend: Tensor | None = None

    @property
    def scalars(self) -> list[Argument]:
        return [scalar for scalar in (self.alpha, self.beta) if scalar]


NO_EPILOGUE = Epilogue()


@triton.jit
def apply_epilogue(accumulator: Tile, operands: Tuple) -> Tile:
    """The operands are those that the `Epilogue` has, with a loaded tile for the addend."""
    if len(operands) == 0:
        result = accumulator
    elif len(operands) == 1:
        (alpha,) = operands
        result = accumulator * alpha
    else:
        alpha, beta, addend = operands
        result = accumulator * alpha + beta * addend
    return result
