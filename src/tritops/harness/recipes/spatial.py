"""Border padding, patches, grid sampling, the rarer pools and filters, shuffles, and ops that create tensors."""

import math

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import Arguments, Run
from tritops.harness.recipes.layers import BY_RANK, IMAGES, INTERPOLATE, VOLUMES, image, rounded_coordinates, upsample
from tritops.runtime.dtypes import opmath

PATCHES = Shapes(((2, 3, 5, 5), (2, 16, 33, 33)), ((2, 8, 16, 16), (32, 64, 56, 56), (8, 3, 512, 512)))
SAMPLED = Shapes(((2, 3, 5, 5), (2, 4, 19, 27)), ((2, 8, 16, 16), (32, 3, 512, 512), (16, 128, 64, 64)))
TOKENS = Shapes(((2, 5, 5, 3), (3, 14, 14, 64)), ((2, 14, 14, 96), (128, 56, 56, 96), (64, 28, 28, 384)))
MATRICES = Shapes(((3, 5), (190, 201)), ((32, 128), (8192, 8192)))
POINTS = Shapes(((15,), (5001,)), ((1000,), (1 << 25,)))
VECTORS = Shapes(((5, 3), (3, 11001, 3)), ((1024, 3), (1 << 24, 3)))
aten = torch.ops.aten


def border_pad(make: Inputs) -> NamedArguments:
    pads = [2, 1] * (len(make.shape) - 2)
    return {"self": image(make), "padding": pads, "grad_output": image(make, *(size + 3 for size in make.shape[2:]))}


for _rank, _shapes in BY_RANK.items():
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        recipe(_name, shapes=_shapes, entries=("pad",))(border_pad)
        recipe(f"{_name}_backward", shapes=_shapes, entries=("pad",), unread=("self",))(border_pad)


@recipe("im2col", "col2im", shapes=PATCHES, entries=("nn.functional.unfold",))
def patches(make: Inputs) -> NamedArguments:
    """Overlapping windows that halve each side. The case's shape is the image's."""
    batch, channels, *sizes = make.shape
    columns = batch, 9 * channels, math.prod(math.ceil(size / 2) for size in sizes)
    window = {"kernel_size": [3, 3], "dilation": [1, 1], "padding": [1, 1], "stride": [2, 2], "output_size": sizes}
    return window | {"self": make.values(*make.shape if make.name == "im2col" else columns)}


@recipe("unfold_backward", transposes=False)
def frames(make: Inputs) -> NamedArguments:
    *rows, length = make.shape
    size = min(length, 4)
    grad = make.values(*rows, (length - size) // 2 + 1, size)
    return {"grad_in": grad, "input_sizes": list(make.shape), "dim": -1, "size": size, "step": 2}


def _exact_past_the_border(ours: Run, stock: Run) -> Run:
    """Where a bicubic point's four taps along an axis are one element, PyTorch has rounding errors in place of zero."""
    (_, source, grid, mode, padding, align_corners, *_), _ = stock.arguments
    if mode == 2 and padding:
        sizes = torch.tensor(source.shape[:1:-1], device=grid.device)
        x = (grid.to(opmath(grid.dtype)) + 1) * (sizes - int(align_corners)) / 2 - (0 if align_corners else 0.5)
        constant = (sizes == 1) | (((x < -1) | (x >= sizes)) & (padding == 1))
        stock.result[1].masked_fill_(constant & stock.result[1].isfinite(), 0)
    return stock


@recipe("grid_sampler_2d_backward", shapes=SAMPLED, entries=("grid_sample",), reconcile=_exact_past_the_border)
@recipe("grid_sampler_2d*", shapes=SAMPLED, entries=("grid_sample",))
@recipe("cudnn_grid_sampler*", shapes=SAMPLED, dtypes=(torch.float16, torch.float32), entries=("grid_sample",))
@recipe("grid_sampler_3d*", shapes=VOLUMES, entries=("grid_sample",))
def warp(make: Inputs) -> NamedArguments:
    """Each point lies within two elements of its own place, as in a field of motion."""
    batch, _, *sizes = make.shape
    lines = [torch.linspace(-1, 1, size, device=make.device) for size in sizes]
    grid = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1)
    grid = grid + make.uniform(-4, 4, batch, *grid.shape) / max(sizes)
    return {"grid": grid.to(make.dtype), "interpolation_mode": 0, "padding_mode": 0}


