"""The rarer element-wise ops, activations and losses, at their edge values and in any layout."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tritops
from tests.engines.test_properties import any_dtype, assert_served, broadcast_views, float_dtype, shapes, views
from tests.fusion.comparing import assert_fuses
from tests.oracle import check
from tests.support import DEVICE, examples, randn, served, tensor
from tritops.runtime.dtypes import FLOATS, INTEGERS

aten = torch.ops.aten
SHIFTS = "__lshift__", "__rshift__", "__ilshift__", "__irshift__"
ELSEWHERE = dict.fromkeys((*SHIFTS, "glu_jvp", "glu_backward_jvp"), "ops/test_rarer_formulas.py")
each_float, each_integer = (
    pytest.mark.parametrize("dtype", sorted(dtypes, key=str), ids=str) for dtypes in (FLOATS, INTEGERS)
)


def large_calls(empty):
    x, half, whole = empty(4096, 1024), empty(4096, 512), empty(4096, 1024, dtype=torch.int64)
    return [
        (aten.__lshift__.Scalar, whole, 3),
        (aten.gcd.default, whole, empty(1024, 4096, dtype=torch.int64).t()),
        (aten.glu_jvp.default, half, x, x, 1),
        (aten.glu_backward_jvp.default, x, half, x, half, x, 1),
        (aten.huber_loss.default, x, x, 1, 0.5),
    ]


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny * info.eps, info.tiny, 0.5, 1.0, 3.0, info.max, inf]
    return tensor([*sizes, *(-size for size in sizes), nan], dtype)


def assert_identical(name, *arguments):
    """To the sign of each zero."""
    expected = getattr(aten, name)(*arguments)
    with served(name):
        ours = getattr(aten, name)(*arguments)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
    for a, b in zip(ours, expected) if name == "frexp" else [(ours, expected)]:
        assert torch.equal(a.signbit() & (a == a), b.signbit() & (b == b))


@each_float
def test_the_parts_of_numbers(dtype):
    x = edges(dtype)
    for name in "frexp", "isposinf", "isneginf", "nan_to_num":
        assert_identical(name, x)
    assert_identical("nan_to_num", x, 2.5, None, -7.0)
    assert_identical("signbit", x[:-1])
    assert_identical("copysign", x[:, None], x[:-1])
    for name in "nextafter", "heaviside":
        assert_identical(name, x[:, None], x)


@each_float
def test_logarithms_and_activations_at_the_edges(dtype):
    x = edges(dtype)
    for overload in aten.logaddexp.default, aten.logaddexp2.default, aten.xlogy.Tensor, aten.special_xlog1py.default:
        assert_served(overload, x[:, None], x)
    for overload in aten.special_entr, aten.logit, aten.hardshrink, aten.softshrink, aten.log_sigmoid_forward:
        assert_served(overload.default, x)
    for eps in None, 0.25:
        assert_served(aten.logit.default, x, eps)
        assert_served(aten.logit_backward.default, torch.ones_like(x), x, eps)


@each_integer
def test_divisors_and_multiples(dtype):
    """Neighbours in Fibonacci's sequence take Euclid longest."""
    most, slowest = torch.iinfo(dtype).max, [1, 2]
    while sum(slowest) <= most:
        slowest = [slowest[1], sum(slowest)]
    x = tensor([0, 1, 6, 12, 100, most, *slowest, *[-18, -most] * dtype.is_signed], dtype)
    for name in "gcd", "lcm":
        assert_identical(name, x[:, None], x)


@each_integer
def test_shifts(dtype):
    """`__lshift__` and `__rshift__`, and `__ilshift__` and `__irshift__`, which work in place."""
    x, counts = (randn(70) * 50).long().to(dtype), torch.arange(70, device=DEVICE).to(dtype)
    for name in SHIFTS:
        assert_served(getattr(aten, name).Tensor, x, counts)
        assert_served(getattr(aten, name).Scalar, x, 3)


@examples(12)
@given(st.data(), shapes(), st.sampled_from([aten.copysign.Tensor, aten.xlogy.Tensor, aten.nextafter.default]))
def test_any_layout_and_dtype(data, shape, overload):
    assert_served(overload, data.draw(views(shape, float_dtype)), data.draw(broadcast_views(shape, float_dtype)))


