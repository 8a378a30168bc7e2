"""The fused layer of experts against a loop over the pairs in fp64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.serving.test_activations import ACTIVATIONS, glu
from tests.serving.ways import BRAIN, DTYPES, HALF, SINGLE, WAYS, assert_rounded, each_way, kernels
from tests.support import DEVICE, examples, fused_by_us, randn, tensor
from tritops import fused
from tritops.compat.gems import layers


def layer(tokens, width, experts, inner, top_k, dtype=SINGLE):
    """Expert 1 gets no token, and some indices name no expert."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=DEVICE)
    w1, w2 = randn(experts, 2 * inner, width) / width**0.5, randn(experts, width, inner) / inner**0.5
    w1[1:2] = w2[1:2] = torch.nan
    return randn(tokens, width, dtype=dtype), w1.to(dtype), w2.to(dtype), randn(tokens, top_k), ids.where(ids != 1, 0)


def looped(x, w1, w2, weights, ids, activation="silu", w1_bias=None, w2_bias=None):
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w1)):
        token, slot = torch.where(ids == expert)
        rows = x[token].double() @ w1[expert].double().T + (0 if w1_bias is None else w1_bias[expert])
        rows = glu(rows, activation) @ w2[expert].double().T + (0 if w2_bias is None else w2_bias[expert])
        result.index_add_(0, token, rows * weights[token, slot, None])
    return result


@examples(12)
@given(
    st.tuples(st.integers(0, 40), st.integers(1, 70), st.integers(1, 5), st.integers(1, 40), st.integers(1, 3)),
    st.sampled_from(DTYPES),
    st.sampled_from(list(ACTIVATIONS)),
    st.booleans(),
)
@example((3, 264, 4, 72, 2), BRAIN, "silu", False)
@example((150, 136, 3, 136, 2), HALF, "gelu", True)
def test_fused_experts(sizes, dtype, activation, biased):
    _, w1, w2, *_ = arguments = layer(*sizes, dtype)
    biases = {name: randn(*w.shape[:2], dtype=dtype) for name, w in (("w1_bias", w1), ("w2_bias", w2)) if biased}
    for way in WAYS:
        with way("fused_experts"):
            result = fused.fused_experts(*arguments, activation=activation, **biases)
        assert result.dtype is dtype
        assert_rounded(result, looped(*arguments, activation, **biases), 3)


@each_way
def test_in_place_with_the_experts_of_one_device(way):
    x, w1, w2, weights, _ = layer(20, 24, 3, 8, 3)
    names, ids = [-1, 2, -1, 0, 3, 9], torch.randint(-2, 8, (20, 3), device=DEVICE)
    local = tensor([[names[index] if 0 <= index < 6 else -1 for index in row] for row in ids.tolist()], torch.int64)
    expected = looped(x, w1, w2, weights, local)
    with way("fused_experts_"):
        result = fused.fused_experts(x, w1, w2, weights, ids, True, "silu", False, 6, tensor(names, torch.int32))
    assert result is x
    assert_rounded(x, expected, 3)


def test_the_weight_on_the_input():
    x, w1, w2, weights, ids = arguments = layer(9, 24, 3, 8, 1)
    with kernels("fused_experts"):
        result = fused.fused_experts(*arguments, apply_router_weight_on_input=True)
    assert_rounded(result, looped(x * weights, w1, w2, torch.ones_like(weights), ids), 3)


def in_blocks(weight):
    """Small whole codes, scales that are powers of two, and what they stand for."""
    scales = 2 ** (randn(len(weight), *(size // 128 for size in weight.shape[1:])).round() - 4)
    spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
    codes = (weight.float() * 16).round().clamp(-2, 2).to(torch.float8_e4m3fn)
    return codes, scales, codes.double() * spread


def rounded_to_fp8(rows):
    groups = rows.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True) / tensor(448)
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)


@pytest.mark.parametrize("way", [*WAYS, fused_by_us])  # The interpreter's own device widens fp8.
@pytest.mark.parametrize("sizes", [(0, 128, 2, 128, 1), (5, 256, 4, 128, 2), (90, 128, 3, 256, 2)], ids=str)
def test_experts_in_fp8(sizes, way):
    """The first product is exact even in the few bits of a matrix unit, so both sides quantize the same rows."""
    x, *matrices, weights, ids = layer(*sizes, BRAIN)
    x = (x * 3).round().clamp(-7, 7)
    x[:, ::128] = 7
    x *= (2 ** randn(len(x), x.shape[1] // 128).round().sub(2)).repeat_interleave(128, 1)
    (w1, w1_scale, up), (w2, w2_scale, down) = map(in_blocks, matrices)
    options = {"use_fp8_w8a8": True, "w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [128, 128]}
    with way("fused_experts"):
        result = layers.fused_experts_impl(x, w1, w2, weights, ids, **options)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for token, slot in ((ids >= 0) & (ids < len(up))).nonzero().tolist():
        both = (rounded_to_fp8(x[token, None]) @ up[ids[token, slot]].T).to(BRAIN).double()
        expected[token] += weights[token, slot] * down[ids[token, slot]] @ rounded_to_fp8(glu(both, "silu"))[0]
    assert_rounded(result, expected, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 4096])
def test_a_realistic_layer_in_a_graph_that_follows_new_indices(tokens):
    *_, ids = arguments = layer(tokens, 2048, 128, 768, 8, BRAIN)
    with kernels("fused_experts"):
        fused.fused_experts(*arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = fused.fused_experts(*arguments)
    ids.random_(2, 128)
    graph.replay()
    assert_rounded(result, looped(*arguments), 3)
