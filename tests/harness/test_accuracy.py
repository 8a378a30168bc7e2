"""The check itself: the wrong answers that it must refuse, however small, and the honest ones that it must accept."""

import dataclasses
import math

import pytest
import torch

import tritops
from tests.oracle import check
from tests.support import DEVICE, assert_accurate, randn, setting, tensor
from tritops.dispatch import python_route, switch
from tritops.harness.cases.from_schema import Case
from tritops.harness.cases.recipe import is_pointwise, recipe_for
from tritops.harness.conformance.accuracy import Rounding
from tritops.harness.conformance.agreement import Run, assert_agree, tensors_in
from tritops.harness.conformance.oracle import lacks_library
from tritops.harness.conformance.verify import Disagreement, Verifier

aten = torch.ops.aten
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def assert_refused(ours, function, *arguments):
    with pytest.raises(AssertionError, match="not close"):
        assert_accurate(ours, function, *arguments)


@floats
def test_zeros_are_no_wide_softmax(dtype):
    x = randn(1, 200_000, dtype=dtype) / 8
    assert_refused(torch.zeros_like(x), lambda x: x.softmax(1), x)


def test_verify_refuses_zeros_for_a_wide_softmax():
    def zeroing(call):
        return Verifier()(call._replace(serve=lambda: call.serve().zero_()))

    x = randn(1, 200_000) / 8
    with switch.applied(python_route.observed(setting("_softmax"), zeroing)):
        with pytest.raises(Disagreement, match="Mismatched elements: 200000 / 200000"):
            x.softmax(1)


@floats
def test_a_small_value_may_not_hide_beside_a_large_one(dtype):
    x = tensor([10, -9, 0], dtype)
    assert_refused(x.exp() * tensor([1, 1.05, 1], dtype), torch.exp, x)


@pytest.mark.parametrize("dtype, lower", [(torch.float32, torch.float16), (torch.float64, torch.float32)], ids=str)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_product_in_less_precision_is_refused_at_any_scale(dtype, lower, scale):
    a, b = randn(8, 300, dtype=torch.float64).div(3).to(dtype), randn(300, 8, dtype=dtype)
    assert_refused(a.to(lower).to(dtype) * scale @ b, torch.mm, a * scale, b)


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 3e38])
def test_infinities_and_nans_must_match(wrong):
    x = tensor([0, 1])
    assert_refused(tensor([-math.inf, wrong]), torch.log, x)
    assert_refused(tensor([-wrong if wrong == 3e38 else wrong, 0]), torch.log, x)


def test_a_jump_in_the_results_is_no_licence():
    assert_refused(tensor([2, 2]), torch.floor, tensor([3, 2.5]))


@floats
def test_another_order_of_summation_is_accepted_where_terms_cancel(dtype):
    x = randn(200, 100, dtype=torch.float64).div(3).to(dtype)
    x = torch.cat([x, -x], 1)
    total = torch.zeros(200, dtype=torch.promote_types(dtype, torch.float32), device=DEVICE)
    for column in x.t():
        total += column
    assert_accurate(total.to(dtype), lambda x: x.sum(1), x)


def test_an_error_like_pytorchs_own_is_accepted_where_pytorch_is_lucky():
    x = randn(20_000).abs() / 100 + 0.01
    assert_accurate((x + 2) - 2, lambda x: (x + 1) - 1, x)
    assert_refused((x + 64) - 64, lambda x: (x + 1) - 1, x)


def test_tf32_is_accepted_only_where_it_is_allowed():
    a, b = randn(20, 40), randn(40, 20)
    torch.set_float32_matmul_precision("high")
    try:
        assert check(aten.mm.default, a, b) == "served"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_refused(a.half().float() @ b.half().float(), torch.mm, a, b)


@pytest.mark.parametrize("cudnn, output_padding, allowed", [(True, 0, True), (False, 0, False), (True, 1, False)])
def test_a_convolution_without_cudnn_follows_the_tf32_flag_of_products(cudnn, output_padding, allowed, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_cudnn_enabled", lambda: cudnn)
    x, weight = torch.empty(8, 256, 64, 64, device="meta"), torch.empty(256, 256, 3, 3, device="meta")
    rest = weight, None, [1, 1], [0], [2], True, [output_padding], 1
    for arguments in (x, *rest), (x, x, *rest, [True] * 3):
        assert recipe_for("convolution").tf32((arguments, {})) == allowed


def test_nearly_equal_results_need_no_further_run():
    x = randn(9)
    runs = Run(x, ((), {})), Run(x.nextafter(2 * x), ((), {}))
    assert_agree(*runs, pytest.fail, rounding=Rounding(pytest.fail))


def test_the_check_leaves_the_random_stream_alone():
    x, state = randn(9), torch.get_rng_state()
    assert_refused(x, torch.neg, x)
    assert torch.equal(torch.get_rng_state(), state)


# ---- The values of the cases


def case_of(name):
    return Case(name, recipe_for(name).dtypes[-1], recipe_for(name).shapes.checked[-1])


@pytest.mark.parametrize("name", ["exp", "_foreach_add", "sum", "mm", "native_layer_norm", "_softmax"])
def test_checked_values_have_both_signs_and_many_magnitudes_and_timed_ones_are_plain(name):
    case = case_of(name)
    values = torch.cat([x.flatten() for x in tensors_in(case.arguments(DEVICE)[0][0])])
    assert values.min() < -1e4 and values.max() > 1e4 and values[values > 0].min() < 1e-5
    timed = tensors_in(dataclasses.replace(case, shape=recipe_for(name).shapes.timed[0]).arguments(DEVICE))[0]
    assert 0.09 < timed.min() < timed.max() < 0.91


def test_no_case_has_results_that_prove_nothing():
    """A fifth of them at least are finite. Zeros may prevail, as in a pool's gradient, but not be all."""
    for case in map(case_of, tritops.list_ops()):
        absent = "cudnn" in case.name or case.name.startswith("_fused_rms") or lacks_library(case.name, DEVICE)
        if not absent and not case.name.endswith("zero_"):
            arguments = case.arguments(DEVICE)
            result = tensors_in((case.call(arguments)(), arguments))[0]
            finite = result[result.isfinite()]
            assert 5 * len(finite) >= result.numel() and (finite.any() or not result.is_floating_point()), case.name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_formulas_of_one_operand_over_the_whole_range(dtype):
    """From the least subnormal number to the largest, and closely where exponentials overflow and underflow."""
    sizes = torch.cat([torch.linspace(-149, 127.9, 600).exp2(), torch.linspace(0, 110, 400)])
    x = torch.cat([sizes, -sizes]).to(DEVICE, dtype)
    for case in map(case_of, tritops.list_ops()):
        forward = is_pointwise(case.op) and not case.name.startswith("_") and not case.name.endswith("_")
        if forward and case.op.types.count("Tensor") == 1 and dtype in recipe_for(case.name).dtypes:
            args, kwargs = dataclasses.replace(case, dtype=dtype, shape=x.shape).arguments(DEVICE)
            at = case.op.types.index("Tensor")
            assert check(case.overload, *args[:at], x, *args[at + 1 :], **kwargs) == "served", case.name
