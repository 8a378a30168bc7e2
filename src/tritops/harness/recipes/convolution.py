"""Convolutions. A shape is batch, input and output channels, groups, taps, stride, layout, and the size of each axis.

The layout is 1 for contiguous and 2 for channels last. The padding is half the taps, and there is no bias.
"""

import torch

from tritops.engines.gemm.implicit_gemm import MIN_TF32_WORK
from tritops.engines.layout import channels_last
from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments
from tritops.harness.recipes.products import allows_tf32
from tritops.runtime import torch_private

CONTIGUOUS, CHANNELS_LAST = 1, 2
LAYERS = Shapes(
    (
        (2, 3, 5, 1, 3, 2, CONTIGUOUS, 9),
        (2, 64, 64, 64, 3, 1, CHANNELS_LAST, 17, 17),
        (2, 64, 32, 1, 2, 2, CHANNELS_LAST, 17, 17),
    ),
    (
        (1, 64, 64, 1, 3, 1, CHANNELS_LAST, 56, 56),
        (128, 256, 256, 1, 3, 1, CHANNELS_LAST, 14, 14),  # This and the next five are ResNet-50's.
        (128, 64, 64, 1, 3, 1, CHANNELS_LAST, 56, 56),
        (128, 256, 1024, 1, 1, 1, CHANNELS_LAST, 14, 14),
        (128, 128, 128, 1, 3, 2, CHANNELS_LAST, 56, 56),
        (128, 3, 64, 1, 7, 2, CHANNELS_LAST, 224, 224),
        (128, 128, 128, 1, 3, 1, CONTIGUOUS, 28, 28),
        (128, 144, 144, 144, 3, 1, CHANNELS_LAST, 56, 56),  # MobileNetV2
        (16, 768, 768, 1, 3, 2, CONTIGUOUS, 3000),  # Whisper
    ),
)
# Two samples of conv_transpose3d would take the interpreter longer than all of these.
ENTRIES = tuple(f"nn.functional.conv{kind}" for kind in ("1d", "2d", "3d", "_transpose1d", "_transpose2d"))


def _may_use_tf32(arguments: Arguments) -> bool:
    """Padded channels and taps can make the kernel's work several times that of the sums."""
    args, _ = arguments
    *images, weight = args[:3] if isinstance(args[-1], list | tuple) else args[:2]  # The backward ends with a mask.
    positions = max(image.numel() // max(image.shape[1], 1) for image in images)
    is_large = 16 * positions * weight.numel() >= MIN_TF32_WORK
    stride, output_padding = (args[len(images) + 2 + place] for place in (0, 4))
    spills = any(extra >= step for extra, step in zip(output_padding * weight.ndim, stride * weight.ndim))
    flag = "conv" if torch_private.cudnn_is_enabled() and not spills else "matmul"  # As in ops/nn/convolution.py.
    return is_large and weight.dtype is torch.float32 and torch_private.allows_tf32(flag)


@recipe("convolution", "convolution_backward", shapes=LAYERS, entries=ENTRIES, tf32=_may_use_tf32)
def layer(make: Inputs) -> NamedArguments:
    batch, inputs, outputs, groups, taps, stride, layout, *sizes = make.shape
    rank, padding = len(sizes), taps // 2
    order = channels_last(rank + 2) if layout == CHANNELS_LAST else range(rank + 2)

    def laid_out(*shape: int) -> torch.Tensor:
        return make.terms(*(shape[dim] for dim in order)).permute(*map(order.index, range(rank + 2)))

    return {
        "input": laid_out(batch, inputs, *sizes),
        "weight": laid_out(outputs, inputs // groups, *[taps] * rank),
        "grad_output": laid_out(batch, outputs, *((size + 2 * padding - taps) // stride + 1 for size in sizes)),
        "bias_sizes": None,
        "stride": [stride] * rank,
        "padding": [padding] * rank,
        "dilation": [1] * rank,
        "output_padding": [0] * rank,
        "groups": groups,
        "output_mask": [True, True, False],
    }


def _contiguous_layers(name: str) -> Shapes:
    """With as many channels out as in, so that a transposed one takes the same weight."""
    rank, is_depthwise = 3 if "3d" in name else 2, "depthwise" in name

    def shape(batch: int, channels: int, side: int) -> tuple[int, ...]:
        return batch, channels, channels, channels if is_depthwise else 1, 3, 2, CONTIGUOUS, *[side] * rank

    return Shapes((shape(2, 4, 7),), (shape(1, 16, 16), shape(16, 64, 56 if rank == 2 else 24)))


def direct_layer(make: Inputs) -> NamedArguments:
    arguments = layer(make)
    return arguments | {"self": arguments["input"], "kernel_size": list(arguments["weight"].shape[2:])}


for _pattern in ("*slow_conv*2d*", "slow_conv*3d", "_conv_depthwise2d", "conv_depthwise3d"):
    add(_pattern, fit=direct_layer, shapes=_contiguous_layers(_pattern), transposes=False, tf32=allows_tf32)
