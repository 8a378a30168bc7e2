"""Every engine over generated shapes, strides, offsets and dtypes, with the tiles that a GPU would use."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.oracle import check
from tests.support import DEVICE, ON_GPU, assert_accurate, examples, randn, served
from tritops.engines.layout import SMALL
from tritops.runtime.dtypes import ALL, FLOATS

aten = torch.ops.aten
any_dtype, float_dtype = (st.sampled_from(sorted(dtypes, key=str)) for dtypes in (ALL, FLOATS))


@st.composite
def shapes(draw, min_rank=0, max_rank=5):
    """Small shapes, and ones just large enough for the kernels that use whole vectors."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8]), min_size=min_rank, max_size=max_rank))
    if shape and draw(st.booleans()):
        while math.prod(shape) <= SMALL:
            shape[draw(st.integers(0, len(shape) - 1))] *= draw(st.sampled_from([2, 3, 4]))
        shape[-1] += draw(st.sampled_from([0, 0, 1]))
    return shape


@st.composite
def views(draw, shape, dtypes=any_dtype):
    """Random values, perhaps permuted, with gaps, or off the vector grid."""
    order = draw(st.one_of(st.just(list(range(len(shape)))), st.permutations(range(len(shape)))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] + draw(st.sampled_from([0, 0, 0, 1]))
    offset, dtype = draw(st.sampled_from([0, 0, 1, 8])), draw(dtypes)
    values = randn(step + offset) * 4
    return (values if dtype.is_floating_point else values.long()).to(dtype).as_strided(shape, strides, offset)


@st.composite
def broadcast_views(draw, shape, dtypes=any_dtype):
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    view = draw(views([draw(st.sampled_from([size, size, 1])) for size in kept], dtypes))
    return view.expand(kept) if draw(st.booleans()) else view


def assert_served(overload, *args, **kwargs):
    assert check(overload, *args, real_tiles=True, **kwargs) == "served"


@examples(50)
@given(st.data(), shapes(), st.sampled_from([aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.lt.Tensor]))
def test_pointwise_promotes_broadcasts_and_lays_out_as_pytorch(data, shape, overload):
    assert_served(overload, data.draw(broadcast_views(shape)), data.draw(broadcast_views(shape)))


@examples(20)
@given(st.data(), shapes(), st.sampled_from([True, 3, 0.3, -2.5e4]))
def test_pointwise_with_scalars(data, shape, scalar):
    assert_served(aten.mul.Tensor, data.draw(views(shape)), scalar)


@examples(20)
@given(st.data(), shapes())
def test_in_place_and_out_write_only_their_own_elements(data, shape):
    x = data.draw(views(shape, float_dtype))
    assert_served(aten.sub_.Tensor, x, data.draw(broadcast_views(shape, st.just(x.dtype))), alpha=2)
    assert_served(aten.mul.out, x, x, out=data.draw(views(shape, st.just(x.dtype))))
    assert_served(aten.add_.Tensor, x, x)


@examples(20)
@given(st.data(), shapes())
def test_copy_casts_between_any_layouts(data, shape):
    target, source = data.draw(views(shape)), data.draw(broadcast_views(shape))
    source = source.abs() if target.dtype is torch.uint8 and source.is_floating_point() else source
    assert_served(aten.copy_.default, target, source)
    assert_served(aten._to_copy.default, source, dtype=target.dtype)


@given(st.data(), shapes(1, 4), st.integers(1, 6))
def test_cat(data, shape, parts):
    dim, dtype = data.draw(st.integers(0, len(shape) - 1)), data.draw(any_dtype)
    assert_served(aten.cat.default, [data.draw(views(shape, st.just(dtype))) for _ in range(parts)], dim)


@examples(24)
@given(st.data(), shapes(1), st.booleans())
def test_reductions_over_any_dimensions(data, shape, keepdim):
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    overload = data.draw(st.sampled_from([aten.sum.dim_IntList, aten.amax.default, aten.any.dims]))
    assert_served(overload, data.draw(views(shape, st.sampled_from([torch.int32, torch.float64]))), dims, keepdim)
    assert_served(aten.var_mean.correction, data.draw(views(shape, float_dtype)), dims, correction=0, keepdim=keepdim)


@examples(12)
@given(st.data(), shapes(1))
def test_positions_of_extremes(data, shape):
    x, dim = data.draw(views(shape, float_dtype)), data.draw(st.integers(0, len(shape) - 1))
    assert_served(aten.min.dim, x, dim)
    assert_served(aten.argmax.default, x)


@examples(20)
@given(st.data(), shapes(1, 4))
def test_cumsum(data, shape):
    x = data.draw(views(shape, st.sampled_from([torch.float64, torch.int16, torch.bool])))
    assert_served(aten.cumsum.default, x, data.draw(st.integers(0, len(shape) - 1)))


@examples(25)
@given(st.data(), shapes(1, 4), st.booleans())
def test_softmax(data, shape, logarithm):
    x, dim = data.draw(views(shape, float_dtype)), data.draw(st.integers(0, len(shape) - 1))
    forward = aten._log_softmax.default if logarithm else aten._softmax.default
    backward = aten._log_softmax_backward_data.default if logarithm else aten._softmax_backward_data.default
    assert_served(forward, x, dim, False)
    assert_served(backward, data.draw(views(shape, st.just(x.dtype))), forward(x, dim, False), dim, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("height, width", [(300, 1), (70, 768), (9, 4099), (5, 8200), (3, 50_257), (2, 262_144)])
def test_rows_of_every_width(height, width, dtype):
    x, grad, weight = randn(height, width, dtype=dtype), randn(height, width, dtype=dtype), randn(width, dtype=dtype)
    assert_served(aten._log_softmax.default, x, 1, False)
    assert_served(aten._log_softmax_backward_data.default, grad, x.log_softmax(1), 1, dtype)
    assert_served(aten.native_layer_norm.default, x, [width], weight, weight, 1e-5)
    _, mean, rstd = aten.native_layer_norm(x, [width], weight, weight, 1e-5)
    assert_served(aten.native_layer_norm_backward.default, grad, x, [width], mean, rstd, weight, weight, [True] * 3)


@pytest.mark.parametrize("width", [5, 768, 20_001])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm_and_its_gradients(width, weighted):
    def with_gradients(function, grad, *inputs):
        result = function(*(x.requires_grad_() for x in inputs))
        return result, torch.autograd.grad(result, inputs, grad)

    def formula(x, weight=1):
        return x * (x.square().mean(1, keepdim=True) + 1e-3).rsqrt() * weight

    inputs = [randn(*shape, dtype=torch.float64) for shape in [(9, width)] * 2 + [(width,)] * weighted]
    with served("_fused_rms_norm", "_fused_rms_norm_backward", real_tiles=True):
        ours = with_gradients(lambda x, *weight: F.rms_norm(x, [width], *weight, eps=1e-3), *inputs)
    assert_accurate(ours, with_gradients, formula, *inputs)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (9, 16, 31, 33)])
