"""Fake quantization, plain, learnable and with an observer, for which OpInfo has no samples."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, MovingAveragePerChannelMinMaxObserver

import tritops
from tests.engines.test_properties import assert_served, shapes, views
from tests.oracle import check
from tests.support import DEVICE, ON_GPU, examples, fused_by_us, on, randn, served, tensor
from tritops.ops.quantization import learnable_quantization

aten = torch.ops.aten
PER_TENSOR = aten.fake_quantize_per_tensor_affine_cachemask.default
ON_DEVICE = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
PER_CHANNEL = aten.fake_quantize_per_channel_affine_cachemask.default
LEARNABLE = {
    "tensor": (
        aten._fake_quantize_learnable_per_tensor_affine.default,
        aten._fake_quantize_learnable_per_tensor_affine_backward.default,
    ),
    "channel": (
        aten._fake_quantize_learnable_per_channel_affine.default,
        aten._fake_quantize_learnable_per_channel_affine_backward.default,
    ),
}
OBSERVER = aten._fused_moving_avg_obs_fq_helper.default
OVERLOADS = PER_TENSOR, ON_DEVICE, PER_CHANNEL, *LEARNABLE["tensor"], *LEARNABLE["channel"], OBSERVER
ELSEWHERE = {overload.name().removeprefix("aten::"): "ops/test_quantization.py" for overload in OVERLOADS}
narrow_floats = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
levels = st.sampled_from([(-128, 127), (0, 255), (-8, 7)])


def large_calls(empty):
    x, one, rows = (empty(*shape, dtype=torch.float32) for shape in ((4096, 1024), (1,), (4096,)))
    flag, state = empty(1, dtype=torch.int64), (rows, rows.clone(), rows.clone(), rows.int())
    return [
        (PER_TENSOR, x.bfloat16(), 0.1, 3, 0, 255),
        (ON_DEVICE, x, one, one.int(), flag, 0, 255),
        (PER_CHANNEL, x, rows, rows.int(), 0, 0, 255),
        (LEARNABLE["tensor"][0], x, one, one, 0, 255, 1.0),
        (LEARNABLE["channel"][1], x, x, rows, rows, 0, 0, 255, 1.0),
        (OBSERVER, x, flag, flag, *state, 0.01, -128, 127, 0, True, True),
    ]


def grid(count):
    """Scales, and zero points that lie within every range of levels."""
    return randn(count).abs() / 8 + 0.02, torch.rand(count, device=DEVICE) * 7


@examples(12)
@given(st.data(), shapes(1), levels, st.integers(0, 1))
def test_fixed_grids(data, shape, bounds, enabled):
    x, axis = data.draw(views(shape, narrow_floats)), data.draw(st.integers(0, len(shape) - 1))
    scale, zero_point = grid(shape[axis])
    assert_served(PER_TENSOR, x, 0.07, 3, *bounds)
    assert_served(ON_DEVICE, x, scale[:1], zero_point[:1].int(), tensor([enabled], torch.int64), *bounds)
    assert_served(PER_CHANNEL, x, scale, zero_point.int(), axis, *bounds)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = tensor([[0.25, 0.75, -0.25, 2, 2.25, 2.5, inf, -inf, nan]])
    with served("fake_quantize_per_channel_affine_cachemask"):
        result, inside = PER_CHANNEL(x, tensor([0.5]), tensor([3], torch.int32), 0, 0, 7)
    assert result.tolist() == [[0, 1, 0, 2, 2, 2, 2, -1.5, -1.5]] and inside.tolist() == [[True] * 5 + [False] * 4]


@pytest.mark.skipif(ON_GPU, reason="an assertion ends a process's use of its GPU")
def test_a_channels_zero_point_out_of_range_is_an_error():
    with on(), pytest.raises(RuntimeError, match="zero_point must be between"):
        PER_CHANNEL(randn(2, 3), tensor([1, 1]), tensor([0, 8], torch.int32), 0, 0, 7)


@examples(12)
@given(st.data(), shapes(2), levels, st.sampled_from(list(LEARNABLE)))
def test_learnable_grids(data, shape, bounds, kind):
    x, grad = (data.draw(views(shape, st.just(torch.float32))) for _ in range(2))
    axis = [data.draw(st.integers(0, len(shape) - 1))] * (kind == "channel")
    scale, zero_point = grid(shape[axis[0]] if axis else 1)
    forward, backward = LEARNABLE[kind]
    assert_served(forward, x, scale, zero_point * 2 - 4, *axis, *bounds, 0.5)
    assert_served(backward, grad, x, scale, zero_point * 2 - 4, *axis, *bounds, 0.5)


@pytest.mark.parametrize(
    "shape, axis", [((140, 100), []), ((140, 100), [0]), ((20, 7, 9, 9), [1]), ((140, 8, 70), [0])]
)
def test_a_large_learnable_gradient_reads_its_rows_once(shape, axis, launches, monkeypatch):
    monkeypatch.setattr(learnable_quantization, "HOST_BOUND_ELEMENTS", 0)
    scale, zero_point = grid(shape[axis[0]] if axis else 1)
    _, backward = LEARNABLE["channel" if axis else "tensor"]
    assert_served(backward, randn(*shape), 4 * randn(*shape), scale, zero_point * 2 - 4, *axis, -8, 7, 0.5)
    assert launches[0].variant.name == "resident"


@examples(16)
@given(st.data(), shapes(2, 4), levels, st.booleans(), st.booleans(), st.sampled_from([(1, 1), (1, 1), (0, 1), (1, 0)]))
def test_the_observer(data, shape, bounds, per_row, symmetric, switches):
    x, count = data.draw(views(shape, st.just(torch.float32))), shape[0] if per_row else 1
    seen = data.draw(st.booleans()) or not switches[0]
    least, most = (sign * (1 + randn(count).abs() if seen else tensor([-inf] * count)) for sign in (-1, 1))
    (scale, zero_point), flags = grid(count), [tensor([flag], torch.int64) for flag in switches]
    assert_served(OBSERVER, x, *flags, least, most, scale, zero_point.int(), 0.5, *bounds, 0, per_row, symmetric)


def test_a_module_that_observes_each_channel():
    options = {"observer": MovingAveragePerChannelMinMaxObserver, "qscheme": torch.per_channel_symmetric}
    ours, stock = (
        FusedMovingAvgObsFakeQuantize(quant_min=-128, quant_max=127, dtype=torch.qint8, **options).to(DEVICE)
        for _ in range(2)
    )
    for x in randn(3, 6, 40):
        with on("_fused_moving_avg_obs_fq_helper"):
            result = ours(x)
        torch.testing.assert_close(result, stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    record = tritops.stats()["_fused_moving_avg_obs_fq_helper"]
    assert (record.served, record.reasons) == (2, {"the statistics have no size yet": 1})


def test_invalid_arguments_raise_pytorchs_errors():
    x, (scale, zero_point) = randn(3, 4), grid(3)
    for call in [
        (PER_TENSOR, x, 0.1, 9, 0, 7),
        (PER_TENSOR, x, 0.1, 0, 7, 0),
        (PER_CHANNEL, x, scale, zero_point.int(), 1, 0, 7),
        (PER_CHANNEL, x, scale.double(), zero_point.int(), 0, 0, 7),
        (LEARNABLE["channel"][1], x, x, scale, zero_point, 0, 1, 7, 1.0),
    ]:
        assert check(*call) == "raised"


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fused_function_quantizes_a_tensor_in_its_one_launch(dtype, on_device, launches):
    parameters = (tensor([0.1]), tensor([3], torch.int32)) if on_device else (0.1, 3)
    ties = (torch.arange(-20, 20, device=DEVICE) + 0.5) * 0.1
    x = torch.cat([ties, randn(21), tensor([nan, inf, -inf])]).to(dtype).view(8, 8).t()

    def quantized(x, scale, zero_point):
        return -torch.fake_quantize_per_tensor_affine(x * 2, scale, zero_point, -8, 15)

    def both_passes(function):
        result = function(leaf := x.div(2).requires_grad_(), *parameters)
        return result, torch.autograd.grad(result, leaf, torch.ones_like(result))

    with fused_by_us("fused"):
        ours = both_passes(tritops.fuse(quantized))
    torch.testing.assert_close(ours, both_passes(quantized), rtol=0, atol=0, check_stride=True)
    assert len(launches) == 2


def test_a_quantizer_that_cannot_be_traced_is_named():
    x, (scale, zero_point) = randn(3, 4), grid(3)
    function = tritops.fuse(lambda x: torch.fake_quantize_per_channel_affine(x * 2, scale, zero_point.int(), 0, 0, 15))
    with on([]), pytest.warns(tritops.TritopsWarning, match="cannot find the shape of aten.fake_quantize_per_channel"):
        assert torch.equal(
            function(x), torch.fake_quantize_per_channel_affine(x * 2, scale, zero_point.int(), 0, 0, 15)
        )
