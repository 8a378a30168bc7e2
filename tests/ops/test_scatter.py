"""Scatters, subscripts, flips and triangles."""

import contextlib
import dataclasses
import math
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.test_properties import any_dtype, assert_served, broadcast_views, views
from tests.oracle import check
from tests.support import BACKEND, DEVICE, ON_GPU, assert_values, on, plan_for, randn, run_python, served, tensor
from tritops import backends
from tritops.engines import layout
from tritops.engines.indexing import deterministic_scatter, strided_iterator
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import Run
from tritops.runtime.dtypes import FLOATS, INTEGERS

aten = torch.ops.aten
# Index's backward calls it from C++, where no dispatch mode sees it.
ELSEWHERE = {"_index_put_impl_": "ops/test_scatter.py"}
# Sums of small whole numbers are exact in these, in any order.
exact_dtype = st.sampled_from([*sorted(INTEGERS, key=str), torch.float32, torch.float64])


def large_calls(empty):
    x, wide, rows = empty(4096, 1024), empty(4096, 1024, dtype=torch.float32), empty(4096, dtype=torch.int64)
    return [
        (aten.index_put_.default, x, [rows], empty(4096, 1024), True),
        (aten.index_add.default, wide, 0, rows, wide),
        (aten.scatter_reduce.two, wide, 1, empty(4096, 1024, dtype=torch.int64), wide, "amin"),
        (aten.flip.default, x, [1]),
        (aten.triu_.default, x),
    ]


@contextlib.contextmanager
def deterministic(wanted=True):
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def early_vectors(monkeypatch):
    """Have calls take the kernels of large ones while they are still quick in the interpreter."""
    for engine in (strided_iterator, deterministic_scatter):
        monkeypatch.setattr(engine, "SMALL", 32)


def shapes(min_rank, max_rank):
    sizes = st.lists(st.sampled_from([16, 1, 2, 3, 5, 48]), min_size=min_rank, max_size=max_rank)
    return sizes.filter(lambda shape: math.prod(shape) < 4000)


def indices(size, *shape, dtype=torch.int64):
    return torch.randint(size, shape, dtype=dtype, device=DEVICE)


def whole(x):
    return x.round_() if x.is_floating_point() else x


