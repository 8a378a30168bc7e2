"""`grid_sample` for images and volumes, and its gradients.

On CUDA, PyTorch sends an image to cuDNN if it has at most 1,024 channels, is not bf16, and is sampled bilinearly with
zero padding and aligned corners. Those two ops are served as well.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritops.engines.layout import SMALL
from tritops.engines.pooling import grid_sample
from tritops.engines.pooling.grid_sample import Mode
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Shape, Tensor
from tritops.runtime.registry import op

TAPS = (2, 1, 4)  # For ATen's numbers of the bilinear, nearest and bicubic modes.
CUDNN_MODE = (0, 0, True)
FEW_CHANNELS = 4  # On images with no more, ours is the quicker.
MAX_SIDE = 1 << 24  # Up to here fp32 holds a coordinate exactly.


def _mode(rank: int, interpolation: int, padding: int, align_corners: bool) -> Mode:
    require(0 <= interpolation < (3 if rank == 2 else 2) and 0 <= padding < 3)
    return Mode(TAPS[interpolation], int(padding), int(align_corners))


def _result_shape(rank: int, x: Tensor, grid: Tensor) -> Shape:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(grid.dtype is x.dtype and x.ndim == grid.ndim == rank + 2)
    require(grid.shape[0] == x.shape[0] and grid.shape[-1] == rank)
    require(x.numel and grid.numel, "empty")
    require(all(size <= MAX_SIDE for size in x.shape[2:]), "axis too long")
    return *x.shape[:2], *grid.shape[1:-1]


def sample(rank: int, plan: Builder, x: Tensor, grid: Tensor, interpolation: int, padding: int, align: bool) -> Tensor:
    result = plan.output(_result_shape(rank, x, grid), x.dtype)
    return grid_sample.apply(plan, result, x, grid, _mode(rank, interpolation, padding, align))


def sample_backward(
    rank: int,
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    interpolation: int,
    padding: int,
    align: bool,
    output_mask: list[bool],
) -> tuple[Tensor | None, Tensor]:
    """As in ATen, the grid's gradient is returned whatever the mask says."""
    require(grad.shape == _result_shape(rank, x, grid) and grad.dtype is x.dtype and len(output_mask) == 2)
    require(not (plan.flags.deterministic and output_mask[0]), "no deterministic kernel")
    grad_x = plan.output(x.shape, x.dtype) if output_mask[0] else None
    grad_grid = plan.output(grid.shape, x.dtype)
    grid_sample.backward(plan, grad_x, grad_grid, grad, x, grid, _mode(rank, interpolation, padding, align))
    return grad_x, grad_grid


def native_backward(
    rank: int, plan: Builder, grad: Tensor, x: Tensor, grid: Tensor, *settings: Any
) -> tuple[Tensor | None, Tensor]:
    """With a thread for each point, our kernel is much like ATen's, which is then the quicker on most calls."""
    grad_x, grad_grid = sample_backward(rank, plan, grad, x, grid, *settings)
    if grad.numel > SMALL and not (grad_x and grid_sample.interleaves(x, grid, _mode(rank, *settings[:3]))):
        is_alike = grid_sample.threads_per_point(plan, x, grid) == 1
        plan.slower_if(is_alike and (rank == 3 or x.shape[1] > FEW_CHANNELS), "many points in planes")
    return grad_x, grad_grid


for _rank in (2, 3):
    op(f"grid_sampler_{_rank}d")(functools.partial(sample, _rank))
    op(f"grid_sampler_{_rank}d_backward")(functools.partial(native_backward, _rank))


@op("cudnn_grid_sampler")
def cudnn_sample(plan: Builder, x: Tensor, grid: Tensor) -> Tensor:
    require(x.dtype is not torch.bfloat16, "unsupported dtype")
    return sample(2, plan, x, grid, *CUDNN_MODE)


@op("cudnn_grid_sampler_backward")
def cudnn_sample_backward(plan: Builder, x: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    require(x.dtype is not torch.bfloat16, "unsupported dtype")
    return sample_backward(2, plan, grad, x, grid, *CUDNN_MODE, [True, True])
