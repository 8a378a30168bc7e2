"""Border padding, patches, grid sampling, the rarer pools and filters, shuffles, and ops that create tensors."""

import math
import re
from math import inf, nan
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.engines.targets import build, variants_for
from tests.engines.test_properties import any_dtype, float_dtype, shapes, views
from tests.ops.test_layers import assert_quickly_served, gradient_for, images, interleaved, plan_on_h100, sides
from tests.ops.test_statistics import served_as_on_a_gpu
from tests.oracle import check
from tests.support import DEVICE, assert_accurate, assert_values, examples, randn, served, tensor
from tritops.engines.pooling import grid_sample, max_pool_backward
from tritops.ops.spatial import filtered_upsampling

aten, FP32 = torch.ops.aten, st.just(torch.float32)
ELSEWHERE = dict.fromkeys(("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward", "range"), "ops/test_spatial.py")
GPU_ONLY = {"cudnn_grid_sampler", "cudnn_grid_sampler_backward"}
ELSEWHERE |= dict.fromkeys(GPU_ONLY, "ops/test_spatial.py")


def large_calls(empty):
    image, grid, window = empty(8, 64, 56, 56), empty(8, 56, 56, 2), ([3, 3], [1, 1], [1, 1], [1, 1])
    volume, points = empty(2, 8, 32, 32, 32), empty(2, 32, 32, 32, 3)
    return [
        (aten.reflection_pad2d.default, image, [1, 1, 1, 1]),
        (aten.replication_pad2d_backward.default, empty(8, 64, 58, 58), image, [1, 1, 1, 1]),
        (aten.reflection_pad2d_backward.default, empty(8, 64, 58, 58), image, [1, 1, 1, 1]),
        (aten.reflection_pad2d.default, interleaved(image), [1, 1, 1, 1]),
        (aten.reflection_pad2d_backward.default, interleaved(empty(8, 64, 58, 58)), image, [1, 1, 1, 1]),
        (aten.max_unpool2d.default, image, image.long(), [112, 112]),
        (aten.im2col.default, image, *window),
        (aten.col2im.default, empty(8, 576, 3136), [56, 56], *window),
        (aten.roll.default, image, [3, -3], [1, 2]),
        (aten.grid_sampler_2d.default, image, grid, 2, 2, False),
        (aten.grid_sampler_3d.default, volume, points, 1, 1, True),
        (aten.grid_sampler_2d_backward.default, image, image, grid, 0, 0, False, [True, True]),
        (aten.grid_sampler_3d_backward.default, volume, volume, points, 0, 2, True, [False, True]),
        (aten.fractional_max_pool2d.default, image.float(), [2, 2], [40, 40], empty(8, 64, 2, dtype=torch.float32)),
        (aten._upsample_bicubic2d_aa.default, interleaved(image), [14, 14], False),
        (aten.linspace.default, 0, 1, 1 << 20, torch.float32, None, image.device),
        (aten.logspace.default, 0, 1, 1000, 10.0, torch.float32, None, image.device),
        (aten.triu_indices.default, 1000, 900, 1, torch.int64, None, image.device),
    ]


def pair(name):
    return getattr(aten, name).default, getattr(aten, f"{name}_backward").default


@examples(12)
@given(st.data(), st.sampled_from(["reflection", "replication"]), st.sampled_from([1, 2, 2, 3]))
def test_border_padding(data, kind, rank):
    x, pads = data.draw(images(data.draw(sides(rank, 4, 7)))), data.draw(sides(2 * rank, -1, 3))
    forward, backward = pair(f"{kind}_pad{rank}d")
    assert_quickly_served(forward, x, pads)
    assert_quickly_served(backward, gradient_for(data, forward(x, pads)), x, pads)


