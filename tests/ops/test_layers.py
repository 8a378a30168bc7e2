"""Average and adaptive pools, interpolation, padding, group and weight norm, and the losses that are formulas."""

import dataclasses
import math
import re
from math import inf, nan
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.engines.test_properties import any_dtype, assert_served, broadcast_views, float_dtype, shapes, views
from tests.oracle import check
from tests.support import DEVICE, ON_GPU, assert_accurate, assert_values, on, plan_for, randn, served, tensor
from tritops import backends
from tritops.engines.indexing import padding
from tritops.engines.layout import SMALL, channels_last
from tritops.engines.pooling import interpolation
from tritops.runtime.triton_private import GPUTarget, compile_variant

aten, NVIDIA = torch.ops.aten, backends.choose("nvidia")
ELSEWHERE = dict.fromkeys(("_weight_norm_interface", "_weight_norm_interface_backward"), "ops/test_layers.py")
few = settings(max_examples=8)


def large_calls(empty):
    image = empty(8, 64, 56, 56)
    return [
        (aten.avg_pool2d.default, image, [3], [2], [1]),
        (aten._adaptive_avg_pool2d.default, interleaved(image), [3, 3]),
        (aten.constant_pad_nd.default, image, [1, 1, 1, 1]),
    ]


def interleaved(x):
    return torch.empty_permuted(x.shape, channels_last(x.ndim), dtype=x.dtype, device=x.device).copy_(x)


def assert_quickly_served(*call, **named):
    """The interpreter's own tiles still split a large call, into an eighth as many programs as a GPU's."""
    assert check(*call, **named) == "served"


def plan_on_h100(overload, *args):
    return plan_for(NVIDIA, dataclasses.replace(NVIDIA.typical, is_cpu=False), overload, *args)