@examples(10)
@given(st.data(), shapes(2, 2), st.sampled_from([0, 1, 3]))
def test_a_matrix_plus_an_outer_product(data, shape, beta):
    dtype = st.just(data.draw(any_dtype))
    x, vectors = data.draw(broadcast_views(shape, dtype)), [data.draw(views([size], dtype)) for size in shape]
    assert_served(aten.addr.default, x, *vectors, beta=beta, alpha=2)
    assert_served(aten.addr_.default, data.draw(views(shape, dtype)), *vectors, beta=beta)


def test_a_beta_of_zero_ignores_the_matrix():
    with served("addr"):
        assert torch.addr(tensor([nan]), tensor([2]), tensor([3]), beta=0).item() == 6


@examples(8)
@given(st.data(), shapes(1, 3), st.sampled_from([torch.float32, torch.float64]))
def test_glu(data, half, dtype):
    """With `glu_jvp` and `glu_backward_jvp`."""
    dim = data.draw(st.integers(0, len(half) - 1))
    whole = [size * (1 + (axis == dim)) for axis, size in enumerate(half)]
    x, d_x, grad, d_grad = (data.draw(views(shape, st.just(dtype))) for shape in (whole, whole, half, half))
    assert_served(aten.glu.default, x, dim)
    assert_served(aten.glu_backward.default, grad, x, dim)
    assert_served(aten.glu_jvp.default, aten.glu(x, dim), x, d_x, dim)
    assert_served(aten.glu_backward_jvp.default, aten.glu_backward(grad, x, dim), grad, x, d_grad, d_x, dim)


@examples(10)
@given(st.data(), shapes(), st.sampled_from(["huber_loss", "smooth_l1_loss"]), st.integers(0, 2))
def test_losses_with_a_threshold(data, shape, name, reduction):
    x = data.draw(views(shape, float_dtype))
    target, grad = (data.draw(views(each, st.just(x.dtype))) for each in (shape, [] if reduction else shape))
    assert_served(getattr(aten, name).default, x, target, reduction, 2.5)
    assert_served(getattr(aten, f"{name}_backward").default, grad, x, target, reduction, 2.5)


@pytest.mark.skipif(not hasattr(aten, "_foreach_clone"), reason="this release of torch lacks it")
@examples(6)
@given(st.data(), st.lists(shapes(), min_size=1, max_size=3))
def test_cloning_a_list(data, members):
    assert_served(aten._foreach_clone.default, [data.draw(views(shape)) for shape in members])


def test_invalid_arguments_raise_pytorchs_errors():
    x, whole = randn(3, 4), tensor([1, 2], torch.int64)
    for call in [
        (aten.glu.default, x, 0),
        (aten.softshrink.default, x, -0.5),
        (aten.huber_loss.default, x, x, 1, 0.0),
        (aten.smooth_l1_loss.default, x, x, 1, -1.0),
        (aten.heaviside.default, x, x.double()),
        (aten.gcd.default, x, x),
        (aten.frexp.Tensor, whole),
        (aten.addr.default, x, x[0], x[0]),
        (aten.polygamma.default, -1, x),
        (aten.mvlgamma.default, x, 0),
    ]:
        assert check(*call) == "raised"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_they_fuse_with_their_gradients(dtype):
    def mixture(x, y):
        shrunk = F.softshrink(x).copysign(y) + F.hardshrink(y) + x.logaddexp(y)
        return shrunk + x.sigmoid().logit(0.125).nan_to_num() + x.xlogy(y.abs() + 1)

    assert_fuses(mixture, randn(5, 9, dtype=dtype), randn(9, dtype=dtype))
    assert set(tritops.stats()) == {"fused"}


def test_a_fused_formula_that_jumps_sees_rounded_operands():
    def steps(x):
        return (x * 3).nextafter(x), (x * 3e4).nan_to_num(posinf=1)

    x = randn(200, dtype=torch.float16) * 2
    with served():
        fused = tritops.fuse(steps)(x)
    assert tritops.stats()["fused"].served and all(map(torch.equal, fused, steps(x)))
