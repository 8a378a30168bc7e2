"""Subscripts with masks, which `everything=True` turns into indices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.oracle import check, executing
from tests.support import DEVICE, ON_GPU, assert_values, examples, on, plan_for, randn, served, setting, tensor
from tritops import backends
from tritops.dispatch import python_route, switch
from tritops.runtime import counters

aten = torch.ops.aten
PUTS = aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default
pytestmark = pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")


@st.composite
def masked(draw):
    """A tensor in any layout, and indices with at least one mask that may select nothing."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    x = randn(*shape).permute(draw(st.permutations(range(len(shape)))))
    first = draw(st.integers(0, x.ndim - 1))
    end = draw(st.integers(first + 1, x.ndim))
    mask = randn(*x.shape[first:end][::-1]).permute(*reversed(range(end - first))) > draw(st.sampled_from([-9, 0, 9]))
    indices = [*[None] * first, mask.to(torch.uint8) * 7 if draw(st.booleans()) else mask]
    for size in x.shape[end:][: draw(st.integers(0, 2))]:
        last = torch.arange(size, device=DEVICE) == size - 1
        indices.append(draw(st.sampled_from([None, last, tensor([-1], torch.int32)])))
    return x, indices


@examples(40)
@given(st.data(), masked(), st.sampled_from(PUTS), st.booleans())
def test_masks_among_other_indices(data, subscript, put, accumulate):
    x, indices = subscript
    assert check(aten.index.Tensor, x, indices) == "served"
    shape = [data.draw(st.sampled_from([size, size, 1])) for size in aten.index(x, indices).shape]
    dtypes = [index.dtype for index in indices if index is not None]
    is_refused = dtypes == [torch.uint8] and set(shape) == {1} and not (accumulate or ON_GPU)
    assert check(put, x, indices, randn(*shape), accumulate) == ("raised" if is_refused else "served")


@pytest.mark.parametrize("native", [False, True])
def test_a_call_is_counted_once_and_has_pytorchs_gradients(native):
    x, values = tensor([[1, -2, 3], [-4, 5, -6]]).requires_grad_(), tensor([7, 8, 9]).requires_grad_()
    mask = x > 0
    with switch.applied(executing(["index", "*index_put*", "nonzero"], native)):
        tritops.reset_stats()
        y, z = x[mask], x.clone()
        z[~mask] = values
        calls = {name: record.served for name, record in tritops.stats().items()}
        assert calls == {"index": 1, "index_put_": 1, "nonzero": 2}
        torch.autograd.backward([y, z], [tensor([10, 20, 30]), tensor([[1, 2, 3], [4, 5, 6]])])
    assert not any(record.handed_back for record in tritops.stats().values())
    assert_values(y, [1, 3, 5])
    assert_values(z, [[1, 7, 3], [8, 5, 9]])
    assert_values(x.grad, [[11, 0, 23], [0, 35, 0]])
    assert_values(values.grad, [2, 4, 6])


def test_other_forms_and_dtypes():
    x, mask = randn(3, 2), tensor([True, False, True], torch.bool)
    assert check(aten.index.Tensor_out, x, [mask], out=randn(2, 2)) == "served"
    assert check(aten.index_put.out, x, [mask], randn(2, 2), out=randn(3, 2)) == "served"
    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.float64):
        assert check(aten.index.Tensor, x.to(dtype), [mask]) == "served"
        assert check(aten.index_put_.default, x.to(dtype), [mask], randn(2, 2, dtype=dtype)) == "served"
    with served("index"), torch.inference_mode():
        assert x[mask].is_inference()


def test_errors_are_pytorchs():
    x, mask, rows = randn(3, 2), tensor([True, False, True], torch.bool), tensor([0, 1, 0], torch.int64)
    for indices in ([None, mask], [mask[:0]], [mask, rows], [x > 0, rows], [mask, x], [mask[:, None, None]]):
        assert check(aten.index.Tensor, x, indices) == "raised"
        assert check(aten.index_put_.default, x, indices, randn(2)) == "raised"
    for put in PUTS:
        assert check(put, x, [mask], randn(3, 2)) == "raised"
        assert check(put, x, [mask & ~mask], randn(3, 2)) == "raised"
        assert check(put, x, [mask.byte()], torch.tensor(1.0)) == "raised"
    assert check(aten.index_put_.default, mask, [mask], mask[:2].clone()) == "raised"


def test_a_mask_of_bytes_warns():
    with served("index"), pytest.warns(UserWarning, match="torch.uint8 is deprecated"):
        assert_values(tensor([1, 2])[tensor([0, 3], torch.uint8)], [2])


def test_by_default_masks_stay_with_pytorch():
    nvidia, x = backends.choose("nvidia"), randn(3)
    plan = plan_for(nvidia, nvidia.typical, aten.index.Tensor, x, [x > 0], everything=False)
    assert not plan.rewrites and plan.counter == counters.counter_for("index", "shape depends on a mask")


def test_an_observer_sees_the_calls_that_do_the_work():
    x, seen = tensor([1, -2, 3]), []
    watched = python_route.observed(
        setting(["index", "nonzero"]), lambda call: seen.append(call.op.name) or call.serve()
    )
    with switch.applied(watched):
        y = x[x > 0]
    assert_values(y, [1, 3])
    assert seen == ["nonzero", "index"]


def test_a_capture_is_left_to_pytorch(monkeypatch):
    x = tensor([1, -2, 3])
    with on("index"):
        monkeypatch.setattr(switch.current().target.platform, "capturing", lambda: True)
        tritops.reset_stats()
        y = x[x > 0]
    assert_values(y, [1, 3])
    assert tritops.stats() == {"index": tritops.OpStats(0, {"graph capture": 1})}
