"""Quantization against PyTorch's casts: bit for bit where the input is exact, and to the nearest code elsewhere."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.serving.test_activations import glu
from tests.serving.ways import BRAIN, DTYPES, SINGLE, WAYS, each_way, kernels
from tests.support import examples, fused_by_us, randn, tensor
from tritops import fused
from tritops.compat.gems import layers

FP8, INT8 = torch.float8_e4m3fn, torch.int8
LARGEST = {FP8: 448, INT8: 127}
FLOORS = {FP8: 2**-9, INT8: 127 * 2**-23}
CODES, FLOATS = st.sampled_from(list(LARGEST)), st.sampled_from(DTYPES)
SIZES = st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(1, 140))


def cast(quotient, dtype):
    return (quotient.clamp(-448, 448) if dtype is FP8 else quotient.round().clamp(-128, 127)).to(dtype).float()


def assert_quantized(results, exact, dtype, group, floor, bound=torch.inf, slack=0.0):
    """`slack` is the relative error of the values that were quantized."""
    (codes, scales), groups = results, exact.double().unflatten(-1, (exact.shape[-1] // group, group))
    expected = groups.abs().amax(-1).clamp(max=bound).clamp(min=floor).float().double() / LARGEST[dtype]
    assert (codes.dtype, codes.shape) == (dtype, exact.shape)
    torch.testing.assert_close(scales, expected.float(), rtol=slack, atol=0)
    quotient, found = (groups / scales[..., None]).float().flatten(-2), codes.float()
    low, high = (cast(quotient + side * slack * quotient.abs(), dtype) for side in (-1, 1))
    assert ((low <= found) & (found <= high)).all()


def activations(tokens, width, dtype):
    """Rows of very different sizes, of which one is zero, cut from wider ones."""
    x = (randn(tokens, width + 8) * 4 ** randn(tokens, 1).mul(2).clamp(-5, 3)).to(dtype)[:, :width]
    x[1:2] = 0
    return x


@examples(12)
@given(SIZES, FLOATS, CODES, st.booleans())
@example((70, 4, 128), BRAIN, FP8, True)
def test_groups(sizes, dtype, code, column_major):
    tokens, count, group = sizes
    x = activations(tokens, count * group, dtype)
    for way in WAYS:
        with way("quantize"):
            results = fused.per_token_group_quant_fp8(x, group, 1e-4, code, column_major)
            batched = fused.per_token_group_quant_int8(x[None], group)
        assert_quantized(results, x, code, group, 1e-4)
        assert_quantized(batched, x[None], INT8, group, 1e-10)
        assert (results[1].T if column_major else results[1]).is_contiguous()


@examples(8)
@given(st.integers(0, 5), st.integers(1, 300), FLOATS)
@example(2, 20001, BRAIN)
def test_tokens_and_whole_tensors(tokens, width, dtype):
    x = activations(tokens, width, dtype)
    for way in WAYS:
        with way("quantize", "fp8_scale", "quantize_static"):
            bounded = fused.scaled_fp8_quant(x, scale_ub=tensor([1.5]), use_per_token_if_dynamic=True)
            *integers, zero_point = fused.scaled_int8_quant(x)
            codes, scale = fused.scaled_fp8_quant(x)
        assert_quantized(bounded, x, FP8, width, FLOORS[FP8], 1.5)
        assert_quantized(integers, x, INT8, width, 1e-30)
        assert zero_point is None and scale > 0
        if tokens:
            assert_quantized((codes.flatten(), scale), x.flatten(), FP8, x.numel(), 1e-30)


@pytest.mark.parametrize("way", [*WAYS, fused_by_us])  # The interpreter's own device has no instruction for fp8.
@pytest.mark.parametrize("scale", [1.0, 3.0, 0.013, 7 / 448])
def test_every_bf16_number_rounds_as_its_quotient_does(scale, way):
    x, scale = tensor(range(-(1 << 15), 1 << 15), torch.int16).view(BRAIN), tensor([scale])
    with way("quantize_static"):
        results = fused.scaled_fp8_quant(x, scale)[0], fused.scaled_int8_quant(x, scale)[0]
    for codes in results:
        assert torch.equal(codes.float()[x == x], cast(x.float() / scale, codes.dtype)[x == x])
    assert results[0].float()[x != x].isnan().all()


@each_way
def test_scales_that_are_powers_of_two_and_values_that_are_not_finite(way):
    x = tensor([[448, 1, 449, 2], [0, 0, 3, -0.5], [torch.nan, 1, torch.inf, 1]])
    with way("quantize"):
        codes, scales = layers.per_token_group_quant_fp8(x, 2, scale_ue8m0=True)
    assert scales[:2].tolist() == [[1, 2], [2**-33, 2**-7]] and not scales[2].isfinite().any()
    restored = codes.float() * scales.repeat_interleave(2, 1)
    assert restored[:2].tolist() == [[448, 1, 448, 2], [0, 0, 3, -0.5]] and restored[2].isnan().all()


@examples(8)
@given(SIZES, FLOATS, CODES)
@example((70, 4, 128), BRAIN, FP8)
def test_after_a_gate(sizes, dtype, code):
    tokens, count, group = sizes
    x = randn(tokens, 2 * count * group, dtype=dtype)
    for way in WAYS:
        with way("quantize"):
            results = fused.silu_and_mul_per_block_quant(x, group, code, tensor(2.0), True)
        assert_quantized(results, glu(x.double(), "silu"), code, group, FLOORS[code], 2.0, slack=2e-6)


@examples(12)
@given(SIZES, FLOATS, CODES, st.booleans())
@example((70, 4, 128), BRAIN, FP8, True)
@example((2, 1, 20001), SINGLE, INT8, True)
def test_after_a_norm(sizes, dtype, code, has_residual):
    tokens, count, group = sizes
    x, weight, stream = activations(tokens, count * group, dtype), randn(count * group), randn(tokens, count * group)
    total = x + stream.to(dtype) if has_residual else x
    exact = F.rms_norm(total.double(), weight.shape, weight.double(), 1e-3)
    for way in WAYS:
        residual = stream.to(dtype, copy=True) if has_residual else None
        with way("rms_norm_quantize"):
            results = fused.rms_norm_per_block_quant(x, weight, 1e-3, code, [1, group], None, residual)
        assert_quantized(results, exact, code, group, FLOORS[code], slack=2e-6)
        assert residual is None or torch.equal(residual, total)


def test_a_norm_with_a_scale_for_each_token_takes_one_launch(launches):
    x, weight = randn(2, 3, 40), randn(40)
    with kernels("rms_norm_quantize"):
        codes, scales = fused.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FP8, tensor([1.0]))
    exact = F.rms_norm(x.double(), [40], weight.double(), 1e-6).view(6, 40)
    assert_quantized((codes.view(6, 40), scales), exact, FP8, 40, FLOORS[FP8], 1.0, slack=2e-6)
    assert len(launches) == 1
