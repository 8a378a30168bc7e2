"""Products of half-precision weights with one vector, against fp64."""

import dataclasses
import functools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, silu

from tests.engines.targets import build, variants_for
from tests.support import DEVICE, examples, fused_by_us, plan_for, randn, served, setting
from tritops import backends
from tritops.dispatch import custom_ops, python_route, switch
from tritops.engines.gemm import matmul, matvec
from tritops.harness.conformance.verify import Verifier

aten, row_linear = torch.ops.aten, torch.ops.tritops.row_linear.default
NVIDIA = backends.choose("nvidia")
halves = st.sampled_from([torch.bfloat16, torch.float16])
depths = st.sampled_from([8, 72, 256, 1024, 2056, 4096])


def large_calls(empty):
    x, weights, bias = empty(1, 2048), [empty(size, 2048) for size in (2048, 512, 512)], empty(512)
    return [
        (aten.mm.default, empty(1, 2048), empty(2048, 2048).t()),
        (aten.addmv.default, empty(1001), empty(1001, 2568), empty(2568)),
        (row_linear, x, weights, [None] * 3, None, None),
        (row_linear, x, weights, [empty(2048), None, bias], None, None),
        (row_linear, x, weights[1:], [None] * 2, None, "silu"),
        (row_linear, x, weights[1:], [bias, None], empty(1, 512), "tanh"),
        (row_linear, x, weights[:1], [None], empty(1, 2048), None),
    ]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(matvec, "is_fast", lambda outputs, depth: True)


def names(launches):
    return [launch.variant.name for launch in launches]


def assert_rounded_once(result, exact, size):
    """`size` sums the terms' magnitudes, and so bounds the error of adding them in fp32."""
    limits = torch.finfo(result.dtype)
    bound = limits.eps / 2 * exact.abs().clamp(min=limits.tiny) + 8 * torch.finfo(torch.float32).eps * size
    assert result.shape == exact.shape and ((result - exact).abs() <= bound).all()


def reference(x, weight):
    return x.double() @ weight.double().t(), x.double().abs() @ weight.double().abs().t()


@st.composite
def aligned_rows(draw, rows, depth, dtype):
    """Whatever lies around them is NaN."""
    before, after = draw(st.sampled_from([0, 8])), draw(st.sampled_from([0, 24]))
    memory = torch.full((rows + 1, before + depth + after), torch.nan, dtype=dtype, device=DEVICE)
    return memory[:rows, before : before + depth].copy_(randn(rows, depth))


@st.composite
def vectors(draw, size, dtype):
    start, step = draw(st.integers(0, 1)), draw(st.integers(1, 2))
    return randn(start + size * step, dtype=dtype)[start::step]


@examples(25)
@given(st.data(), halves, st.sampled_from([1, 3, 8, 21]), depths, st.sampled_from([1, 0.5, 0]))
def check_generated_products(data, dtype, outputs, depth, beta):
    x, weight = data.draw(aligned_rows(1, depth, dtype)), data.draw(aligned_rows(outputs, depth, dtype))
    bias = data.draw(vectors(data.draw(st.sampled_from([outputs, 1])), dtype))
    written = data.draw(vectors(outputs, dtype)).copy_(bias)
    product, size = reference(x, weight)
    added, added_size = beta * bias.double() - 2 * product, bias.double().abs() + 2 * size
    with served("mm", "addmm", "mv", "addmv_", real_tiles=True):
        plain = x @ weight.t(), weight.mv(x[0])[None], weight.mm(x.t()).t()
        scaled = (
            torch.addmm(bias, x, weight.t(), beta=beta, alpha=-2),
            written.addmv_(weight, x[0], beta=beta, alpha=-2),
        )
    for result in plain:
        assert_rounded_once(result, product, size)
    for result in scaled:
        assert_rounded_once(result.view(1, -1), added, added_size)


def test_any_shape_and_stride(any_size, launches):
    check_generated_products()
    assert set(names(launches)) == {"matvec"}


ACTIVATIONS = {"silu": silu, "none": gelu, "tanh": functools.partial(gelu, approximate="tanh")}


@st.composite
def layers_on_a_row(draw):
    """The arguments of `row_linear`."""
    dtype, depth, activation = draw(halves), draw(depths), draw(st.sampled_from([None, None, None, *ACTIVATIONS]))
    sizes = draw(st.lists(st.sampled_from([1, 3, 8, 21]), min_size=1, max_size=4))
    sizes = sizes[:1] * 2 if activation else sizes
    weights = [draw(aligned_rows(size, depth, dtype)).mul_(2 / depth**0.5) for size in sizes]
    biases = [draw(st.none() | vectors(size, dtype)) for size in sizes]
    residual = draw(vectors(sizes[0], dtype))[None] if len({*sizes}) == 1 and draw(st.booleans()) else None
    return draw(aligned_rows(1, depth, dtype)), weights, biases, residual, activation


def plus(pair, addend):
    return pair if addend is None else (pair[0] + addend, pair[1] + addend.abs())