@st.composite
def scatters(draw, dtypes):
    """A target, a dimension, indices that may be the same along some dimensions, and values."""
    shape, dtype = draw(shapes(1, 4)), st.just(draw(dtypes))
    dim = draw(st.integers(0, len(shape) - 1))
    size = draw(st.sampled_from([1, shape[dim] // 2 + 1, shape[dim] + 3]))
    index_shape = [draw(st.sampled_from([full, 1])) for full in shape]
    index = indices(size, *index_shape, dtype=draw(st.sampled_from([torch.int64, torch.int32]))).expand(shape)
    x = draw(views([*shape[:dim], size, *shape[dim + 1 :]], dtype))
    return whole(x), dim, index, whole(draw(views(shape, dtype)))


@st.composite
def subscripts(draw, dtypes=any_dtype):
    """A tensor and indices in any layout, which broadcast, and of which some are negative."""
    shape, common = draw(shapes(1, 4)), draw(st.lists(st.integers(1, 3), max_size=3))
    dims = draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    chosen = [None] * (max(dims) + 1)
    for dim in dims:
        index = draw(broadcast_views(common, st.sampled_from([torch.int64, torch.int32])))
        memory = torch.empty(0, dtype=index.dtype, device=DEVICE).set_(index.untyped_storage())
        memory.random_(-shape[dim], shape[dim])
        chosen[dim] = index
    return draw(views(shape, dtypes)), chosen


@settings(max_examples=20)
@given(scatters(any_dtype))
def test_scatter_stores_one_of_the_values(early_vectors, call):
    assert_served(aten.scatter.src, *call)
    assert_served(aten.scatter_.value, *call[:3], 2.5)


@given(scatters(exact_dtype), st.sampled_from(["sum", "mean", "amax", "amin"]), st.booleans())
def test_scatter_reduce(early_vectors, call, how, include_self):
    assert_served(aten.scatter_reduce_.two, *call, how, include_self=include_self)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=str)
def test_products_that_meet_lose_no_factor(dtype):
    x, signs = tensor([[3] * 64] * 20, dtype), (indices(2, 22, 64) * 2 - 1).to(dtype)
    assert_served(aten.scatter_reduce.two, x, 0, indices(5, 22, 1).expand(22, 64), signs, "prod")
    assert_served(aten.scatter_.reduce, x, 1, indices(64, 19, 31), signs, reduce="multiply")


@settings(max_examples=40)
@given(subscripts())
def test_index_has_pytorchs_values_and_strides(early_vectors, call):
    assert_served(aten.index.Tensor, *call)


@settings(max_examples=25)
@given(st.data(), subscripts(exact_dtype), st.booleans(), st.booleans())
def test_index_put(early_vectors, data, call, accumulate, in_order):
    x, chosen = call
    values = data.draw(broadcast_views(list(aten.index(x, chosen).shape), st.just(x.dtype)))
    overload = data.draw(st.sampled_from([aten._index_put_impl_.default, aten.index_put.default]))
    with deterministic(in_order):
        assert_served(overload, whole(x), chosen, values.round() if x.dtype in FLOATS else values, accumulate)


@settings(max_examples=15)
@given(st.data(), shapes(1, 4), st.booleans())
def test_index_put_through_a_mask(data, shape, accumulate):
    x, first = data.draw(views(shape)), data.draw(st.integers(0, len(shape) - 1))
    stop = data.draw(st.integers(first + 1, len(shape)))
    mask = data.draw(views(shape[first:stop], st.just(torch.bool)))
    values = data.draw(broadcast_views([*shape[:first], 1, *shape[stop:]], st.just(x.dtype)))
    assert_served(aten.index_put_.default, x, [None] * first + [mask], values, accumulate)


@settings(max_examples=15)
@given(st.data(), shapes(1, 4), exact_dtype, st.booleans())
def test_index_add(early_vectors, data, shape, dtype, in_order):
    dim = data.draw(st.integers(0, len(shape) - 1))
    x, source = (whole(data.draw(views(shape, st.just(dtype)))) for _ in range(2))
    with deterministic(in_order):
        assert_served(aten.index_add_.default, x, dim, indices(shape[dim], 2 * shape[dim])[::2], source, alpha=3)


@given(st.data(), shapes(0, 4))
def test_flip(early_vectors, data, shape):
    dims = data.draw(st.sets(st.integers(0, max(len(shape) - 1, 0))))
    assert_served(aten.flip.default, data.draw(views(shape)), sorted(dims))


@settings(max_examples=20)
@given(st.data(), shapes(2, 4), st.sampled_from([0, 1, -3, 70, 2**40, -(2**40)]))
def test_triangles(early_vectors, data, shape, diagonal):
    x = data.draw(views(shape))
    assert_served(data.draw(st.sampled_from([aten.triu.default, aten.tril.default])), x, diagonal)
    assert_served(data.draw(st.sampled_from([aten.triu_.default, aten.tril_.default])), x, diagonal)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64], ids=str)
def test_whole_vectors_that_are_reversed_or_cross_the_diagonal(early_vectors, dtype):
    x = randn(2, 33, 48).relu().to(dtype)
    assert_served(aten.flip.default, x, [0, 2])
    assert_served(aten.tril.default, x, 3)
    assert_served(aten.triu_.default, x.mT, -5)


def test_triangles_replace_nan():
    with served("triu"):
        assert_values(tensor([[nan, inf], [nan, 1]]).triu(), [[nan, inf], [0, 1]])


def test_subscripts_in_python_and_their_gradient():
    x = torch.arange(6.0, device=DEVICE).view(2, 3).requires_grad_()
    with served("index", "_index_put_impl_"):
        y = x[:, tensor([-1, 0, 2], torch.int64)]
        y.backward(tensor([[1, 2, 3], [4, 5, 6]]))
        z = x.detach().clone()
        z[z > 3] = -1
        z[tensor([-2], torch.int32), tensor([0, 1], torch.int32)] = 0.5
    assert_values(y, [[2, 0, 2], [5, 3, 5]])
    assert_values(x.grad, [[2, 0, 4], [5, 0, 10]])
    assert_values(z, [[0.5, 0.5, 2], [3, -1, -1]])


