"""Average pools, interpolation, padding, group and weight norm, and the losses that are formulas."""

import math

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import Arguments, Run
from tritops.runtime.dtypes import opmath

# All ranks share a kernel, so only images are checked at a large size.
SIGNALS = Shapes(((2, 3, 9),), ((2, 8, 64), (32, 256, 2048), (8, 64, 16000)))
IMAGES = Shapes(((2, 3, 5, 5), (3, 16, 27, 27)), ((2, 8, 16, 16), (32, 128, 64, 64), (64, 256, 28, 28)))
VOLUMES = Shapes(((2, 3, 3, 4, 4),), ((2, 4, 8, 8, 8), (4, 32, 32, 48, 48), (4, 64, 16, 28, 28)))
CHANNELS_LAST = {IMAGES.checked[-1], IMAGES.timed[-1]}  # So that both layouts are checked and timed.
BY_RANK = {1: SIGNALS, 2: IMAGES, 3: VOLUMES}
FEATURES = Shapes(IMAGES.checked, ((2, 64, 8, 8), (16, 320, 64, 64), (64, 1024, 14, 14)))
WEIGHTS = Shapes(((4, 3, 5), (72, 64, 8)), ((64, 64, 3), (1024, 1024, 5), (8192, 4096)))
INTERPOLATE = ("nn.functional.interpolate",)


def image(make: Inputs, *sizes: int) -> Tensor:
    """The case's batch and channels, with its own sizes or with these."""
    x = make.values(*make.shape[:2], *sizes or make.shape[2:])
    return x.contiguous(memory_format=torch.channels_last) if make.shape in CHANNELS_LAST else x


def average_pool(make: Inputs) -> NamedArguments:
    """Overlapping windows that halve each side, or adaptive ones that quarter it."""
    rank, adaptive = len(make.shape) - 2, "adaptive" in make.name
    sizes = [math.ceil(size / (4 if adaptive else 2)) for size in make.shape[2:]]
    window = {"kernel_size": [3] * rank, "stride": [2] * rank, "padding": [1] * rank, "divisor_override": None}
    return window | {"self": image(make), "output_size": sizes, "grad_output": image(make, *sizes)}


def upsample(make: Inputs) -> NamedArguments:
    """The case's shape is the result's, and each side doubles."""
    sizes = [math.ceil(size / 2) for size in make.shape[2:]]
    tensors = {"self": image(make, *sizes), "grad_output": image(make)}
    return tensors | {"output_size": list(make.shape[2:]), "input_size": [*make.shape[:2], *sizes]}


def rounded_coordinates(arguments: Arguments, result: Tensor) -> Tensor:
    """A weight is a source coordinate's fraction, whose rounding depends on whether a multiply-add is fused."""
    (source, *_), _ = arguments
    source = source.to(result.device, opmath(result.dtype)).nan_to_num(0, 0, 0).abs()
    largest = source.amax(tuple(range(2, source.ndim)), keepdim=True)
    return 2 * epsilon(result.dtype) * max(source.shape[2:]) * largest


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _nearest = f"upsample_nearest{_rank}d*", f"_upsample_nearest_exact{_rank}d*"
    recipe(*_nearest, shapes=BY_RANK[_rank], entries=INTERPOLATE)(upsample)
    recipe(f"upsample_{_linear}{_rank}d*", shapes=BY_RANK[_rank], entries=INTERPOLATE, slack=rounded_coordinates)(
        upsample
    )
for _rank in (2, 3):
    _pools = f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d"
    recipe(*_pools, shapes=BY_RANK[_rank])(average_pool)
    recipe(*[f"{name}_backward" for name in _pools], shapes=BY_RANK[_rank], unread=("self",))(average_pool)


def _as_if_contiguous(ours: Run, stock: Run) -> Run:
    """With channels last, CUDA's gradient forgets the padding. It is replaced by the fp64 result."""
    (grad, x, *window), options = stock.arguments
    if x.is_cpu or x.is_contiguous():
        return stock
    options = {name: value for name, value in options.items() if name != "grad_input"}
    stock.result.data.copy_(
        torch.ops.aten.avg_pool2d_backward(grad.double(), x.double().contiguous(), *window, **options)
    )
    return stock._replace()


def _rounded_window_sums(arguments: Arguments, result: Tensor) -> Tensor:
    """The error of a sum of a few windows' gradients, which the fp64 replacement above cannot show."""
    (grad, x, *window), options = arguments
    options = {name: value for name, value in options.items() if name != "grad_input"}
    grad, x = (tensor.to(result.device, opmath(x.dtype)).contiguous() for tensor in (grad, x))
    return 4 * epsilon(result.dtype) * torch.ops.aten.avg_pool2d_backward(grad.abs(), x, *window, **options).abs()


recipe("avg_pool2d_backward", shapes=IMAGES, unread=("self",), reconcile=_as_if_contiguous, slack=_rounded_window_sums)(
    average_pool
)


def _with_unrounded_indices(ours: Run, stock: Run) -> Run:
    """The CPU's kernel in torch 2.9 rounds each index to the input's dtype. They are replaced by those for fp32."""
    (x, output_size), _ = stock.arguments
    if not x.is_cpu or x.dtype is opmath(x.dtype):
        return stock
    _, indices = stock.result
    indices.data.copy_(torch.ops.aten.adaptive_max_pool2d(x.float(), output_size)[1])
    return stock


@recipe("adaptive_max_pool2d", shapes=IMAGES, reconcile=_with_unrounded_indices)
@recipe("adaptive_max_pool2d_backward", shapes=IMAGES, unread=("self",))
def adaptive_max_pool(make: Inputs) -> NamedArguments:
    given = average_pool(make)
    _, indices = torch.ops.aten.adaptive_max_pool2d(given["self"], given["output_size"])
    return given | {"indices": indices}


@recipe("constant_pad_nd", shapes=IMAGES)
def pad(make: Inputs) -> NamedArguments:
    return {"self": image(make), "pad": [1, 1, 1, 1]}


@recipe("native_group_norm*", shapes=FEATURES, entries=("nn.functional.group_norm",))
def group_norm(make: Inputs) -> NamedArguments:
    batch, channels, *sizes = make.shape
    groups = math.gcd(channels // 2, 32)
    statistics = {"mean": make.values(batch, groups), "rstd": make.positive(batch, groups)}
    parameters = {name: make.values(channels) for name in ("weight", "bias")}
    return {"N": batch, "C": channels, "HxW": math.prod(sizes), "group": groups, **statistics, **parameters}


def _takes_an_fp32_root(arguments: Arguments) -> bool:
    """CUDA's forward calls `sqrtf` even in fp64."""
    (v, *_), _ = arguments
    return v.dtype is torch.float64


@recipe("_weight_norm_interface", shapes=WEIGHTS, wrong_on_cuda=_takes_an_fp32_root)
@recipe("_weight_norm_interface_backward", shapes=WEIGHTS)
def weight_norm(make: Inputs) -> NamedArguments:
    slices = make.shape[0], *[1] * (len(make.shape) - 1)
    lengths = {name: make.terms(*slices) for name in ("g", "saved_g")}
    return {**lengths, "saved_norms": make.positive(*slices, dtype=opmath(make.dtype)) + 8, "dim": 0}


@recipe("mse_loss*", "binary_cross_entropy*", "huber_loss*", "smooth_l1_loss*")
def mean_loss(make: Inputs) -> NamedArguments:
    return {"grad_output": make.single(math.sqrt(math.prod(make.shape)), make.dtype), "reduction": 1}
