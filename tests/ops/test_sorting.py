"""Sorts, selections, running folds, and the ops whose results' shapes depend on the data."""

import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritops
from tests.engines.test_properties import views
from tests.oracle import check
from tests.support import DEVICE, assert_values, on, randn, served, setting, tensor
from tritops.dispatch import python_route, switch
from tritops.engines.sort import sorting
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import Run
from tritops.harness.conformance.verify import Verifier
from tritops.ops.indexing import selecting

aten, nan, inf = torch.ops.aten, math.nan, math.inf
SHAPES = st.lists(st.sampled_from([1, 2, 3, 7, 18]), min_size=1, max_size=3)
ELSEWHERE = {"_unique": "ops/test_sorting.py"}


def large_calls(empty):
    logits, tokens = empty(64, 50257), empty(1 << 20, dtype=torch.int64)
    mask, ends = empty(1024, 1024, dtype=torch.bool), empty(512, dtype=torch.int32)
    return [
        (aten.topk.default, logits, 50),
        (aten._unique2.default, tokens[:8000].int(), True, True, True),
        (aten.isin.Tensor_Tensor, tokens, tokens[:9]),
        (aten.cummax.default, logits, 1),
        (selecting.coordinates, tokens[:1], mask, ends),
    ]


def assert_served(overload, *args, **kwargs):
    assert check(overload, *args, real_tiles=True, **kwargs) == "served"


def with_ties(*shape, dtype=torch.float32):
    x = (randn(*shape) * 40).round()
    if dtype.is_floating_point:
        for special in (nan, inf, -inf, -0.0):
            x[torch.rand_like(x) < 0.002] = special
    return x.to(dtype)


# ---- Sorting


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_nans_come_last_and_zeros_keep_their_signs(dtype):
    x = tensor([nan, 0.0, -inf, -0.0, -nan, inf, 0.0, -1], dtype)
    with served("sort", "topk"):
        rising, falling, top = x.sort(stable=True), x.sort(stable=True, descending=True), x.topk(3)
    assert rising.indices.tolist() == [2, 7, 1, 3, 6, 5, 0, 4] and falling.indices.tolist() == [0, 4, 5, 1, 3, 6, 7, 2]
    assert torch.equal(rising.values.view(torch.uint8), x[rising.indices].view(torch.uint8))
    assert_values(top.values, [nan, nan, inf])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_the_limits_of_integers_are_not_taken_for_padding(dtype, descending):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    assert_served(aten.sort.stable, tensor([high, low, 1, high, low], dtype), stable=True, descending=descending)


@pytest.mark.parametrize(
    "shape, dim, dtype",
    [((2, 2049), 1, torch.bfloat16), ((9000,), 0, torch.float32), ((4100, 2), 0, torch.float64)],
    ids=str,
)
def test_long_rows_are_merged_stably(shape, dim, dtype):
    assert_served(aten.sort.stable, with_ties(*shape, dtype=dtype), stable=True, dim=dim, descending=dim == 0)


def test_a_merge_takes_several_steps_from_one_search(monkeypatch):
    monkeypatch.setattr(sorting, "MERGERS_PER_CORE", 0)
    x = torch.cat([with_ties(3000), torch.arange(3001, device=DEVICE)]).short()
    assert_served(aten.sort.stable, x, stable=True)


@pytest.mark.parametrize("k, largest, dtype", [(50, True, torch.bfloat16), (3, False, torch.float32)], ids=str)
def test_topk_is_the_start_of_a_stable_sort(k, largest, dtype):
    x = with_ties(2, 6500, dtype=dtype)
    x[1, -1] = nan if largest else -inf  # In a last group that is not whole.
    with served("topk", real_tiles=True):
        ours = x.topk(k, largest=largest)
    assert torch.equal(ours.indices.cpu(), x.cpu().sort(stable=True, descending=largest).indices[:, :k])


@pytest.mark.parametrize(
    "values, indices, complaint",
    [
        ([2, 2], [2, 2], "repeated"),
        ([2, 2], [0, 1], "not that of"),
        ([2, 1], [1, 0], "differ"),
        ([2, 2], [1, 3], "range"),
    ],
)
def test_a_wrong_choice_of_ties_is_noticed(values, indices, complaint):
    arguments = (tensor([1, 2, 2]), 2), {}
    ours = Run((tensor(values), tensor(indices, torch.int64)), arguments)
    with pytest.raises(AssertionError, match=complaint):
        recipe_for("topk").reconcile(ours, Run(aten.topk(*arguments[0]), arguments))


@settings(max_examples=15)
@given(st.data(), SHAPES, st.booleans())
def test_sorts_of_any_layout(data, shape, descending):
    x, dim = data.draw(views(shape)), data.draw(st.integers(0, len(shape) - 1))
    assert_served(aten.sort.stable, x, stable=True, dim=dim, descending=descending)
    if x.dtype is not torch.bool:
        assert_served(aten.topk.default, x, data.draw(st.integers(0, shape[dim])), dim, descending, dim == 0)


@pytest.mark.parametrize("count", [0, 1, 64, 65, 300])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float16), (torch.int32, torch.int64)], ids=str)
def test_isin(count, dtypes):
    x, members = with_ties(30, 50, dtype=dtypes[0]).t(), with_ties(count, dtype=dtypes[1])
    assert_served(aten.isin.Tensor_Tensor, x, members, invert=count % 2 == 1)
    assert_served(aten.isin.Scalar_Tensor, 3, members)
    assert_served(aten.isin.Tensor_Scalar, x, 3, invert=count % 2 == 1)


