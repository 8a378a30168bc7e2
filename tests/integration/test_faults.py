"""Small inputs of the kinds that have broken libraries like this one, each with its right answer."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional as F

import tritops
from tests.oracle import check
from tests.support import DEVICE, assert_accurate, assert_values, on, randn, served, tensor

aten = torch.ops.aten


def test_threshold_keeps_nan_and_replaces_the_boundary():
    x = tensor([nan, 0, -1, 2]).requires_grad_()
    with served("threshold", "threshold_backward"):
        y = F.threshold(x, 0, -5)
        y.backward(torch.ones_like(y))
    assert_values(y, [nan, -5, -5, 2])
    assert_values(x.grad, [1, 0, 0, 1])


def test_the_slope_of_mish_at_the_ends_of_the_range():
    with served("mish_backward"):
        assert_values(aten.mish_backward(tensor([1, 1]), tensor([3e38, -3e38])), [1, 0])


def test_bf16_threshold_rounds_its_boundary_as_cuda_does():
    x = tensor([0.1], torch.bfloat16)  # 0.10009765625
    with served("threshold"):
        assert F.threshold(x, 0.1, -5).item() == -5


@pytest.mark.parametrize(
    "window, value, index", [([1, nan, 3, nan], nan, 3), ([2, 5, 5, 1], 5, 1), ([-inf] * 4, -inf, 0)]
)
def test_pool_windows_with_nan_ties_and_infinities(window, value, index):
    x = tensor(window)
    with served("adaptive_max_pool3d", "max_pool2d_with_indices"):
        results = [
            F.adaptive_max_pool3d(x.view(1, 1, 2, 2), 1, return_indices=True),
            F.max_pool2d(x.view(1, 2, 2), 2, return_indices=True),
        ]
    for values, indices in results:
        assert_values(values.flatten(), [value])
        assert indices.item() == index


@pytest.mark.parametrize("repeats", [1, 20_001])
@pytest.mark.parametrize("row, value, index", [([1, nan, 3, nan], nan, 1), ([2, 5, 5, 1], 5, 1), ([-inf] * 3, -inf, 0)])
def test_max_takes_the_first_nan_or_tie(row, value, index, repeats):
    x = tensor(row * repeats)
    with served("max", "argmin", real_tiles=True):
        found, negated = x.max(0), (-x).argmin()
    assert_values(found.values, value)
    assert found.indices == negated == index


def test_scalars_truncate_for_integer_threshold():
    with served("threshold"):
        assert_values(F.threshold(tensor([-2, -1, 0], torch.int32), -1.9, 5.2), [5, 5, 0])


def test_illegal_promotion_raises_and_writes_nothing():
    x = tensor([1, 2], torch.int32)
    with on("add"), pytest.raises(RuntimeError, match="can't be cast"):
        x.add_(0.5)
    assert x.tolist() == [1, 2]


def test_fp64_scalars_keep_their_precision():
    x = tensor([0], torch.float64)
    with served("fill_", "mul", "add"):
        assert x.fill_(0.1).item() == 0.1
        assert (x * 0.3).item() == 0.1 * 0.3
        assert (tensor([1], torch.int64) + (2**62 + 1)).item() == 2**62 + 2


def test_a_host_scalar_tensor_does_not_promote():
    with served("add"):
        result = tensor([1, 1], torch.float16) + torch.tensor(2.0, dtype=torch.float64)
    assert result.dtype is torch.float16
    assert_values(result, [3, 3])


def test_half_times_a_large_scalar_is_computed_in_fp32():
    with served("mul"):
        assert_values(tensor([2**-14], torch.float16) * 2.0**20, [64])


def test_empty_tensors():
    empty = tensor([])
    with on():
        assert empty.sum() == 0 and empty.mean().isnan() and empty.all()
        assert empty.int().cumsum(0).dtype is torch.int64
        assert F.adaptive_max_pool3d(randn(1, 2, 3, 3, 3), (0, 2, 2)).shape == (1, 2, 0, 2, 2)
        with pytest.raises(RuntimeError, match="Expected reduction dim"):
            empty.max()


def test_views():
    x = torch.arange(6.0, device=DEVICE).view(2, 3)
    with served("_softmax", "sum"):
        rows, total = x.t().softmax(-1), x[:, ::2].sum()
    assert_values(rows, [[0.047426, 0.952574]] * 3)
    assert total == 10


def test_pool_backward_follows_the_layout_of_its_indices():
    indices = tensor([1, 1, 3, 3], torch.int64).as_strided((1, 2, 1, 1, 2), (4, 1, 4, 4, 2))
    with served("adaptive_max_pool3d_backward"):
        grad = aten.adaptive_max_pool3d_backward(
            tensor([1, 2, 3, 4]).view(1, 2, 1, 1, 2), randn(1, 2, 1, 1, 4), indices
        )
    assert_values(grad.flatten(), [0, 1, 0, 2, 0, 3, 0, 4])


def test_overlapping_pool_windows_accumulate_in_fp32():
    x = torch.zeros(1, 1, 3, 3, 3, dtype=torch.bfloat16, device=DEVICE)
    x[..., 1, 1, 1] = 1
    grad = tensor([256] + [1] * 6 + [0], torch.bfloat16).view(1, 1, 2, 2, 2)
    with served("adaptive_max_pool3d", "adaptive_max_pool3d_backward"):
        result = aten.adaptive_max_pool3d_backward(grad, x, aten.adaptive_max_pool3d(x, [2, 2, 2])[1])
    assert result[..., 1, 1, 1] == result.sum() == 262


def test_argument_spellings():
    with served("sum", "cat"):
        assert torch.ones(2, 3, device=DEVICE).sum(dim=()) == 6
        assert torch.cat([tensor([]), randn(1, 2, 3, 4)], -2).shape == (1, 2, 3, 4)


def test_the_first_call_in_place_runs_once():
    x = torch.full((1031,), -8.0, device=DEVICE)
    with served("leaky_relu_"):
        F.leaky_relu_(x, 0.5)
    assert (x == -4).all()


def test_signed_integer_division():
    x, y = tensor([7, -7, 7, -7], torch.int32), tensor([2, 2, -2, -2], torch.int32)
    with served("floor_divide", "remainder", "fmod", "div"):
        results = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")
    assert [r.tolist() for r in results] == [[3, -4, -4, 3], [1, 1, -1, -1], [1, -1, 1, -1], [3, -3, -3, 3]]


@pytest.mark.parametrize("width", [4, 40_003])
@pytest.mark.parametrize("overload", [aten._softmax.default, aten._log_softmax.default])
def test_rows_of_infinities(overload, width):
    x = randn(5, width)
    x[0], x[1, :-1], x[2, 1], x[3, 2] = -inf, -inf, inf, nan
    assert check(overload, x, 1, False, real_tiles=True) == "served"


def test_variance_survives_a_large_mean_and_an_outlier():
    x = randn(3, 70_001) + 1e4
    x[0, 0] = 1e7
    with served("var", real_tiles=True):
        variance = x.var(1)
    torch.testing.assert_close(variance.double(), x.double().var(1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("view", [torch._neg_view, lambda x: torch.complex(x, x).conj()])
def test_negative_and_conjugate_views(view):
    x = view(randn(5))
    expected = x + x, torch.empty_like(x).copy_(x), x.clone()
    with on():
        results = x + x, torch.empty_like(x).copy_(x), x.clone()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_overlapping_outputs_raise_pytorchs_errors():
    x = torch.arange(6.0, device=DEVICE)
    with on("add"):
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.add(x[:-1], 1, out=x[1:])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:1].expand(3).add_(1)
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:4].view(2, 2).add_(x[:4].view(2, 2).t())
    assert x.tolist() == [0, 1, 2, 3, 4, 5]
    assert not any(record.served for record in tritops.stats().values())


def test_out_of_another_shape_is_resized():
    out = tensor([])
    with on("add"):
        torch.add(tensor([1, 2]), 1, out=out)
    assert_values(out, [2, 3])


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.zeros(16385, 131072, dtype=torch.int8, device=DEVICE)
    last = tensor([16384], torch.int32)
    with served("fill_", "index_select", "add_", "amax", "argmax", "clone", "sum"):
        x[16384].fill_(6)
        x.add_(1)
        assert (x.index_select(0, last) == 7).all()
        assert x.amax(1)[-2:].tolist() == [1, 7] and (x.argmax(0) == 16384).all()
        assert x.t().contiguous()[-1, -2:].tolist() == [1, 7]
        assert x.sum() == x.numel() + 6 * 131072


@pytest.mark.gpu
def test_rows_past_two_to_the_31():
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = randn(4096)
    calls = lambda x: x.softmax(1), lambda x: x.cumsum(1), lambda x: F.layer_norm(x, [4096])
    for call, name in zip(calls, ("_softmax", "cumsum", "native_layer_norm")):
        with served(name):
            result = call(x)[-1:].clone()
        assert_accurate(result, lambda x, call=call: call(x.double()).to(x.dtype), x[-1:].clone())


@pytest.mark.gpu
def test_more_than_65535_of_every_dimension():
    for shape in ((70_000, 2, 3), (2, 70_000, 3), (2, 3, 70_000)):
        x = randn(*shape)
        for dim in range(3):
            assert check(aten._softmax.default, x, dim, False) == check(aten.sum.dim_IntList, x, [dim]) == "served"
        assert check(aten.add.Tensor, x, x.mT.contiguous().mT) == "served"
        assert check(aten.adaptive_max_pool3d.default, x[..., None], [1, 2, 1]) == "served"


def test_weights_that_a_file_maps_at_an_odd_address():
    x = torch.frombuffer(bytearray(13), dtype=torch.float32, offset=1).fill_(2).to(DEVICE)
    with served("neg"):
        assert x.neg().tolist() == [-2] * 3


def test_a_number_that_pytorch_wraps_on_the_device():
    """Its own `2 ** x` does, once that is handed back."""
    x = tensor([1, 3])
    with on("pow"):
        assert (2 ** x.to(torch.complex64)).real.round().tolist() == [2, 8]