@pytest.mark.parametrize("dtype, channels", [(torch.float32, 12), (torch.bfloat16, 64), (torch.float64, 4)], ids=str)
@pytest.mark.parametrize("kind", ["reflection", "replication"])
def test_channels_last_are_padded_in_one_pass(kind, dtype, channels):
    x, pads = interleaved(randn(2, channels, 67, 63, dtype=dtype)), [2, 1, -1, 3]
    forward, backward = pair(f"{kind}_pad2d")
    for call in (forward, x, pads), (backward, interleaved(torch.randn_like(forward(x, pads))), x, pads):
        assert len(plan_on_h100(*call).launches) == 1
        with served_as_on_a_gpu(call[0].name().removeprefix("aten::")):
            ours = call[0](*call[1:])
        assert ours.is_contiguous()
        assert_accurate(ours, *call)


@pytest.mark.parametrize("batch", [1, 2, 16])
def test_channels_last_are_read_in_whole_vectors(batch):
    x = interleaved(randn(batch, 64, 56, 56, dtype=torch.bfloat16))
    [variant] = variants_for("sm_90", aten.im2col.default, x, [1, 1], [1, 1], [1, 1], [1, 1])
    assert set(re.findall(r"ld\.global\S*", build(variant, "sm_90").asm["ptx"])) == {"ld.global.v4.b32"}


def test_patches_of_channels_last_take_one_pass():
    call = aten.im2col.default, interleaved(randn(2, 8, 47, 45)), [3, 2], [1, 2], [1, 0], [2, 1]
    assert len(plan_on_h100(*call).launches) == 1
    assert_quickly_served(*call)


@examples(8)
@given(st.data(), sides(2, 7, 12), sides(2, 1, 3), sides(2, 1, 3), sides(2, 0, 2), sides(2, 1, 4))
def test_patches(data, sizes, kernel_size, dilation, padding, stride):
    x, window = data.draw(images(sizes, area=9 * math.prod(sizes))), (kernel_size, dilation, padding, stride)
    assert_quickly_served(aten.im2col.default, x, *window)
    assert_quickly_served(aten.col2im.default, gradient_for(data, aten.im2col(x, *window)), sizes, *window)


@examples(10)
@given(st.data(), sides(3, 4, 19), st.integers(-3, 2), st.integers(1, 4), st.integers(1, 5))
def test_the_gradient_of_unfold(data, shape, dim, size, step):
    grad = data.draw(views(torch.empty(shape).unfold(dim, size, step).shape, float_dtype))
    assert_quickly_served(aten.unfold_backward.default, grad, shape, dim, size, step)


@examples(16)
@given(st.data(), st.sampled_from([2, 2, 3]), st.integers(0, 2), st.booleans())
def test_grid_sampling(data, rank, padding, align_corners):
    """In fp64, so that no point is so near a pixel's edge that rounding decides its neighbours."""
    mode = data.draw(st.integers(0, 4 - rank)), padding, align_corners
    x = data.draw(views([2, 3, *data.draw(sides(rank, 1, 9))], st.just(torch.float64)))
    grid = data.draw(views([2, *data.draw(sides(rank, 1, 7)), rank], st.just(torch.float64))).div_(3)
    forward, backward = pair(f"grid_sampler_{rank}d")
    assert_quickly_served(forward, x, grid, *mode)
    assert_quickly_served(backward, gradient_for(data, forward(x, grid, *mode)), x, grid, *mode, [True, True])


