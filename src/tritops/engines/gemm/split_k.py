"""Split-K: when a GEMM has too few output tiles to fill the chip, several programs share each tile's sum along K.

Split s takes blocks s, s + splits, s + 2 * splits and so on, and writes its partial sum to a workspace in at least
fp32. A second launch adds the partial sums. No atomics are used, so the order of the additions is fixed.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from tritops.engines.gemm.epilogue import NO_EPILOGUE, Epilogue, apply_epilogue
from tritops.engines.language import Scalar, Tuple
from tritops.engines.layout import ceil_div
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

MIN_STEPS_TO_PAY = 8  # A shorter split does not pay for writing its partial sum and reading it again.
MIN_STEPS_TO_PIPELINE = 4  # A shorter split does not fill the pipeline.
WORKSPACE_STEPS = 10  # Writing a partial sum and reading it again takes about as long as this many steps.


def splits_to_fill(cores: int, tiles: int, k: int, block_k: int) -> int:
    """The rule of `matmul`: as many splits as leave each program a core to itself."""
    return max(min(cores // tiles, k // (block_k * MIN_STEPS_TO_PAY)), 1)


def splits_by_waves(wave: int, tiles: int, steps: int) -> int:
    """The rule of the implicit GEMM: the fastest of no split and those that fill up to three waves of programs.

    A `wave` is as many programs as the chip runs at once, and `steps` are the blocks along the whole of K.
    """

    def time(splits: int) -> int:
        return ceil_div(tiles * splits, wave) * (ceil_div(steps, splits) + WORKSPACE_STEPS * (splits > 1))

    return min((max(min(waves * wave // tiles, steps // MIN_STEPS_TO_PIPELINE), 1) for waves in range(4)), key=time)


@triton.jit
def steps_of_split(k_blocks: Scalar, split: Scalar, splits: Scalar, USES_DOT: tl.constexpr) -> Scalar:
    """The length of one split's loop along K.

    A loop over `tl.dot` always has a step, which may be wholly masked. If the compiler sees a path around the loop,
    ptxas may wait for each matrix instruction in turn.
    """
    steps = tl.cdiv(k_blocks - split, splits).to(tl.int32)
    if USES_DOT:
        steps = tl.maximum(steps, 1)
    return steps


@triton.jit
def start_of_step(step: Scalar, split: Scalar, splits: Scalar, BLOCK_K: tl.constexpr) -> Scalar:
    return (step * splits + split) * BLOCK_K


@triton.jit
def _finish(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    (total,) = state
    return (apply_epilogue(total, extras),)


def sum_along_k(
    plan: Builder, result: Tensor, inputs: Sequence[Tensor], dim: int, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    """Sum over `dim`, which the result lacks, and apply the epilogue, all in the reduce engine.

    The inputs are a workspace of partial sums, or two tensors to multiply first, as for a matrix and a vector.
    """
    term = reduce.product if len(inputs) == 2 else reduce.first
    addend = [epilogue.addend.unsqueeze(dim)] if epilogue.addend else []
    reduction = reduce.Reduction(combiners.SUM, opmath(result.dtype), _finish, term)
    reduce.apply(plan, reduction, [result.unsqueeze(dim)], inputs, [dim], [*epilogue.scalars, *addend])