def test_cudnn_batch_norm_agrees_with_the_native_one(shape, memory_format):
    x, grad = (randn(*shape).contiguous(memory_format=memory_format) for _ in range(2))
    weight, bias, *running = (randn(shape[1]).abs() for _ in range(4))
    before = [vector.clone() for vector in running]

    def native(x, weight, bias, *running):
        return *aten.native_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5), *running

    with served("cudnn_batch_norm", "cudnn_batch_norm_backward", real_tiles=True):
        y, mean, rstd, reserve = aten.cudnn_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5)
        ours = aten.cudnn_batch_norm_backward(x, grad, weight, *running, mean, rstd, 1e-5, reserve)
    assert y.stride() == ours[0].stride() == x.stride()
    assert_accurate((y, mean, rstd, *running), native, x, weight, bias, *before)
    assert_accurate(
        ours, aten.native_batch_norm_backward, grad, x, weight, *running, mean, rstd, True, 1e-5, [True] * 3
    )
    if ON_GPU:  # cuDNN's own backward can follow our forward.
        theirs = aten.cudnn_batch_norm_backward(x, grad, weight, *running, mean, rstd, 1e-5, reserve)
        torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=1e-4)


@examples(15)
@given(st.data(), shapes(1, 4))
def test_gather_and_index_select(data, shape):
    x, dim = data.draw(views(shape)), data.draw(st.integers(0, len(shape) - 1))
    assert_served(aten.gather.default, x, dim, torch.randint(shape[dim], shape, device=DEVICE))
    assert_served(aten.index_select.default, x, dim, torch.randint(shape[dim], (2 * shape[dim],), device=DEVICE)[::2])


