"""FlagGems' spellings give what the functions beneath them give."""

import pytest
import torch
from torch.nn import functional as F

from tests.serving.test_activations import glu
from tests.serving.test_experts import layer, looped
from tests.serving.ways import assert_rounded, each_way, kernels
from tests.support import randn
from tritops import fused
from tritops.compat.gems import layers


@pytest.mark.parametrize("name, activation", [("swiglu", "silu"), ("geglu", "gelu_tanh"), ("reglu", "relu")])
def test_gates_and_their_gradients(name, activation):
    x, grad = randn(3, 10).requires_grad_(), randn(3, 5)
    with kernels("act_and_mul", "act_and_mul_backward"):
        result, found = getattr(layers, name)(x), getattr(layers, f"d{name}")(grad, x)
    assert_rounded(result, exact := glu(x.double(), activation))
    assert_rounded(found, *torch.autograd.grad(exact, x, grad.double()))
    with pytest.raises(NotImplementedError, match="quantizer"):
        getattr(layers, name)(x, object())


@each_way
def test_a_gate_with_a_limit_or_a_result_of_the_callers(way):
    x, y = randn(4, 9) * 3, randn(9) * 3
    with way("clamped_swiglu_"):
        clamped, out = layers.silu_and_mul_with_clamp(x, y, 1.5), x.clone()
        assert layers.silu_and_mul_out(out, y, out) is out
        layers.silu_and_mul_with_clamp(leaf := x.clone().requires_grad_(), y, 1.5).sum().backward()
    assert_rounded(clamped, F.silu(x.double().clamp(max=1.5)) * y.clamp(-1.5, 1.5))
    assert_rounded(out, F.silu(x.double()) * y)
    assert torch.equal(leaf.grad == 0, x > 1.5)


def test_grouped_topk_takes_its_own_keyword_and_any_bias():
    scores, bias = randn(3, 8), randn(1, 8)
    options = {"topk_group": 2, "topk": 3, "renormalize": True, "routed_scaling_factor": 2.0, "scoring_func": 1}
    with kernels("grouped_topk"):
        found = layers.grouped_topk(scores, n_group=4, bias=bias, **options)
        torch.testing.assert_close(found, fused.grouped_topk(scores, 4, bias=bias[0], **options))


def test_the_three_forms_of_the_experts():
    x, *rest = layer(5, 16, 3, 8, 2)
    biases, unquantized = (randn(3, 16), randn(3, 16)), ("silu", *[False] * 6, 3, *[None] * 5)
    expected = looped(x, *rest, "silu", *biases)
    with kernels("fused_experts", "fused_experts_"):
        whole = layers.fused_experts_impl(x, *rest, w1_bias=biases[0], w2_bias=biases[1])
        apart = layers.outplace_fused_experts(x, *rest, *unquantized, *biases)
        assert layers.inplace_fused_experts(x, *rest, *unquantized, *biases) is None
    for result in whole, apart, x:
        assert_rounded(result, expected, 3)


@pytest.mark.parametrize("option", ["use_int8_w8a8", "use_int4_w4a16", "per_channel_quant", "a1_scale", "w2_zp"])
def test_other_quantized_experts_raise(option):
    with pytest.raises(NotImplementedError, match=option):
        layers.fused_experts_impl(*layer(5, 16, 3, 8, 2), **{option: True})