@pytest.mark.parametrize("count", [2, 20])
def test_isin_promotes_a_single_value_as_pytorch_does(count):
    members = tensor([0.1] * count)
    assert_served(aten.isin.Scalar_Tensor, 0.1, members)
    assert_served(aten.isin.Tensor_Tensor, tensor(0.1, torch.float64), members)
    assert_served(aten.isin.Tensor_Tensor, members, tensor(0.1, torch.float64))


# ---- Running folds


def test_a_running_extreme_takes_the_latest_of_equals():
    with served("cummax", "cummin"):
        highest, lowest = tensor([1, nan, 3, nan]).cummax(0), tensor([inf, inf, 2, 2, 3]).cummin(0)
    assert highest.indices.tolist() == [0, 1, 1, 3] and lowest.indices.tolist() == [0, 1, 2, 3, 3]
    assert_values(highest.values, [1, nan, nan, nan])


@pytest.mark.parametrize("shape, dim", [((12_001,), 0), ((8300, 2), 0)], ids=str)
def test_few_long_rows_are_split(shape, dim, launches):
    x = (randn(*shape) * 3).round()
    assert_served(aten.cumsum_.default, x, dim)
    assert_served(aten.cumprod.default, x.sign().int() | 1, dim)
    assert_served(aten.cummin.default, x, dim)
    assert len(launches) % 6 == 0 and min(launch.programs for launch in launches) > 4


@settings(max_examples=10)
@given(st.data(), SHAPES, st.sampled_from([aten.cummax.default, aten.cummin.default]))
def test_running_extremes_of_any_layout(data, shape, overload):
    assert_served(overload, data.draw(views(shape)), data.draw(st.integers(0, len(shape) - 1)))


# ---- Shapes that depend on the data


@settings(max_examples=10)
@given(st.data(), SHAPES)
def test_selections_of_any_layout(data, shape):
    x = data.draw(views(shape))
    assert_served(aten.nonzero.default, x)
    assert_served(aten.masked_select.default, x, randn(*shape[data.draw(st.integers(0, len(shape))) :]) > 0)


def test_selections_over_many_blocks():
    x = with_ties(3, 40, 300).relu()
    assert_served(aten.nonzero.default, x)
    assert_served(aten.masked_select.default, x.half(), x[0] > 60)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_unique(dtype):
    x = (randn(50, 45) * 40).round().to(dtype).t()
    assert_served(aten._unique2.default, x, True, True, True)
    assert_served(aten._unique.default, x[:3], True, dtype is torch.int64)


def test_each_nan_is_unique_and_nonzero():
    x = tensor([nan, 0.0, -0.0, nan, 1])
    with served("_unique2", "nonzero"):
        (values, counts), where = x.unique(return_counts=True), x.nonzero()
    assert_values(values, [0, 1, nan, nan])
    assert counts.tolist() == [2, 1, 1, 1] and where.tolist() == [[0], [3], [4]]


@pytest.mark.parametrize("native", "01")
def test_a_call_in_steps_is_counted_once_under_its_own_name(native):
    x = tensor([[0, 1, 2], [3, 0, 0]])
    single, mask = x.cfloat(), x > 1
    with mock.patch.dict(os.environ, TRITOPS_NATIVE=native), on():
        results = x.t().nonzero(), single.nonzero(), x.masked_select(mask)
    assert [result.tolist() for result in results] == [[[0, 1], [1, 0], [2, 0]], [[0, 1], [0, 2], [1, 0]], [2, 3]]
    x.nonzero()
    assert tritops.stats()["nonzero"] == tritops.OpStats(1, {"unsupported dtype": 1})
    assert tritops.stats()["masked_select"].served == 1 and not {"cumsum", "coordinates"} & set(tritops.stats())


def test_out_is_resized_if_empty_and_else_may_be_handed_back_late():
    x = tensor([[0, 1, 2], [3, 0, 0]])
    assert_served(aten.nonzero.out, x, out=tensor([], torch.int64))
    assert_served(aten.masked_select.out, x, x > 1, out=tensor([]))
    assert check(aten.nonzero.out, x, out=tensor([[7, 7]] * 3, torch.int64)) == "out= has another layout"
    assert check(aten.nonzero.out, x, out=tensor([])) == "raised"


def test_a_new_count_needs_no_new_plan_and_the_host_waits_once(launches, monkeypatch):
    masks, waits, item = [torch.arange(77, device=DEVICE) < count for count in (3, 50)], [], torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "item", lambda x: waits.append(x) or item(x))
    with served("nonzero"):
        assert [len(mask.nonzero()) for mask in masks] == [3, 50]
    assert len(launches) == len(waits) == 2


def test_verify_checks_a_call_in_steps_as_a_whole():
    x, verifier = tensor([2, 0, 2, 1]), Verifier()
    with switch.applied(python_route.observed(setting(["nonzero", "_unique2", "topk"]), verifier)):
        x.nonzero(), x.unique(return_inverse=True), x.topk(1)
    assert verifier.checked == 3 and not verifier.unchecked