@examples(6)
@given(st.data(), st.sampled_from([2, 3]), st.sampled_from([8, 24, 64]), st.integers(0, 2))
def test_the_gradient_of_many_channels_is_summed_with_channels_last(data, rank, channels, padding):
    mode = data.draw(st.sampled_from([0, 2] if rank == 2 else [0])), padding, False
    x = data.draw(views([2, channels, *data.draw(sides(rank, 1, 4))], st.just(torch.float64)))
    x, grid = x if mode[0] else interleaved(x), randn(2, *[5] * rank, rank, dtype=x.dtype)
    forward, backward = pair(f"grid_sampler_{rank}d")
    call = backward, gradient_for(data, forward(x, grid, *mode)), x, grid, *mode, [True, True]
    with mock.patch.object(grid_sample, "MIN_TERMS", 0):
        assert len(plan_on_h100(*call).launches) > 2
        assert_quickly_served(*call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_of_many_half_channels_is_rounded_once(dtype, monkeypatch):
    """The points lie on quarters of a pixel and the values are whole, so every sum is exact in fp32."""
    monkeypatch.setattr(grid_sample, "MIN_TERMS", 0)
    x, grad, grid = (randn(*shape).mul(8).round() for shape in ((2, 24, 4, 4), (2, 24, 9, 9), (2, 9, 9, 2)))
    tensors, settings = (grad, x, grid / 8), (0, 0, False, [True, True])
    call = aten.grid_sampler_2d_backward.default, *(each.to(dtype) for each in tensors), *settings
    assert len(plan_on_h100(*call).launches) == 5
    with served("grid_sampler_2d_backward"):
        ours = call[0](*call[1:])
    assert all(torch.equal(a, b.to(dtype)) for a, b in zip(ours, call[0](*tensors, *settings)))


@pytest.mark.gpu
def test_the_grid_sampling_that_goes_to_cudnn():
    image, grid, grad = randn(2, 3, 9, 7).requires_grad_(), randn(2, 5, 4, 2).requires_grad_(), randn(2, 3, 5, 4)

    def both_passes():
        result = F.grid_sample(image, grid, align_corners=True)
        return result, *torch.autograd.grad(result, (image, grid), grad)

    with served("cudnn_grid_sampler", "cudnn_grid_sampler_backward"):
        ours = both_passes()
    torch.testing.assert_close(ours, both_passes())


@pytest.mark.parametrize("padding, expected", [("zeros", [0, 0, 1.5]), ("border", [2, 1, 1.5])])
def test_points_far_outside_an_image(padding, expected):
    image, grid = tensor([[[[1, 2]]]]), tensor([[[[1e30, 0], [-1e30, 0], [0, 0]]]])
    with served("grid_sampler_2d"):
        result = F.grid_sample(image, grid, padding_mode=padding, align_corners=False)
    assert_values(result, [[[expected]]])


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding, width", [(1, 5), (1, 1), (2, 1)])
def test_a_bicubic_point_whose_taps_are_one_column_has_no_gradient_across(padding, width, align_corners):
    image, grad = randn(1, 3, 5, width, dtype=torch.float64), randn(1, 3, 4, 4, dtype=torch.float64)
    grid = randn(1, 4, 4, 2, dtype=torch.float64)
    if width > 1:
        grid[..., 0] += 1.5 * grid[..., 0].sign()
    arguments = grad, image, grid, 2, padding, align_corners, [False, True]
    with served("grid_sampler_2d_backward"):
        _, ours = aten.grid_sampler_2d_backward(*arguments)
    assert not ours[..., 0].any()
    torch.testing.assert_close(ours, aten.grid_sampler_2d_backward(*arguments)[1])


@examples(12)
@given(
    st.data(),
    st.sampled_from(["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]),
    sides(2, 2, 14),
    sides(2, 2, 14),
    st.booleans(),
)
def test_filtered_upsampling(data, name, before, sizes, align_corners):
    """With `_upsample_bicubic2d_aa_backward` and the other two gradients."""
    x, (forward, backward) = data.draw(images(before, FP32, math.prod(sizes))), pair(name)
    assert_quickly_served(forward, x, sizes, align_corners)
    grad = gradient_for(data, forward(x, sizes, align_corners))
    assert_quickly_served(backward, grad, sizes, x.shape, align_corners)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, interleaved])
@pytest.mark.parametrize("sizes", [[23, 19], [23, 140], [150, 19]])
def test_a_wide_filter_takes_a_pass_for_each_axis(sizes, layout):
    x, (forward, backward) = layout(randn(2, 8, 70, 66)), pair("_upsample_bicubic2d_aa")
    grad = layout(randn(2, 8, *sizes))
    for call in (forward, x, sizes, False), (backward, grad, sizes, x.shape, False):
        with mock.patch.object(filtered_upsampling, "MAX_TAPS", 1):
            assert [launch.variant.name for launch in plan_on_h100(*call).launches].count("resample") == 2
            assert_quickly_served(*call)


@examples(6)
@given(st.data(), sides(3, 2, 3), sides(3, 1, 3), sides(3, 1, 2), st.booleans())
def test_max_pool_of_volumes_and_its_inverse(data, kernel_size, stride, dilation, ceil_mode):
    x = data.draw(images(data.draw(sides(3, 5, 7)), FP32))
    window, (forward, backward) = (kernel_size, stride, [1] * 3, dilation, ceil_mode), pair("max_pool3d_with_indices")
    assert_quickly_served(forward, x, *window)
    pooled, indices = forward(x, *window)
    overlap = math.prod(math.ceil(((k - 1) * d + 1) / s) for k, s, d in zip(kernel_size, stride, dilation))
    outcome = "served" if overlap <= max_pool_backward.MAX_OVERLAP else "windows overlap too much"
    assert check(backward, torch.randn_like(pooled), x, *window, indices) == outcome
    assert_quickly_served(aten.max_unpool3d.default, pooled, indices, x.shape[2:], stride, [1] * 3)


@examples(6)
@given(st.data(), st.sampled_from([2, 3]))
def test_fractional_max_pool(data, rank):
    x = data.draw(images(data.draw(sides(rank, 7, 9)), FP32))
    window = data.draw(sides(rank, 1, 3)), data.draw(sides(rank, 1, 4))
    samples, (forward, backward) = torch.rand(*x.shape[:2], rank, device=DEVICE), pair(f"fractional_max_pool{rank}d")
    assert_quickly_served(forward, x, *window, samples)
    pooled, indices = forward(x, *window, samples)
    assert_quickly_served(backward, torch.randn_like(pooled), x, *window, indices)


@examples(12)
@given(st.data(), shapes().filter(lambda shape: 0 < len(shape) < 4 and all(shape)))
def test_roll(data, shape):
    dims = data.draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=3))
    shifts = data.draw(sides(max(len(dims), 1), -50, 50))
    assert_quickly_served(aten.roll.default, data.draw(views(shape, any_dtype)), shifts, dims)