@st.composite
def images(draw, sizes, dtypes=float_dtype, area=0):
    """In either layout or with gaps, and sometimes large once a plane has `area` elements."""
    channels = draw(st.sampled_from([1, 3, 8, 20, 72]))
    batch = draw(st.sampled_from([2, SMALL // (channels * max(area, math.prod(sizes))) + 1]))
    x = draw(views([batch, channels, *sizes], dtypes))
    return draw(st.sampled_from([x, x.contiguous(), interleaved(x)]))


def sides(rank, low, high):
    return st.lists(st.integers(low, high), min_size=rank, max_size=rank)


def gradient_for(data, result):
    return data.draw(st.sampled_from([torch.randn_like(result), data.draw(views(result.shape, st.just(result.dtype)))]))


@few
@given(st.data(), st.sampled_from([2, 2, 3]), st.booleans(), st.booleans(), st.sampled_from([None, None, -3]))
def test_average_pool(data, rank, ceil_mode, count_padding, divisor):
    taps = data.draw(sides(rank, 1, 6 - rank))
    padding = [data.draw(st.integers(0, width // 2)) for width in taps]
    window = taps, data.draw(sides(rank, 1, 4)), padding, ceil_mode, count_padding, divisor
    x = data.draw(images(data.draw(sides(rank, 4, 9)), float_dtype if rank == 2 else st.just(torch.float32)))
    forward, backward = (getattr(aten, f"avg_pool{rank}d{suffix}").default for suffix in ("", "_backward"))
    assert_quickly_served(forward, x, *window)
    assert_quickly_served(backward, gradient_for(data, forward(x, *window)), x, *window)


@few
@given(st.data(), st.sampled_from([2, 2, 3]))
def test_adaptive_average_pool(data, rank):
    x, counts = data.draw(images(data.draw(sides(rank, 3, 7)))), data.draw(sides(rank, 1, 5))
    forward, backward = (getattr(aten, f"_adaptive_avg_pool{rank}d{suffix}").default for suffix in ("", "_backward"))
    assert_quickly_served(forward, x, counts)
    assert_quickly_served(backward, gradient_for(data, forward(x, counts)), x)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, interleaved])
@pytest.mark.parametrize("counts", [[1, 1], [1, 3]])
def test_lanes_share_a_wide_window(layout, counts):
    assert_served(aten._adaptive_avg_pool2d.default, layout(randn(2, 24, 3, 233)), counts)


@settings(max_examples=6)
@given(st.data(), sides(2, 4, 9), sides(2, 1, 4))
def test_adaptive_max_pool(data, sizes, counts):
    x = data.draw(images(sizes))
    assert_quickly_served(aten.adaptive_max_pool2d.default, x, counts)
    pooled, indices = aten.adaptive_max_pool2d(x, counts)
    assert_quickly_served(aten.adaptive_max_pool2d_backward.default, torch.randn_like(pooled), x, indices)


@settings(max_examples=16)
@given(st.data(), st.sampled_from([1, 2, 2, 3]), st.sampled_from(["nearest", "exact", "linear", "aligned"]))
def test_upsampling(data, rank, kind):
    before, scale = data.draw(sides(rank, 2, 7)), data.draw(st.sampled_from([None, None, 0.6, 1.7, 2.0]))
    sizes = [int(size * scale) for size in before] if scale else data.draw(sides(rank, 1, 9))
    linear = "upsample_" + ("linear", "bilinear", "trilinear")[rank - 1]
    name = {"nearest": "upsample_nearest", "exact": "_upsample_nearest_exact"}.get(kind, linear) + f"{rank}d"
    forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
    options = [kind == "aligned"] * ("linear" in name) + [scale] * rank
    x = data.draw(images(before, area=math.prod(sizes)))
    assert_quickly_served(forward, x, sizes, *options)
    assert_quickly_served(backward, gradient_for(data, forward(x, sizes, *options)), sizes, x.shape, *options)


@pytest.mark.parametrize("centre", [0, 0.5])
def test_cudas_nearest_gradient_is_the_transpose_where_nothing_rounds(centre):
    for inputs, outputs in ((4, 8), (8, 4), (1, 8), (16, 16)):
        transposed = interpolation.nearest(inputs, outputs, None, centre).transposed()
        np.testing.assert_equal(
            interpolation.nearest_inverted(inputs, outputs, None, centre).table(), transposed.table()
        )


def test_nearest_copies_every_value_exactly():
    with served("upsample_nearest1d"):
        result = F.interpolate(tensor([[[-0.0, nan, inf]]]), scale_factor=2)
        assert F.interpolate(tensor([[[0, 255]]], torch.uint8), 4).tolist() == [[[0, 0, 255, 255]]]
    assert_values(result, [[[0, 0, nan, nan, inf, inf]]])
    assert result[0, 0, :2].signbit().all()


def test_nan_stays_within_its_windows():
    x = tensor([[[[1, nan, 3, 5, inf, 7, 9]]]])
    with served("avg_pool2d", "adaptive_max_pool2d"):
        assert_values(F.avg_pool2d(x, (1, 2), ceil_mode=True), [[[[nan, 4, inf, 9]]]])
        values, indices = F.adaptive_max_pool2d(tensor([[[2, 5, 5, 1, 1, nan, 3, nan, *[-inf] * 4]]]), (1, 3), True)
    assert_values(values, [[[5, nan, -inf]]])
    assert indices.tolist() == [[[1, 7, 8]]]
    assert_served(aten.upsample_bilinear2d.default, x[..., :4], [2, 8], False)


def test_an_infinity_on_the_last_pixel_stays_one():
    """PyTorch reads that pixel twice, and where one weight is zero it gets NaN."""
    with served("upsample_linear1d"):
        assert_values(aten.upsample_linear1d(tensor([[[1, 3, inf]]]), [5], True)[..., -1], [[inf]])


def test_an_empty_batch_gives_an_empty_result():
    x = randn(0, 2, 4, 4)
    assert_served(aten.avg_pool2d.default, x, [2])
    assert_served(aten.upsample_bilinear2d.default, x, [8, 8], False)


def test_new_sizes_share_a_kernel():
    calls = [(aten.avg_pool2d.default, randn(2, 3, size, 9), [size]) for size in range(1, 9)]
    calls += [(aten.upsample_nearest2d.default, randn(2, 3, 4, 4), [size, 5]) for size in range(1, 9)]
    assert len({launch.variant for call in calls for launch in plan_on_h100(*call).launches}) == 1


def test_offsets_past_32_bits_are_wide():
    x = torch.empty((), device=DEVICE).expand(1 << 20, 4, 32, 32)
    for call in ((aten.avg_pool2d.default, x, [2]), (aten.constant_pad_nd.default, x, [1, 0])):
        assert plan_on_h100(*call).launches[-1].variant.parameters[-1].value is True


@pytest.mark.parametrize("layout, access", [(torch.Tensor.contiguous, "b16"), (interleaved, "v4.b32")])
def test_a_large_pool_moves_nothing_between_threads(layout, access):
    x = layout(torch.empty(8, 64, 56, 56, dtype=torch.bfloat16, device=DEVICE))
    [launch] = plan_on_h100(aten.avg_pool2d.default, x, [3], [2], [1]).launches
    compiled = compile_variant(launch.variant, GPUTarget("cuda", 90, 32), NVIDIA.math)
    assert compiled.metadata.shared == 0
    assert set(re.findall(r"st\.global\.(\S*)", compiled.asm["ptx"])) == {access}


@settings(max_examples=20)
@given(st.data(), shapes(1), st.sampled_from([0, 1, 2.5]), st.sampled_from([0, padding.MEDIUM]))
def test_padding(data, shape, value, medium):
    amounts = st.sampled_from([0, 0, 1, 3, 8, -1])
    pads = [data.draw(amounts) for _ in range(2 * data.draw(st.integers(1, len(shape))))]
    assume(all(size + min(a, 0) + min(b, 0) > 0 for size, a, b in zip(shape[::-1], pads[::2], pads[1::2])))
    assume(math.prod(size + a + b for size, a, b in zip(shape[::-1], pads[::2] + [0] * 5, pads[1::2] + [0] * 5)) < 2e5)
    with mock.patch.object(padding, "MEDIUM", medium):
        assert_served(aten.constant_pad_nd.default, data.draw(views(shape, any_dtype)), pads, value)


def test_a_mask_of_any_length_is_padded_by_one_kernel():
    calls = [
        (aten.constant_pad_nd.default, torch.empty(2, n, n, device=DEVICE), [0, 8 - n % 8]) for n in range(200, 216)
    ]
    assert len({launch.variant for call in calls for launch in plan_on_h100(*call).launches}) == 1


@pytest.mark.parametrize(
    "dtype, value", [(torch.float64, 0.1), (torch.int64, 2**62 + 1), (torch.bool, 256), (torch.float16, -inf)]
)
def test_the_padding_value_is_exact(dtype, value):
    with served("constant_pad_nd"):
        result = aten.constant_pad_nd(tensor([1, 0], dtype), [-1, 1], value)
    assert torch.equal(result, tensor([0, value], dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape, groups, layout",
    [
        ((5, 6), 2, torch.Tensor.contiguous),
        ((1, 6, 6144), 3, torch.Tensor.contiguous),
        ((2, 1, 20_001), 1, torch.Tensor.contiguous),
        ((3, 32, 19, 19), 4, torch.Tensor.contiguous if ON_GPU else interleaved),  # CUDA's kernel refuses the latter.
    ],
)
def test_group_norm(shape, groups, layout, dtype):
    x, grad = (layout(randn(*shape, dtype=dtype)) for _ in range(2))
    weight, sizes = randn(shape[1], dtype=dtype), (*shape[:2], math.prod(shape[2:]), groups)
    assert_served(aten.native_group_norm.default, x, weight, weight.flip(0), *sizes, 1e-5)
    _, mean, rstd = aten.native_group_norm(x, weight, None, *sizes, 1e-5)
    assert_served(aten.native_group_norm_backward.default, grad, x, mean, rstd, weight, *sizes, [True] * 3)


def test_group_norm_far_from_zero():
    with served("native_group_norm"):
        assert_values(F.group_norm(tensor([[[1e6 - 1, 1e6 + 1]]]), 1, eps=0), [[[-1, 1]]])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape, dim", [((1, 4), 0), ((6, 5, 3), 2), ((3, 20_001), 0), ((50, 48, 16), 2)])
def test_weight_norm(shape, dim, dtype):
    v, g = randn(*shape, dtype=dtype), randn(*[size if d == dim else 1 for d, size in enumerate(shape)], dtype=dtype)
    assert_served(aten._weight_norm_interface.default, v, g, dim)
    norms = aten._weight_norm_interface(v, g, dim)[1]
    assert_served(aten._weight_norm_interface_backward.default, torch.randn_like(v), v, g, norms, dim)


@few
@given(st.data(), shapes(0, 3), float_dtype, st.integers(0, 2))
def test_losses(data, shape, dtype, reduction):
    x, target = (data.draw(views(shape, st.just(dtype))).sigmoid_() for _ in range(2))
    weight = data.draw(st.none() | broadcast_views(shape, st.just(dtype)).map(torch.abs))
    grad = data.draw(views([] if reduction else shape, st.just(dtype)))
    x = x.clamp_(0.01, 0.99)
    if dtype is torch.float16 and reduction == 2:
        reduction = 1  # A sum would overflow.
    assert_served(aten.mse_loss.default, x, data.draw(broadcast_views(shape, st.just(dtype))), reduction)
    assert_served(aten.mse_loss_backward.default, grad, x, target, reduction)
    assert_served(aten.binary_cross_entropy.default, x, target, weight, reduction)
    assert_served(aten.binary_cross_entropy_backward.default, grad, x, target, weight, reduction)
    assert_served(aten.binary_cross_entropy_with_logits.default, x, target, None, weight, reduction)


def test_cross_entropy_of_certain_predictions():
    x, target = tensor([0, 0, 1, 1]).requires_grad_(), tensor([0, 1, 0, 1])
    with served("binary_cross_entropy", "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"):
        assert_values(F.binary_cross_entropy(x, target, reduction="none"), [0, 100, 100, 0])
        F.binary_cross_entropy(x, target, reduction="sum").backward()
        logits = tensor([-1e4, -1e4, 1e4, nan])
        assert_values(F.binary_cross_entropy_with_logits(logits, target, reduction="none"), [0, 1e4, 1e4, nan])
    assert_values(x.grad, [0, -1e12, 1e12, 0])


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
@pytest.mark.parametrize("x, target", [(1.5, 0), (nan, 0), (0.5, -1)])
def test_a_probability_out_of_range_is_an_error(x, target):
    with on("binary_cross_entropy"), pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(tensor([x]), tensor([target]))


def test_invalid_arguments_raise_as_in_pytorch():
    x = randn(2, 4, 5, 5)
    for call in (
        (aten.avg_pool2d.default, x, [2], [2], [0], False, True, 0),
        (aten.avg_pool3d.default, x, [5], [1], [2]),
        (aten.upsample_nearest2d.default, x, [0, 3]),
        (aten.upsample_bilinear2d_backward.default, x, [5, 6], [2, 4, 3, 3], False),
        (aten.constant_pad_nd.default, x, [-6, 9]),
        (aten.constant_pad_nd.default, x.half(), [1, 1], 1e9),
        (aten.native_group_norm.default, x, None, None, 2, 4, 25, 3, 1e-5),
        (aten._weight_norm_interface_backward.default, x, x, x[0, :, :1, :1], x[0, :, :1, :1], 1),
        (aten.mse_loss.default, x, x[..., :2]),
    ):
        assert check(*call) == "raised", call[0]


def test_an_average_pools_gradient_with_channels_last_and_padding_is_the_cpus():
    x, grad = (torch.randn(2, 4, side, side).contiguous(memory_format=torch.channels_last) for side in (7, 4))
    window = [3, 3], [2, 2], [1, 1], False, True, None
    with served("avg_pool2d_backward"):
        ours = torch.ops.aten.avg_pool2d_backward(grad.to(DEVICE), x.to(DEVICE), *window)
    assert_accurate(ours, torch.ops.aten.avg_pool2d_backward, grad, x, *window)


def test_a_window_may_span_more_than_32_bits():
    storage = torch.empty((1 << 31) + 4, dtype=torch.half, device=DEVICE)
    x = storage.as_strided((1, 1, 3, 2), (1, 1, (1 << 30) + 1, 1)).copy_(torch.arange(6).view(3, 2))
    with served("max_pool2d_with_indices"):
        assert torch.nn.functional.max_pool2d(x, (3, 1)).flatten().tolist() == [4, 5]
