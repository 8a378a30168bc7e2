"""The gradient of an adaptive max pool whose windows divide the volume evenly, so that an element has only one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton.language as tl

from tritops.engines.language import Pointer, Scalar, Tuple, kernel, program, unravel
from tritops.engines.layout import ceil_div, needs_wide, power_of_two
from tritops.engines.windows import Axis
from tritops.runtime.builder import Builder
from tritops.runtime.errors import require
from tritops.runtime.registry import Planner
from tritops.runtime.specs import Tensor


@kernel
def even_pool_gather(
    turn: Scalar,
    result: Pointer,
    grad: Pointer,
    indices: Pointer,
    sizes: Tuple,
    window: Tuple,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes part of one plane. An element gets its window's gradient if it was chosen, and zero if not."""
    depth, height, width = sizes
    part, d, volume = unravel(program(turn), (tl.cdiv(height * width, BLOCK), depth))
    in_plane = part * BLOCK + tl.arange(0, BLOCK)
    mask, element = in_plane < height * width, d * height * width + in_plane
    layer = volume * (depth // window[0]) + d // window[0]
    row = layer * (height // window[1]) + in_plane // width // window[1]
    owner = row * (width // window[2]) + in_plane % width // window[2]
    chosen = mask & (tl.load(indices + owner, mask, other=-1).to(tl.int32) == element)
    tl.store(result + volume * depth * height * width + element, tl.load(grad + owner, chosen, other=0), mask)


def _launch(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, axes: Sequence[Axis]) -> None:
    require(all(axis.size % axis.windows == 0 for axis in axes), "uneven windows")
    require(all(x.is_contiguous() for x in (result, grad, indices)) and not needs_wide(result), "not contiguous")
    area = axes[1].size * axes[2].size
    warps = min(power_of_two(ceil_div(area, 2 * plan.device.lanes)), 4)  # A small plane would leave more warps idle.
    block = plan.device.block(warps, 2)
    arguments = result, grad, indices, [axis.size for axis in axes], [axis.size // axis.windows for axis in axes]
    plan.launch(even_pool_gather, result.numel // area * ceil_div(area, block), *arguments, warps=warps, BLOCK=block)


def specialist(generic: Planner, plan: Builder, *arguments: Any) -> Tensor:
    return generic(plan, *arguments, gradient=_launch)
