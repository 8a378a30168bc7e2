"""Distances, order statistics, histograms, the masked softmax, and the rarer reductions and scans."""

import contextlib
import dataclasses
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.test_properties import any_dtype, assert_served, float_dtype, shapes, views
from tests.ops.test_indexing import below, numeric_dtype, wide_float
from tests.ops.test_layers import assert_quickly_served, sides
from tests.support import DEVICE, ON_GPU, assert_values, examples, on, plan_for, randn, served, setting, tensor
from tritops import backends
from tritops.dispatch import switch
from tritops.ops.reduction.histograms import count_bins

aten = torch.ops.aten
ELSEWHERE = dict.fromkeys(
    """_aminmax linalg__powsum _foreach_powsum _logcumsumexp _cummax_helper _cummin_helper _masked_softmax
    _masked_softmax_backward""".split(),
    "ops/test_statistics.py",
)
LARGEST = torch.finfo(torch.float32).max
orders = st.sampled_from([0, 0.5, 1, 1.5, 2, 3.5, inf])


def large_calls(empty):
    x, points = empty(4096, 1024), empty(512, 64, dtype=torch.float32)
    condensed, tokens = empty(512 * 511 // 2, dtype=torch.float32), empty(1 << 20, dtype=torch.int64)
    return [
        (aten._pdist_backward.default, condensed, points, 2.0, condensed),
        (aten.histc.default, x.float(), 100, -1, 1),
        (count_bins, empty(64, dtype=torch.float64), tokens, empty(1 << 20)),
        (aten._logcumsumexp.default, x, 1),
    ]


@contextlib.contextmanager
def served_as_on_a_gpu(*names):
    """Where PyTorch's CPU kernels lack a dtype or lay results out otherwise, the planners follow CUDA's."""
    usual = setting(names)
    if not ON_GPU:
        backend = usual.target.platform.backend
        device = dataclasses.replace(backend.typical, is_cpu=False)
        platform = backends.connect(dataclasses.replace(backend, typical=device, describe=lambda _: device))
        usual = dataclasses.replace(usual, target=dataclasses.replace(usual.target, platform=platform))
    tritops.reset_stats()
    with switch.applied(usual):
        yield
    assert all(tritops.stats()[name].served and not tritops.stats()[name].handed_back for name in names)


def dims_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


def with_nans(x):
    return x.masked_fill_(below(8, *x.shape) == 0, nan) if x.is_floating_point() else x


@examples(16)
@given(st.data(), sides(3, 1, 6), st.sampled_from([([], []), ([2], [1]), ([3, 1], [2])]), orders)
def test_cdist(data, sizes, batches, order):
    (rows, others, width), (first, second) = sizes, batches
    x = data.draw(views([*first, rows, width * data.draw(st.sampled_from([1, 1, 400]))], wide_float))
    y = data.draw(views([*second, others, x.shape[-1]], st.just(x.dtype)))
    y[..., 0, 0] = x.flatten()[0]
    assert_quickly_served(aten._cdist_forward.default, x, y, order, 2)
    distances = aten._cdist_forward(x, y, order, 2)
    assert_quickly_served(aten._cdist_backward.default, torch.randn_like(distances), x, y, order, distances)


@examples(10)
@given(st.data(), st.sampled_from([2, 3, 10, 270]), st.integers(1, 3), orders)
def test_pdist(data, rows, width, order):
    x = data.draw(views([rows, width], wide_float)).contiguous()
    x[-1] = x[0]
    assert_quickly_served(aten._pdist_forward.default, x, order)
    distances = aten._pdist_forward(x, order)
    grad = data.draw(views(distances.shape, st.just(x.dtype)))
    assert_quickly_served(aten._pdist_backward.default, grad, x, order, distances)


@pytest.mark.parametrize("order", [0, 1, 2, 3, inf])
def test_distances_from_nan_and_infinity(order):
    x = tensor([[nan, 1], [inf, 0], [0, 0]])
    assert_served(aten._cdist_forward.default, x, x, order, 2)


@pytest.mark.parametrize("others", [3, 40_000])
@pytest.mark.parametrize(
    "terms, total",
    [([1, 2**-30, -1], 2**-30), ([inf, 1, 1], inf), ([-(2.0**104) * 1.5, LARGEST, 0], LARGEST - 2.0**104)],
)
def test_the_gradient_of_the_largest_gap_keeps_what_does_not_cancel(others, terms, total):
    x, y, grad = tensor([[1]]), tensor([[0]] * others), tensor([terms + [0] * (others - 3)])
    with served("_cdist_backward"):
        result = aten._cdist_backward(grad, x, y, inf, torch.ones_like(grad))
    assert result.item() == total


@examples(12)
@given(st.data(), shapes(1, 3), st.booleans())
def test_reductions(data, shape, keepdim):
    x, dim = data.draw(views(shape)), data.draw(dims_of(shape))
    assert_quickly_served(aten.count_nonzero.dim_IntList, x, data.draw(st.sampled_from([[], [dim]])))
    assert_quickly_served(aten._aminmax.dim, x, dim, keepdim)
    assert_quickly_served(aten.aminmax.default, with_nans(x), dim=dim, keepdim=keepdim)
    assert_quickly_served(aten.aminmax.default, with_nans(x), keepdim=keepdim and not ON_GPU)
    assert_quickly_served(aten.nansum.default, x, [dim], keepdim)


def test_the_extremes_of_a_whole_tensor_have_the_shape_that_this_device_gives():
    expected = torch.aminmax(x := randn(3, 4), keepdim=True)
    with on(["aminmax"]):
        actual = torch.aminmax(x, keepdim=True)
    torch.testing.assert_close(actual, expected)


@examples(10)
@given(st.data(), shapes(2, 3), st.sampled_from([0.5, 1, 2, 3]))
def test_sums_of_powers_and_renorm(data, shape, order):
    x, dim = data.draw(views(shape, float_dtype)), data.draw(dims_of(shape))
    assert_quickly_served(aten.linalg__powsum.default, x, order, [dim], dtype=torch.float64)
    assert_quickly_served(
        aten._foreach_powsum.Scalar, [x.contiguous(), x[0].contiguous()], 1 + (order > 1), torch.float64
    )
    assert_quickly_served(aten.renorm_.default, x, order, dim, 9.0)


@pytest.mark.parametrize(
    "shape, dim", [((40, 1000), 0), ((3, 20_001), 0), ((5000, 8), 1), ((2, 300_000), 0), ((90, 3, 200), 1)]
)
def test_renorm_of_large_slices(shape, dim):
    x = randn(*shape, dtype=torch.bfloat16)
    x.select(dim, 0).mul_(2**-12)
    assert_quickly_served(aten.renorm.default, x, 2, dim, 3.0)
    assert_quickly_served(aten.renorm_.default, x, 2, dim, 3.0)


@examples(12)
@given(st.data(), shapes(0, 3))
def test_equal_finds_one_difference_anywhere(data, shape):
    x = data.draw(views(shape))
    y, place = (
        data.draw(views(shape, st.just(x.dtype))).copy_(x),
        tuple(data.draw(st.integers(0, n - 1)) for n in shape),
    )
    with served("equal"):
        assert torch.equal(x, y)
        y[place] = x[place] == 0
        assert not torch.equal(x, y)


def test_equal_compares_values_and_not_bits():
    with served("equal"):
        assert torch.equal(tensor([0.0]), tensor([-0.0])) and not torch.equal(tensor([nan]), tensor([nan]))
        assert not torch.equal(tensor([2**60], torch.int64), tensor([2**60 + 1], torch.int64))


@examples(8)
@given(st.data(), shapes(1, 3))
def test_scans(data, shape):
    x, dim = data.draw(views(shape, float_dtype)), data.draw(dims_of(shape)) % len(shape)
    assert_quickly_served(aten._logcumsumexp.default, x, dim)
    helper = data.draw(st.sampled_from([aten._cummax_helper.default, aten._cummin_helper.default]))
    assert_quickly_served(
        helper, x, data.draw(views(shape, st.just(x.dtype))), data.draw(views(shape, st.just(torch.int64))), dim
    )


def test_logcumsumexp_of_infinities():
    with served("_logcumsumexp"):
        result = tensor([-inf, -inf, 0, 1000, inf, inf, -inf, nan, inf]).logcumsumexp(0)
    assert_values(result, [-inf, -inf, 0, 1000, inf, inf, inf, nan, nan])


@examples(12)
@given(st.data(), shapes(1, 3))
def test_masked_softmax(data, shape):
    x, dim = data.draw(views(shape, float_dtype)).contiguous(), data.draw(dims_of(shape)) % len(shape)
    mask = (below(3, *shape) == 0).index_fill(dim, below(1, 1), False)
    assert_quickly_served(aten._masked_softmax.default, x, mask, dim, 2)
    output = aten._masked_softmax(x, mask, dim, 2)
    assert_quickly_served(aten._masked_softmax_backward.default, torch.randn_like(x), output, mask, dim)


@pytest.mark.parametrize("mask_type, rows", [(0, 5), (1, 3)])
def test_the_masks_of_attention_and_a_row_that_they_hide(mask_type, rows):
    mask = below(2, rows, 5) == 0
    mask[0] = True
    assert_served(aten._masked_softmax.default, randn(3, 2, 5, 5), mask, 3, mask_type)


@examples(12)
@given(st.data(), sides(2, 1, 4), st.sampled_from([1, 2, 9, 100, 2100]), st.integers(0, 2), st.booleans())
def test_order_statistics(data, shape, length, dim, keepdim):
    shape = [*shape[:dim], length, *shape[dim:]]
    x = data.draw(views(shape, numeric_dtype))
    assert_quickly_served(aten.mode.default, x.round() if x.is_floating_point() else x, dim, keepdim)
    x = data.draw(st.sampled_from([x, with_nans(x.clone())]))
    assert_quickly_served(aten.kthvalue.default, x, data.draw(st.integers(1, length)), dim, keepdim)
    median = data.draw(st.sampled_from([aten.median, aten.nanmedian]))
    assert_quickly_served(median.dim, x, dim, keepdim)
    assert_quickly_served(median.default, x)


def test_medians_among_nans():
    x = tensor([[nan, 3, 1, nan, 2, 4], [nan] * 6])
    with served("median", "nanmedian"):
        median, ignoring = x.median(1), x.nanmedian(1)
    assert_values(torch.stack([median.values, ignoring.values]), [[nan, nan], [2, nan]])
    assert median.indices.tolist() == [0, 0] and ignoring.indices.tolist() == [4, 0]


@examples(10)
@given(st.data(), shapes(0, 3), st.sampled_from([1, 7, 100, 5000]), st.sampled_from([(-4, 4), (0.1, 0.7), (-9.5, 0)]))
def test_histc(data, shape, bins, edges):
    x = data.draw(views(shape, wide_float))
    assert_quickly_served(aten.histc.default, with_nans(x.mul_(4).round_().div_(4)), bins, *edges)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_histc_counts_the_tokens_of_each_expert(dtype):
    experts = below(70, 3000, dtype=dtype)
    with served_as_on_a_gpu("histc"):
        counts = torch.histc(experts, 64, 0, 63)
    assert counts.dtype is dtype and counts.tolist() == experts.bincount()[:64].tolist()


@examples(10)
@given(st.data(), st.sampled_from([1, 50, 40_000]), st.sampled_from([1, 5, 120]), st.sampled_from([0, 200]))
def test_bincount(data, count, bins, at_least):
    x = below(bins, count, 2, dtype=data.draw(st.sampled_from([torch.int64, torch.int8, torch.uint8])))[:, 0]
    weights = data.draw(st.none() | views([count], any_dtype))
    assert_quickly_served(aten.bincount.default, x, weights, at_least)


@pytest.mark.parametrize("dtype, total", [(torch.bfloat16, torch.bfloat16), (torch.bool, torch.int64)], ids=str)
def test_the_trace_in_dtypes_that_only_a_gpu_has(dtype, total):
    with served_as_on_a_gpu("trace"):
        result = torch.ones(3, 7, dtype=dtype, device=DEVICE).t().trace()
    assert result.dtype is total and result == 3


def test_nonzero_static_is_column_major_on_a_gpu():
    with served_as_on_a_gpu("nonzero_static"):
        result = torch.nonzero_static(tensor([[0, 1], [1, 0]]), size=3)
    assert result.stride() == (1, 3) and result.tolist() == [[0, 1], [1, 0], [-1, -1]]


@pytest.mark.parametrize("rank, is_served", [(24, True), (25, False)])
def test_a_median_of_more_dimensions_than_a_gpu_takes_is_left_for_pytorchs_error(rank, is_served):
    backend, x = backends.choose("nvidia"), randn(*[1] * rank)
    assert plan_for(backend, backend.typical, aten.median.dim, x, 0).served is is_served
