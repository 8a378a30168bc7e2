"""The gradient of an adaptive max pool whose windows divide the volume evenly, so that an element has only one."""

from __future__ import annotations

from collections.abc import Sequence

import triton.language as tl

from tritops.engines.language import Pointer, Scalar, kernel, program_id, unravel
from tritops.engines.layout import ceil_div, needs_wide, power_of_two
from tritops.engines.pooling.max_pool import Axis
from tritops.engines.pooling.volumes import DHW
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import Planner


@kernel
def even_pool_gather(
    pid: Scalar, result: Pointer, grad: Pointer, indices: Pointer, sizes: DHW, kernel_size: DHW, BLOCK: tl.constexpr
) -> None:
    """A program writes one block of the result at one depth of one channel. Each element reads its window's index.

    It gets the window's gradient if it was chosen, and zero if not. `channel` counts through all batches.
    """
    depth, height, width = sizes
    block, d, channel = unravel(program_id(pid), (tl.cdiv(height * width, BLOCK), depth))
    in_area = block * BLOCK + tl.arange(0, BLOCK)
    mask, in_channel = in_area < height * width, d * height * width + in_area
    window_slice = channel * (depth // kernel_size.depth) + d // kernel_size.depth
    window_row = window_slice * (height // kernel_size.height) + in_area // width // kernel_size.height
    window = window_row * (width // kernel_size.width) + in_area % width // kernel_size.width
    chosen = mask & (tl.load(indices + window, mask, other=-1).to(tl.int32) == in_channel)
    tl.store(result + channel * depth * height * width + in_channel, tl.load(grad + window, chosen, other=0), mask)


def _launch(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, axes: Sequence[Axis]) -> None:
    require(all(axis.size % axis.windows == 0 for axis in axes), "uneven windows")
    require(all(x.is_contiguous() for x in (result, grad, indices)) and not needs_wide(result), "not contiguous")
    sizes = DHW._make(axis.size for axis in axes)
    area = sizes.height * sizes.width
    warps = min(power_of_two(ceil_div(area, 2 * plan.device.lanes)), 4)  # A small area would leave more warps idle.
    block = plan.device.block(warps, 2)
    arguments = result, grad, indices, sizes, DHW._make(axis.size // axis.windows for axis in axes)
    plan.launch(even_pool_gather, result.numel // area * ceil_div(area, block), *arguments, warps=warps, BLOCK=block)


def specialist(generic: Planner, plan: Builder, *arguments: Tensor) -> Tensor:
    return generic(plan, *arguments, gradient=_launch)