def test_moving_keeps_every_value():
    x = tensor([[-0.0, nan, inf]])
    with served("roll", "reflection_pad1d", "replication_pad1d"):
        results = x.roll(1), F.pad(x, (2, 0), "reflect"), F.pad(x, (1, 1), "replicate")
    for result, expected in zip(results, ([inf, 0, nan], [inf, nan, 0, nan, inf], [0, 0, nan, inf, inf])):
        assert_values(result, [expected])
        assert result[result == 0].signbit().all()


def test_channel_shuffle_and_cross():
    x, y = randn(2, 6, 3), randn(1, 6, 3)
    with served("channel_shuffle", "linalg_cross"):
        shuffled, crossed = F.channel_shuffle(x, 2), torch.linalg.cross(x, y)
    assert torch.equal(shuffled, x[:, [0, 3, 1, 4, 2, 5]])
    torch.testing.assert_close(crossed, x.roll(-1, 2) * y.roll(1, 2) - x.roll(1, 2) * y.roll(-1, 2))


@examples(30)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(-45, 45))
def test_a_triangles_coordinates(rows, columns, diagonal):
    with served("tril_indices", "triu_indices"):
        found = [make(rows, columns, diagonal, device=DEVICE) for make in (torch.tril_indices, torch.triu_indices)]
    ones = torch.ones(rows, columns, device=DEVICE)
    assert all(map(torch.equal, found, (ones.tril(diagonal).nonzero().T, ones.triu(diagonal).nonzero().T)))


@pytest.mark.filterwarnings("ignore:torch.range is deprecated")
def test_spaced_points_include_both_ends():
    with served("linspace", "logspace", "range"):
        points, powers = torch.linspace(0.1, 0.7, 1001, device=DEVICE), torch.logspace(0, 3, 4, device=DEVICE)
        closed = torch.range(1, 2, 0.25, device=DEVICE)
    assert torch.equal(points[[0, -1]], tensor([0.1, 0.7]))
    assert powers.tolist() == [1, 10, 100, 1000] and closed.tolist() == [1, 1.25, 1.5, 1.75, 2]
