"""Products over generated sizes and layouts, against fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.test_properties import float_dtype, views
from tests.oracle import check
from tests.support import DEVICE, assert_accurate, plan_for, randn, served, tensor
from tritops import backends
from tritops.ops import recurring_shapes
from tritops.runtime.dtypes import opmath

aten = torch.ops.aten
sides = st.sampled_from([1, 5, 72, 131])


def large_calls(empty):
    square, tall = empty(1024, 1024, dtype=torch.float32), empty(8192, 256)
    return [
        (aten.mm.default, square, square.t()),
        (aten.mm.default, square.double(), square.double()),
        (aten.mm.default, tall.t(), tall),
        (aten.mm.default, tall, empty(256, 1001)),
        (aten.mm.default, square[:2], square.t()),
        (aten.mv.default, tall, tall[0]),
    ]


def assert_product(result, exact, terms):
    """One rounding of the result, and the error of a sum of that many terms."""
    error = torch.finfo(result.dtype).eps + terms**0.5 * torch.finfo(opmath(result.dtype)).eps
    assert result.shape == exact[0].shape and (result - exact[0]).norm() <= error * exact[1].norm()


def reference(a, b):
    """The product, and that of the magnitudes' squares under a root: its size if no terms cancelled by chance."""
    a, b = a.double(), b.double()
    return a @ b, (a.square() @ b.square()).sqrt() + (a @ b).abs()


@settings(max_examples=16)
@given(st.data(), float_dtype, st.sampled_from([1, 2]), sides, sides, sides)
def test_batches_in_any_layout(data, dtype, batches, m, n, k):
    shapes = (batches, m, k), (batches, k, n), (batches, m, n)
    a, b, c = (data.draw(views(shape, st.just(dtype))) for shape in shapes)
    b = b[:1].expand_as(b) if data.draw(st.booleans()) else b
    product, size = reference(a, b)
    added = 0.5 * c.double() - 2 * product, c.double().abs() + 2 * size
    with served("baddbmm_", "bmm", real_tiles=True):
        assert_product(a.bmm(b), (product, size), k)
        assert_product(c.baddbmm_(a, b, beta=0.5, alpha=-2), added, k)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_long_sum_uses_split_k(dtype, launches):
    a, b, bias = randn(24, 4099, dtype=dtype), randn(4099, 40, dtype=dtype), randn(40, dtype=dtype)
    product, size = reference(a, b)
    with served("addmm", real_tiles=True):
        assert_product(torch.addmm(bias, a, b), (product + bias, size), 4099)
    assert [launch.variant.name for launch in launches] == ["matmul", "reduce"] and launches[0].programs > 4


@settings(max_examples=12)
@given(st.sampled_from([torch.float32, torch.bfloat16]), st.integers(1, 8), sides, st.sampled_from([8, 264, 1024]))
def test_a_small_linear_layer_with_few_rows_is_one_reduction(dtype, m, n, k):
    a, weight, bias = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n, dtype=dtype)
    product, size = reference(a, weight.t())
    with served("addmm", real_tiles=True):
        assert_product(torch.addmm(bias, a, weight.t()), (product + bias, size + bias.abs()), k)
    nvidia = backends.choose("nvidia")
    plan = plan_for(nvidia, nvidia.typical, aten.mm.default, a, weight.t(), everything=False)
    assert [launch.variant.name for launch in plan.launches] == ["reduce"]


def test_a_narrow_layer_is_ours_from_its_fourth_length(monkeypatch):
    monkeypatch.setattr(recurring_shapes, "_first_shapes", {})
    nvidia = backends.choose("nvidia")

    def is_ours(length):
        call = aten.mm.default, torch.empty(length, 64, device=DEVICE), torch.empty(64, 64, device=DEVICE)
        return bool(plan_for(nvidia, nvidia.typical, *call, everything=False).launches)

    assert [is_ours(length) for length in (900, 901, 902, 903, 900, 904)] == [False, False, False, True, False, True]


def test_linear_and_outer_and_their_gradients():
    inputs = randn(2, 3, 5), randn(4, 5), randn(4)

    def run(*inputs):
        x, weight, bias = (x.requires_grad_() for x in inputs)
        loss = torch.nn.functional.linear(x, weight, bias).square().sum() + torch.outer(bias, x[0, 0]).sum()
        return loss, *torch.autograd.grad(loss, (x, weight, bias))

    with served("addmm", "mm", "mul"):
        ours = run(*inputs)
    assert_accurate(ours, run, *inputs)


def test_a_beta_of_zero_hides_nan():
    ones = torch.ones(2, 2, device=DEVICE)
    with served("addmm", "addmv"):
        assert torch.addmm(tensor(torch.nan), ones, ones, beta=0, alpha=3).tolist() == [[6, 6]] * 2
        assert torch.addmv(tensor(torch.nan), ones, ones[0], beta=0).tolist() == [2, 2]


def test_tf32_is_used_only_when_allowed_and_rounds_to_nearest():
    a, identity = torch.full((2, 2), 1 + 2**-11 + 2**-12, device=DEVICE), torch.eye(2, device=DEVICE)
    assert check(aten.mm.default, a, identity) == "served"
    torch.set_float32_matmul_precision("high")
    try:
        with served("mm"):
            assert (a @ identity).tolist() == [[1 + 2**-10] * 2] * 2
    finally:
        torch.set_float32_matmul_precision("highest")
    with served("mm"):
        assert torch.equal(a @ identity, a)
