"""The tilings for large calls with short, odd or very long axes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engines.test_properties import assert_served
from tests.support import DEVICE, examples, plan_for, randn, served
from tritops import backends
from tritops.engines.layout import SMALL
from tritops.engines.reduction import reduce
from tritops.engines.reduction.matrix import Matrix
from tritops.runtime.planning.specs import Tensor

aten = torch.ops.aten
NVIDIA = backends.choose("nvidia")
dtypes = st.sampled_from([torch.float32, torch.bfloat16])


@st.composite
def shapes(draw):
    """Just too large to be a small call."""
    short = draw(st.lists(st.sampled_from([2, 3, 7, 8, 11, 24, 65]), min_size=1, max_size=3))
    return draw(st.permutations([*short, SMALL // math.prod(short) + draw(st.integers(2, 9))]))


def kernels(overload, *args):
    return [launch.variant.name for launch in plan_for(NVIDIA, NVIDIA.typical, overload, *args).launches]


ALONG = {
    "sum": lambda x, dim: (aten.sum.dim_IntList, x, [dim]),
    "var_mean": lambda x, dim: (aten.var_mean.correction, x, [dim]),
    "max": lambda x, dim: (aten.max.dim, x.round(), dim),
    "cumsum": lambda x, dim: (aten.cumsum.default, x, dim),
    "cummin": lambda x, dim: (aten.cummin.default, x.round(), dim),
    "softmax": lambda x, dim: (aten._softmax.default, x, dim, False),
    "softmax backward": lambda x, dim: (aten._softmax_backward_data.default, x, x.softmax(dim), dim, x.dtype),
    "cat": lambda x, dim: (aten.cat.default, [x, x.narrow(dim, 0, 1).contiguous(), -x], dim),
    "broadcast": lambda x, dim: (aten.sub.Tensor, x, x.narrow(dim, 1, 1).contiguous()),
}


@pytest.mark.parametrize("name", ALONG)
@examples(5)
@given(shape=shapes(), dim=st.integers(0, 11), dtype=dtypes)
def test_along_any_axis(name, shape, dim, dtype):
    assert_served(*ALONG[name](randn(*shape, dtype=dtype), dim % len(shape)))


@examples(12)
@given(shapes(), dtypes, st.data())
def test_any_permutation(shape, dtype, data):
    x = randn(*shape, dtype=dtype).permute(data.draw(st.permutations(range(len(shape)))))
    assert_served(aten.clone.default, x, memory_format=torch.contiguous_format)


@pytest.mark.parametrize("shape, dim", [((5000, 9), 0), ((2, 66_001), 1)])
def test_rows_too_few_or_too_long_are_reduced_and_then_mapped(shape, dim):
    x = randn(*shape)
    x.select(1 - dim, 0)[: shape[dim] // 2] = -math.inf
    assert kernels(aten._log_softmax.default, x, dim, False)[-2:] == ["reduce", "map_tiles"]
    for special in 1.0, math.inf, math.nan:
        x.select(1 - dim, 1)[7] = special
        assert_served(aten._softmax.default, x, dim, False)


@pytest.mark.parametrize(
    "shape, dtype, kernel",
    [((515, 2120), torch.bfloat16, "streaming"), ((17, 2048), torch.bfloat16, "resident")],
    ids=str,
)
def test_softmax_down_many_columns(shape, dtype, kernel):
    x = randn(*shape, dtype=dtype)
    x[: shape[0] // 2, 5] = -math.inf
    assert kernels(aten._softmax.default, x, 0, False) == [kernel]
    assert_served(aten._softmax.default, x, 0, False)


def test_an_infinite_score_spoils_its_whole_row_where_one_lane_reduces_it(monkeypatch):
    monkeypatch.setattr(reduce, "_tiling", lambda *_: reduce._Tiling(rows=128, columns=1, loads=8, warps=4, programs=1))
    x = randn(4099, 9)
    x[7, 2] = math.inf
    with served("_softmax", real_tiles=True):
        result = x.softmax(0)
    assert result[:, 2].isnan().all() and not result[:, 3].isnan().any()


def test_padded_rows_are_numbered_within_32_bits():
    x = Tensor(torch.int8, (130_000_000, 3, 5), (15, 5, 1), 0)
    broadcast = x.view((400_000_000, 3, 5), (0, 5, 1))
    assert Matrix([x], [1]).padded and Matrix([broadcast], [1]).padded_height < 2**31


def test_norms_of_a_few_long_rows():
    x, weight = randn(2, 66_001) + 3, randn(66_001)
    assert kernels(aten.native_layer_norm.default, x, [66_001], weight, weight, 1e-5)[-1] == "map_tiles"
    assert_served(aten.native_layer_norm.default, x, [66_001], weight, -weight, 1e-5)


@pytest.mark.parametrize("shape", [(3, 12_001), (12_001, 3), (40, 1000)])
@pytest.mark.parametrize("dim", [0, 1])
def test_equal_values_have_no_variance_and_zeros_keep_their_sign(shape, dim):
    x, zeros = torch.full(shape, 1000.1, device=DEVICE), torch.zeros(shape, device=DEVICE)
    zeros.select(dim, 0).neg_()
    with served("var", "max", real_tiles=True):
        variance, largest = x.var(dim), zeros.max(dim)
    assert not variance.any() and not largest.indices.any() and largest.values.signbit().all()


def large_calls(empty):
    softmaxes = [(aten._softmax.default, empty(*shape), 0, False) for shape in ((9999, 33), (768, 4096))]
    return [(aten.cat.default, [empty(999, 33), empty(999, 4)], 1), *softmaxes]