@recipe("max_pool3d_with_indices", shapes=VOLUMES, entries=("max_pool3d",))
@recipe("max_pool3d_with_indices_backward", shapes=VOLUMES, entries=("max_pool3d",), unread=("self",))
def volume_pool(make: Inputs) -> NamedArguments:
    x, window = image(make), {"kernel_size": [3] * 3, "stride": [2] * 3, "padding": [1] * 3, "dilation": [1] * 3}
    pooled, indices = aten.max_pool3d_with_indices(x, **window)
    return window | {"self": x, "grad_output": pooled, "indices": indices}


@recipe("max_unpool2d", shapes=IMAGES)
@recipe("max_unpool3d", shapes=VOLUMES)
def unpool(make: Inputs) -> NamedArguments:
    """The case's shape is the result's."""
    rank = len(make.shape) - 2
    pooled, indices = getattr(aten, f"max_pool{rank}d_with_indices")(image(make), [2] * rank)
    window = {"stride": [2] * rank, "padding": [0] * rank}
    return window | {"self": pooled, "indices": indices, "output_size": list(make.shape[2:])}


def fractional_pool(make: Inputs) -> NamedArguments:
    x, rank = make.values(*make.shape), len(make.shape) - 2
    sizes, samples = [max(2 * size // 3 - 1, 1) for size in x.shape[2:]], make.uniform(0, 0.99, *x.shape[:2], rank)
    window = {"kernel_size": [2] * rank, "output_size": sizes, "random_samples": samples.to(make.dtype)}
    pooled, indices = getattr(aten, f"fractional_max_pool{rank}d")(x, **window)
    return window | {"self": x, "grad_output": pooled, "indices": indices}


for _rank in (2, 3):
    _name = f"fractional_max_pool{_rank}d"
    recipe(_name, shapes=BY_RANK[_rank], dtypes=(torch.float32,))(fractional_pool)
    recipe(f"{_name}_backward", shapes=BY_RANK[_rank], unread=("self",))(fractional_pool)

recipe("upsample_bicubic2d*", shapes=IMAGES, entries=INTERPOLATE, slack=rounded_coordinates)(upsample)


@recipe("_upsample_bi*2d_aa*", shapes=IMAGES, dtypes=(torch.float32,), slack=rounded_coordinates)
def downsample(make: Inputs) -> NamedArguments:
    """The case's shape is the input's, and each side halves."""
    sizes = [math.ceil(size / 2) for size in make.shape[2:]]
    return {"self": image(make), "grad_output": image(make, *sizes), "output_size": sizes, "input_size": [*make.shape]}


# PyTorch has only the CPU's kernel.
add(
    "_upsample_lanczos2d_aa*",
    fit=downsample,
    shapes=IMAGES,
    dtypes=(torch.float32,),
    slack=rounded_coordinates,
    wrong_on_cuda=lambda arguments: True,
)
add("roll", shapes=TOKENS, fit=lambda make: {"shifts": [-3, -3], "dims": [1, 2]})
add("channel_shuffle", shapes=IMAGES, transposes=False, fit=lambda make: {"groups": math.gcd(make.shape[1], 6)})
add("linalg_cross", shapes=VECTORS, entries=("linalg.cross",), fit=lambda make: {"dim": -1})


def _options(make: Inputs) -> NamedArguments:
    return {"dtype": make.dtype, "device": torch.device(make.device)}


def _cancelled_ends(arguments: Arguments, result: Tensor) -> float:
    """A point near zero is an end less a multiple of the step, whose rounding depends on whether the two are fused."""
    (start, end, *_), _ = arguments
    return 2 * epsilon(result.dtype) * max(abs(start), abs(end))


@recipe("eye", shapes=MATRICES, overload="m", transposes=False)
@recipe("tri[lu]_indices", shapes=MATRICES, dtypes=(torch.int64,), transposes=False)
def matrix(make: Inputs) -> NamedArguments:
    rows, columns = make.shape
    return _options(make) | {"n": rows, "m": columns, "row": rows, "col": columns}


@recipe("linspace", shapes=POINTS, transposes=False, slack=_cancelled_ends)
@recipe("logspace", shapes=POINTS, transposes=False)
def points(make: Inputs) -> NamedArguments:
    return _options(make) | {"start": -1.5, "end": 3, "steps": math.prod(make.shape)}


@recipe(
    "range",
    shapes=Shapes(POINTS.checked, ((1000,), (1 << 23,))),
    dtypes=(torch.float32,),
    overload="step",
    slack=_cancelled_ends,
)
def closed_range(make: Inputs) -> NamedArguments:
    return _options(make) | {"start": 1, "end": math.prod(make.shape)}