@pytest.mark.parametrize("native", ["0", "1"])
def test_both_executors_serve_and_hand_back_lists_with_nones(native, monkeypatch):
    monkeypatch.setenv("TRITOPS_NATIVE", native)
    x, mask = randn(2, 3), tensor([True, False, True], torch.bool)
    assert check(aten.index.Tensor, x, [None, indices(3, 4)]) == "served"
    assert check(aten._index_put_impl_.default, x, [None, indices(3, 4)], torch.tensor(2.0)) == "served"
    assert check(aten._index_put_impl_.default, x, [None, mask], randn(2, 2)) == "served"
    assert check(aten.index.Tensor, x[:0], [None, indices(3, 4)]) == "empty"
    with on(["index", "index_put", "_index_put_impl_"]):
        x[:, mask] = tensor([7, 8])
        assert_values(x[:, mask], [[7, 8], [7, 8]])


def test_a_gpu_lays_out_a_result_by_contiguous_indices_if_theirs_differ():
    x, first, second = randn(4, 4), indices(4, 3, 2).t(), indices(4, 3)
    nvidia = backends.choose("nvidia")
    for is_cpu, strides in ((True, (1, 2)), (False, (3, 1))):
        device = dataclasses.replace(nvidia.typical, is_cpu=is_cpu)
        assert plan_for(nvidia, device, aten.index.Tensor, x, [first, second]).allocations[0].strides == strides
    assert check(aten.index.Tensor, x, [first, second]) == "served"


@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_extremes_keep_nan_of_either_sign(sign, dtype):
    x = tensor([math.copysign(nan, sign), 0, -inf, inf, -2, 5], dtype)
    index = tensor([0, 0, 1, 1, 1, 2, 3, 4, 4], torch.int64)
    source = tensor([1, -1, 1, math.copysign(nan, sign), -1, -inf, inf, -1, -3], dtype)
    with served("scatter_reduce"):
        assert_values(x.scatter_reduce(0, index, source, "amax"), [nan, nan, -inf, inf, -1, 5])
        assert_values(x.scatter_reduce(0, index, source, "amin"), [nan, nan, -inf, inf, -3, 5])
        assert_values(x.scatter_reduce(0, index, source, "amax", include_self=False), [1, nan, -inf, inf, -1, 5])


@pytest.mark.parametrize("rows", [2, 4100])
def test_halves_accumulate_in_fp32(rows):
    """In bf16, 256 + 1 is 256. The larger target is not widened, and takes the sorted route."""
    x, index = tensor([[256] * 8] * rows, torch.bfloat16), tensor([1] * 100, torch.int64)
    ones, spread = x.new_ones(100, 8), index[:, None].expand(100, 8)
    with served("index_add", "scatter_add", "index_put", "scatter", "scatter_reduce"):
        sums = x.index_add(0, index, ones), x.scatter_add(0, spread, ones), x.index_put((index,), ones, True)
        sums += (x.scatter(0, spread, 1, reduce="add"),)
        mean = x.scatter_reduce(0, spread, 3 * ones, "mean", include_self=False)
    for result in sums:
        assert_values(result[:2, -1], [256, 356])
    assert_values(mean[:2, -1], [256, 3])


def test_integer_means_round_down():
    x, index = tensor([0, 0, 9], torch.int32), tensor([0, 0, 1, 1], torch.int64)
    with served("scatter_reduce"):
        assert_values(x.scatter_reduce(0, index, tensor([-3, -4, 3, 4], torch.int32), "mean"), [-3, 2, 9])


def test_scalars_keep_their_precision():
    index = tensor([0], torch.int64)
    with served("scatter", "index_add"):
        assert tensor([0], torch.float64).scatter(0, index, 0.1).item() == 0.1
        assert tensor([0], torch.int64).scatter(0, index, 2**62 + 1).item() == 2**62 + 1
        assert tensor([0], torch.bool).scatter(0, index, 1e-60).item()
        assert tensor([0], torch.float64).index_add(0, index, tensor([1], torch.float64), alpha=0.1).item() == 0.1


@pytest.mark.parametrize("width", [1, 40])
def test_the_deterministic_flag_sorts_instead_of_racing(early_vectors, width, launches):
    index = (9 ** torch.rand(150, device=DEVICE)).long() - 1  # Runs both shorter and longer than a segment.
    x, source, spread = randn(9, width, dtype=torch.float64), randn(150, width).double(), index[:, None]
    with deterministic():
        assert_served(aten.index_add.default, x, 0, index, source, alpha=0.5)
        assert_served(aten.scatter_add.default, x, 0, spread.expand_as(source), source)
        assert_served(aten.scatter.src, x, 0, spread.expand_as(source), source)
        assert check(aten.scatter_reduce.two, x, 0, spread, source, "prod") in ("raised", "no deterministic kernel")
    assert "scatter" not in {launch.variant.name for launch in launches}