@examples(10)
@given(st.integers(1, 600), st.integers(1, 40), st.sampled_from([1, 8, 300]), st.integers(-1, 0), float_dtype)
def test_embedding_backward_with_frequent_tokens(count, rows, width, padding, dtype):
    tokens = (rows ** torch.rand(count, device=DEVICE)).long() - 1
    assert_served(aten.embedding_dense_backward.default, randn(count, width, dtype=dtype), tokens, rows, padding, False)


@examples(12)
@given(st.data(), st.lists(st.integers(2, 9), min_size=4, max_size=5))
def test_adaptive_pool_and_its_gradient(data, shape):
    shape[-4] *= data.draw(st.sampled_from([1, 1, SMALL // math.prod(shape) + 1]))
    x = data.draw(views(shape, float_dtype))
    counts = [data.draw(st.integers(1, size + 1)) for size in shape[-3:]]
    expected, indices = aten.adaptive_max_pool3d(x.contiguous(), counts)
    grad = data.draw(views(expected.shape, st.just(x.dtype)))
    with served("adaptive_max_pool3d", "adaptive_max_pool3d_backward", real_tiles=True):
        pooled, result = aten.adaptive_max_pool3d(x, counts), aten.adaptive_max_pool3d_backward(grad, x, indices)
    torch.testing.assert_close(pooled, (expected, indices), rtol=0, atol=0)

    def rounded_once(grad):
        return aten.adaptive_max_pool3d_backward(grad.double(), x.double().contiguous(), indices).to(grad.dtype)

    assert_accurate(result, rounded_once, grad.contiguous())


@examples(10)
@given(st.data(), st.sampled_from([torch.contiguous_format, torch.channels_last]), st.booleans())
def test_sliding_pool_and_its_gradient(data, memory_format, ceil_mode):
    pairs = [st.lists(st.integers(low, high), min_size=2, max_size=2) for low, high in ((2, 3), (1, 4), (0, 1), (1, 2))]
    window = [*map(data.draw, pairs), ceil_mode]
    x = randn(data.draw(st.sampled_from([2, 176])), data.draw(st.sampled_from([3, 8])), 9, 7).contiguous(
        memory_format=memory_format
    )
    assert_served(aten.max_pool2d_with_indices.default, x, *window)
    pooled, indices = aten.max_pool2d_with_indices(x, *window)
    assert_served(aten.max_pool2d_with_indices_backward.default, pooled, x, *window, indices)


@examples(10)
@given(st.data(), st.lists(st.sampled_from([5, 64, 131, 264]), min_size=3, max_size=3))
def test_products_with_unaligned_rows(data, sizes):
    dtype = st.just(data.draw(st.sampled_from([torch.float16, torch.bfloat16])))
    a, b, bias = (data.draw(views(shape, dtype)) for shape in (sizes[:2], sizes[1:], sizes[2:]))
    assert_served(aten.mm.default, a, b)
    assert_served(aten.addmm.default, bias, a, b, beta=0.5, alpha=2)