@examples(40)
@given(layers_on_a_row())
def check_generated_layers(arguments):
    x, weights, biases, residual, activation = arguments
    with fused_by_us("row_linear", real_tiles=True):
        results = custom_ops.ops().row_linear(*arguments)
    expected = [plus(reference(x, weight), bias) for weight, bias in zip(weights, biases)]
    if activation:  # Each factor's error is scaled by the other, and no activation's slope reaches 2.
        (gate, gate_size), (value, value_size) = expected
        expected = [(ACTIVATIONS[activation](gate) * value, 2 * gate_size * value.abs() + gate.abs() * value_size)]
    for result, pair in zip(results, expected, strict=True):
        assert_rounded_once(result, *plus(pair, residual))


def test_layers_that_share_a_row(launches):
    check_generated_layers()
    assert set(names(launches)) == {"matvec"}


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_verify_compares_the_layers_with_their_fallback(dtype, activation):
    x, residual, weights = randn(1, 8, dtype=dtype), randn(1, 512, dtype=dtype), randn(2, 512, 8, dtype=dtype)
    verifier = Verifier()
    with switch.applied(python_route.observed(setting([]), verifier)):
        for added in None, residual:
            custom_ops.ops().row_linear(x, [*weights], [None, residual[0]], added, activation)
    assert verifier.checked == 2 and not verifier.unchecked


def check_a_long_sum():
    x, weight = randn(1, 1032, dtype=torch.bfloat16), randn(512, 1032, dtype=torch.bfloat16)
    with served("mm"):
        result = x @ weight.t()
    assert_rounded_once(result, *reference(x, weight))


def test_a_layer_of_real_size(launches):
    check_a_long_sum()
    assert names(launches) == ["matvec"]


def test_what_is_not_finite_stays_in_its_row(any_size, launches):
    x, weight = torch.ones(24, device=DEVICE).half(), torch.ones(5, 24, device=DEVICE).half()
    weight[1, -1], weight[2, 0], weight[4, -1] = torch.inf, torch.nan, -torch.inf
    with served("addmv"):
        result = torch.addmv(x[:5] * torch.nan, weight, x, beta=0)
    assert str(result.tolist()) == "[24.0, inf, nan, 24.0, -inf]" and names(launches) == ["matvec"]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def by_default(x, weight):
    return names(plan_for(NVIDIA, NVIDIA.typical, aten.mm.default, x, weight.t(), everything=False).launches)


def test_the_measured_range_is_ours_by_default():
    assert {"mm", "addmm", "mv", "addmv"} <= {op.name for op in switch.resolve(None, None, "nvidia", False, True).ops}
    for outputs, depth in (512, 2048), (2048, 8192), (4096, 14336), (50257, 1024):
        assert by_default(empty(1, depth), empty(outputs, depth)) == ["matvec"]


def test_cublas_keeps_the_rest(monkeypatch):
    monkeypatch.setattr(matmul, "FEW_ROWS_BYTES", 0)  # Small layers are ours by another rule.
    x, weight = empty(1, 2048), empty(1024, 2048)
    for outputs, depth in (256, 1024), (512, 4096), (4096, 512), (8192, 32768), (1024, 2044):
        assert not by_default(empty(1, depth), empty(outputs, depth))
    for other in empty(2, 2048), empty(1, 4096)[:, ::2], empty(1, 2049)[:, 1:]:
        assert not by_default(other, weight)
    for other in empty(2048, 1024).t(), empty(1024, 2052)[:, :2048], empty(1024, 2056)[:, 4:2052]:
        assert not by_default(x, other)
    assert not by_default(x.float(), weight.float())


def test_a_weight_past_two_gigabytes_gets_wide_offsets():
    [variant] = variants_for("sm_90", aten.mv.default, empty(2048).expand(1 << 20, 2048), empty(2048))
    assert variant.name == "matvec" and variant.parameters[-1].value is True
    build(variant, "sm_90")


def test_a_tile_fits_the_smallest_device():
    device = dataclasses.replace(NVIDIA.typical, max_block=1024, max_warps=1)
    [launch] = plan_for(NVIDIA, device, aten.mv.default, empty(512, 2048), empty(2048)).launches
    *_, rows, step, _, _ = launch.variant.parameters
    assert rows.value * step.value <= device.max_block


@pytest.mark.parametrize("outputs, depth", [(4096, 2048), (2048, 8192), (4096, 2560)])
def test_the_loop_loads_sixteen_bytes_at_a_time_and_has_no_barrier(outputs, depth):
    [variant] = variants_for("sm_90", aten.mv.default, empty(outputs, depth), empty(depth))
    ptx = build(variant, "sm_90").asm["ptx"]
    assert all(".v4.b32" in load for load in re.findall(r"\bld\.global\S*", ptx)) and ".local" not in ptx
    assert not re.search(r"bar\.sync|st\.shared", ptx[: ptx.rindex("ld.global")])