def test_accumulating_index_put_never_races(launches):
    assert_served(aten.index_put_.default, randn(7, 11), [indices(7, 13)], randn(13, 11), True)
    assert "write_segments" in {launch.variant.name for launch in launches}


@pytest.mark.parametrize(
    "values, right", [([1, 3, 0], True), ([2, 3, 0], True), ([3, 3, 0], False), ([2, 3, 2], False)]
)
def test_only_a_value_that_was_sent_may_win(values, right):
    arguments = (tensor([0, 0, 0]), 0, tensor([0, 0, 1], torch.int64), tensor([1, 2, 3])), {}
    ours, stock = Run(tensor(values), arguments), Run(tensor([2, 3, 0]), arguments)
    assert torch.equal(recipe_for("scatter").reconcile(ours, stock).result, ours.result) == right


def test_invalid_calls_raise_pytorchs_errors():
    x, index = randn(3, 4), indices(3, 2)
    for call in [
        (aten.index.Tensor, x, [index, indices(3, 3)]),
        (aten.index.Tensor, x, [index, index, index]),
        (aten.index.Tensor, x, [index.float()]),
        (aten.index_put_.default, x, [index], randn(3, 4)),
        (aten.index_put_.default, x, [index], randn(2, 4).double()),
        (aten.index_put_.default, x, [x.t() > 0], randn()),
        (aten.index_put_.default, x, [indices(3, 3)], x),
        (aten.index_add.default, randn(), 0, indices(1, 1), randn(1)),
        (aten.index_add_.default, x[:1].expand(3, 4), 0, index, randn(2, 4)),
        (aten.scatter.value, x.to(torch.int8), 0, index[None], 300),
        (aten.scatter_reduce.two, x, 0, index[None], x, "median"),
        (aten.flip.default, x, [1, -1]),
    ]:
        assert check(*call) == "raised", call


BAD_INDICES = [
    "x[index(4)]",
    "x[:, index(-4)] = 1",
    "x.index_put_((index(2**32),), x[:1] + 1, True)",
    "x.index_add_(0, index(-1), x[:1] + 1)",
    "x.scatter_(1, index(3)[None], 1)",
]


@pytest.mark.parametrize("statement", BAD_INDICES)
def test_an_index_out_of_range_is_an_error_and_writes_nothing(statement):
    code = f"""
import pytest, torch, tritops
memory = torch.zeros(3, 4, 3, device=DEVICE)
x, index = memory[1], lambda value: torch.tensor([value], device=DEVICE)
with tritops.enabled(["index*", "_index_put_impl_", "scatter"], backend={BACKEND!r}, everything=True):
    with pytest.raises(RuntimeError, match="index out of bounds|device-side assert|driver error 710"):
        {statement}
        memory.cpu()
assert not any(record.handed_back for record in tritops.stats().values())
assert memory.is_cuda or not memory.any()
"""
    if ON_GPU:  # The error ends the process's use of the device.
        run_python(code + "import os; os._exit(0)")
    else:
        exec(code, {"DEVICE": DEVICE})


def test_the_kernels_for_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(layout, "INT32_LIMIT", 0)
    x, index = randn(5, 7, 3), indices(7, 19)
    assert_served(aten.index.Tensor, x, [None, index - 7])
    assert_served(aten.index_put.default, x, [None, index], randn(5, 19, 3), True)
    assert_served(aten.index_add.default, x, 1, index, randn(5, 19, 3))
    assert_served(aten.flip.default, x, [0, 2])
    assert_served(aten.tril.default, x)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x, last = torch.zeros(16385, 131072, dtype=torch.float16, device=DEVICE), tensor([16384], torch.int32)
    row = torch.ones_like(x[:1])
    with served("_index_put_impl_", "index_add_", "scatter_", "index", "flip", "triu_"):
        x[last] = 4 * row
        x.index_put_((last,), row, True).index_add_(0, last, row, alpha=2)
        x.scatter_(0, last[None].long(), 9)
        found, flipped = x[last], x.flip(0, 1)[0].clone()
        x.triu_()
    assert found[0, 0] == flipped[-1] == 9 and (found[0, 1:] == 7).all() and (flipped[:-1] == 7).all()
    assert x[-1, 16383:16385].tolist() == [0, 7] and not x[:-1].any()
