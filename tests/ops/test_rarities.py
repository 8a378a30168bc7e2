"""Jagged tensors, unique slices, hashes, fused Adagrad, and the helpers of a few other ops."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tritops
from tests.engines.test_properties import any_dtype, assert_served, float_dtype, shapes, views
from tests.ops.test_layers import assert_quickly_served
from tests.ops.test_statistics import served_as_on_a_gpu
from tests.support import DEVICE, ON_GPU, assert_accurate, examples, randn, served, tensor

aten = torch.ops.aten
ELSEWHERE = dict.fromkeys(
    """_fused_adagrad_ _transform_bias_rescale_qkv _compute_linear_combination _assert_async unique_dim_consecutive
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _upsample_lanczos2d_aa
    _upsample_lanczos2d_aa_backward""".split(),
    "ops/test_rarities.py",
)
wide_float = st.sampled_from([torch.float32, torch.float64])
stops_the_device = pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the CUDA context")


def large_calls(empty):
    offsets, lists = [empty(65, dtype=torch.int64)], [[empty(9)] for _ in range(3)]
    return [
        (aten._jagged_to_padded_dense_forward.default, empty(9000, 256), offsets, [200], 0.5),
        (aten._padded_dense_to_jagged_forward.default, empty(64, 200, 256), offsets, 9000),
        (aten._transform_bias_rescale_qkv.default, empty(8, 128, 2304), empty(2304), 12),
        (aten._fused_adagrad_.default, *lists, [empty(dtype=torch.float32)], 0.1, 0.01, 0.1, 1e-8, True),
        (aten._assert_async.msg, empty(), "it must not be zero"),
    ]


@examples(15)
@given(st.data(), st.lists(st.sampled_from([0, 1, 5, 70]), max_size=9), st.sampled_from([1, 3, 72, 300]), float_dtype)
def test_jagged_and_padded(data, lengths, width, dtype):
    lengths, longest = [*lengths, 2], data.draw(st.sampled_from([3, 70, 71]))
    offsets = [tensor([0, *itertools.accumulate(lengths)], data.draw(st.sampled_from([torch.int32, torch.int64])))]
    values = data.draw(views([sum(lengths), width], st.just(dtype)))
    padding = data.draw(st.sampled_from([0.0, 0.3, -math.inf]))
    with served("_jagged_to_padded_dense_forward", real_tiles=True):
        ours = aten._jagged_to_padded_dense_forward(values, offsets, [longest], padding)
    expected = torch.stack([F.pad(x, (0, 0, 0, 71), value=padding)[:longest] for x in values.split(lengths)])
    assert torch.equal(ours, expected) and ours.is_contiguous()
    padded = data.draw(views(list(ours.shape), st.just(dtype)))
    with served("_padded_dense_to_jagged_forward", real_tiles=True):
        ours = aten._padded_dense_to_jagged_forward(padded, offsets, len(values))
    assert torch.equal(ours, torch.cat([F.pad(x, (0, 0, 0, 71))[:length] for x, length in zip(padded, lengths)]))


def test_tokens_are_padded():
    tokens, offsets = torch.arange(7, device=DEVICE), [tensor([0, 2, 7], torch.int64)]
    assert_served(aten._jagged_to_padded_dense_forward.default, tokens, offsets, [6], -100.0)


def test_a_nested_tensor_is_padded_with_its_gradient():
    values, offsets = randn(7, 3).requires_grad_(), tensor([0, 2, 7], torch.int64)
    with served("_jagged_to_padded_dense_forward", "_padded_dense_to_jagged_forward"):
        padded = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=5).to_padded_tensor(0)
        (padded.square().sum() / 2).backward()
    assert padded.shape == (2, 5, 3) and torch.equal(values.grad, values)


@stops_the_device
@pytest.mark.parametrize("offsets", [[0, 5], [-1, 2], [3, 2]])
def test_bad_offsets_stop_the_kernel(offsets):
    with pytest.raises(RuntimeError, match="out of bounds"), served("_jagged_to_padded_dense_forward"):
        aten._jagged_to_padded_dense_forward(randn(4, 2), [tensor(offsets, torch.int64)], [9])


@examples(12)
@given(st.data(), st.sampled_from([1, 2, 50, 700]), st.lists(st.integers(1, 3), max_size=2), any_dtype, st.booleans())
def test_unique_slices(data, count, sides, dtype, asks):
    dim = data.draw(st.integers(0, len(sides)))
    x = data.draw(views([*sides[:dim], count, *sides[dim:]], st.just(dtype)))
    x.copy_(randn(*x.shape).mul(0.6).round())  # With zeros of both signs.
    assert_quickly_served(aten.unique_dim.default, x, dim, True, asks, not asks)
    assert_quickly_served(aten.unique_dim_consecutive.default, x, dim - x.ndim, not asks, asks)


def test_unique_slices_with_nan_come_last():
    with served("unique_dim"):
        values = tensor([[math.nan, 0], [1, 2], [math.nan, 0], [1, 2]]).unique(dim=0)
    torch.testing.assert_close(values, tensor([[1, 2], [math.nan, 0], [math.nan, 0]]), equal_nan=True)


def test_unique_slices_as_cuda_returns_them():
    edges = tensor([[2, 0, 2, 0], [1, 5, 1, 4]], torch.int64)
    with served_as_on_a_gpu("unique_dim"):
        values, inverse, counts = aten.unique_dim(edges, 1)
    assert (
        values.tolist() == [[0, 0, 2], [4, 5, 1]] and values.is_contiguous() and inverse.shape == counts.shape == (0,)
    )


@examples(15)
@given(st.data(), shapes(0, 3), st.booleans())
def test_hashes(data, shape, keepdim):
    dims = data.draw(st.lists(st.sampled_from(range(max(len(shape), 1))), unique=True))
    assert_served(aten.hash_tensor.default, data.draw(views(shape)), dims, keepdim=keepdim)


@examples(10)
@given(st.data(), st.sampled_from([1, 3]), st.sampled_from([1, 70]), st.sampled_from([1, 4]), st.sampled_from([5, 48]))
def test_heads(data, batch, tokens, heads, width):
    dtype = data.draw(float_dtype)
    packed, bias = (
        data.draw(views([batch, tokens, 3 * heads * width], st.just(dtype))),
        randn(3 * heads * width, dtype=dtype),
    )

    def in_torch(packed, bias):
        wide = torch.promote_types(packed.dtype, torch.float32)
        q, k, v = (packed.to(wide) + bias).view(batch, tokens, 3, heads, width).permute(2, 0, 3, 1, 4)
        return [x.to(packed.dtype) for x in (q * tensor(width**-0.5, dtype).item(), k, v)]

    with served("_transform_bias_rescale_qkv", real_tiles=True):
        ours = aten._transform_bias_rescale_qkv(packed, bias, heads)
    assert all(x.is_contiguous() for x in ours)
    assert_accurate(list(ours), in_torch, packed, bias)


@examples(10)
@given(st.data(), shapes(1, 3), st.integers(1, 3), wide_float)
def test_linear_combinations(data, shape, sums, dtype):
    stack, weights = (data.draw(views(each, st.just(dtype))) for each in (shape, [sums, shape[0]]))
    assert_quickly_served(aten._compute_linear_combination.default, stack, weights)


@examples(10)
@given(st.lists(st.sampled_from([1, 7, 5000]), min_size=1, max_size=3), float_dtype, st.booleans(), st.booleans())
def test_adagrad(sizes, dtype, maximize, lr_is_tensor):
    params, grads, totals = ([randn(size, dtype=dtype) for size in sizes] for _ in range(3))
    steps, totals = [tensor(step + 1) for step in range(len(sizes))], [x.abs() for x in totals]
    overload, lr = (
        (aten._fused_adagrad_.tensor_lr, tensor(0.1)) if lr_is_tensor else (aten._fused_adagrad_.default, 0.1)
    )
    settings = {"lr_decay": 0.3, "weight_decay": 0.1 * maximize, "eps": 1e-6, "maximize": maximize}
    assert_served(overload, params, grads, totals, steps, lr=lr, **settings)


@pytest.mark.parametrize("found_inf", [0, 1])
def test_adagrad_unscales_or_skips(found_inf):
    param, grad, total = tensor([1]), tensor([24]), tensor([16])
    settings = {"lr": 0.5, "lr_decay": 0, "weight_decay": 0, "eps": 0, "maximize": False}
    with served("_fused_adagrad_"):
        aten._fused_adagrad_(
            [param], [grad], [total], [tensor(1)], **settings, grad_scale=tensor(8), found_inf=tensor(found_inf)
        )
    torch.testing.assert_close(torch.cat([param, grad, total]), tensor([1, 24, 16] if found_inf else [0.7, 3, 25]))


@pytest.mark.parametrize(
    "x",
    [torch.tensor(True), torch.tensor([[math.nan]]), torch.tensor([256]), torch.tensor(1e-300, dtype=torch.float64)],
)
def test_an_assertion_that_holds(x, executor):
    with served("_assert_async"):
        assert torch._assert_async(x.to(DEVICE)) is torch._assert_async(x.to(DEVICE), "why") is None


@stops_the_device
@pytest.mark.parametrize("message", [(), ("",), ("the mask is empty",)])
def test_an_assertion_that_fails(message):
    with pytest.raises(RuntimeError) as stock:
        torch._assert_async(tensor(-0.0), *message)
    with pytest.raises(RuntimeError) as ours, served("_assert_async"):
        torch._assert_async(tensor(-0.0), *message)
    assert str(ours.value) == str(stock.value) and not tritops.stats()["_assert_async"].handed_back


@pytest.mark.skipif("_upsample_lanczos2d_aa" not in tritops.list_ops(), reason="this torch lacks it")
@examples(8)
@given(st.data(), *[st.lists(st.integers(1, 40), min_size=2, max_size=2)] * 2)
def test_lanczos(data, sides, resized):
    x, grad = (data.draw(views([2, 3, *each], wide_float)) for each in (sides, resized))
    assert_quickly_served(aten._upsample_lanczos2d_aa.default, x, resized, False)
    assert_quickly_served(aten._upsample_lanczos2d_aa_backward.default, grad, resized, list(x.shape), False)
