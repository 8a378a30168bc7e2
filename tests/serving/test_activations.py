"""The gated activations of one tensor, and their gradients."""

import functools

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.serving.ways import BRAIN, DTYPES, WAYS, assert_rounded, kernels
from tests.support import examples, randn
from tritops import fused

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def glu(x, activation):
    half = x.shape[-1] // 2
    return ACTIVATIONS[activation](x[..., :half]) * x[..., half:]


@examples(15)
@given(
    st.lists(st.integers(0, 5), max_size=2),
    st.integers(0, 70),
    st.sampled_from(DTYPES),
    st.sampled_from(list(ACTIVATIONS)),
)
@example([33], 1024, BRAIN, "silu")
def test_act_and_mul_and_its_gradient(rows, half, dtype, activation):
    x, grad = randn(*rows, 2 * half, dtype=dtype).requires_grad_(), randn(*rows, half, dtype=dtype)
    exact = glu(wide := x.double(), activation)
    for way in WAYS:
        with way("act_and_mul", "act_and_mul_backward"):
            [found] = torch.autograd.grad(result := fused.act_and_mul(x, activation), x, grad)
        assert result.dtype is found.dtype is dtype
        assert_rounded(result, exact)
        assert_rounded(found, *torch.autograd.grad(exact, wide, grad.double(), retain_graph=True))


def test_the_layers_of_two_tensors_take_one():
    x = randn(3, 10) * 3
    with kernels("act_and_mul"):
        results = fused.SiluAndMul()(x), fused.GeluAndMul()(x), fused.GeluAndMul("tanh")(x)
    for result, activation in zip(results, ACTIVATIONS):
        assert_rounded(result, glu(x.double(), activation))
