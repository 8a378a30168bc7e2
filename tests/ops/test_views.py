"""Composite ops that reach our kernels through their leaves, and copies of negative and conjugate views."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.oracle import check
from tests.support import DEVICE, on, randn, tensor

aten = torch.ops.aten
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def large_calls(empty):
    pairs = empty(4096, 1024, dtype=torch.complex64)
    return [(aten.clone.default, torch._neg_view(pairs.conj())), (aten.clone.default, torch._neg_view(empty(5)))]


@contextlib.contextmanager
def only_our_kernels():
    """Nothing is handed back, and each op that computes has a planner."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, on():
        tritops.reset_stats()
        yield
    stats = tritops.stats()
    assert stats and not {name: record.reasons for name, record in stats.items() if record.handed_back}
    called = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    composites = {"isclose", "allclose", "isfinite", "resolve_neg", "resolve_conj", "to", "item", "__iand__", "__ior__"}
    assert called - composites - set(stats) <= {"_local_scalar_dense", "empty", "empty_strided", "promote_types"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("options", [{}, {"rtol": 0.1, "atol": 0.5, "equal_nan": True}, {"rtol": 0, "atol": 0}])
def test_isclose_and_allclose(dtype, options):
    special = [torch.inf, -torch.inf, torch.nan] if dtype.is_floating_point else []
    x = tensor([0, 1, 1.000001, 1.4, 100, 105, *special]).to(dtype)

    def compare(column):
        return torch.isclose(x, column, **options), [torch.allclose(x, y, **options) for y in (x, column)]

    x, column = torch.broadcast_tensors(x, x[:, None])
    with only_our_kernels():
        close, verdicts = compare(column)
    assert torch.equal(close, compare(column)[0]) and verdicts == compare(column)[1]


def numbers(*shape, dtype):
    return torch.complex(randn(*shape), randn(*shape)).to(dtype) if dtype.is_complex else (9 * randn(*shape)).to(dtype)


def bits(x):
    return x.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", [*COMPLEX, torch.bfloat16, torch.float64, torch.int16], ids=str)
def test_resolving(dtype):
    x = numbers(4, 6, dtype=dtype)
    views = [torch._neg_view(x), torch._neg_view(x.t()[1::2]), torch._neg_view(x[0, 0]), torch._neg_view(x[:0])]
    views += [x.conj(), x.t().conj(), x.conj().imag] if dtype.is_complex else []
    views += [torch._neg_view(x.conj())] if dtype in COMPLEX[1:] else []  # PyTorch cannot do both to halves.
    with only_our_kernels():
        resolved = [view.resolve_conj().resolve_neg() for view in views]
    for ours, view in zip(resolved, views):
        stock = view.resolve_conj().resolve_neg()
        assert not ours.is_conj() and not ours.is_neg() and ours.stride() == stock.stride()
        assert torch.equal(bits(ours.flatten()), bits(stock.flatten()))


def test_the_sign_of_zero_changes():
    zeros = torch.complex(tensor([0.0, -0.0]), tensor([0.0, -0.0])).conj()
    with only_our_kernels():
        resolved = zeros.resolve_conj()
    assert torch.view_as_real(resolved).signbit().tolist() == [[False, True], [True, False]]


@given(st.data(), st.sampled_from([(), (7,), (3, 5), (130, 131)]), st.booleans())
def test_copies_between_views(data, shape, is_complex):
    def view(dtypes, layouts):
        x = data.draw(st.sampled_from(layouts))(data.draw(st.sampled_from(dtypes)))
        x = x.conj() if data.draw(st.booleans()) else x
        return torch._neg_view(x) if data.draw(st.booleans()) else x

    layouts = [
        lambda dtype: numbers(*shape, dtype=dtype),
        lambda dtype: numbers(*shape[::-1], dtype=dtype).t(),
        lambda dtype: numbers(*shape, 2, dtype=dtype)[..., 1],
        lambda dtype: numbers(*shape[1:], dtype=dtype),
    ]
    dtypes = COMPLEX[1:] if is_complex else [torch.float32, torch.bfloat16, torch.int64]
    target, source = view(dtypes, layouts[:3]), view(dtypes, layouts)
    assert check(aten.copy_.default, target, source, real_tiles=True) == "served"


def test_a_view_is_resolved_in_place():
    x = numbers(9, dtype=torch.complex64)
    assert check(aten.copy_.default, x, x.conj()) == "served"


def test_what_stays_with_pytorch():
    real, pairs, truths = randn(4), numbers(4, dtype=torch.complex32), torch.ones(4, dtype=torch.bool, device=DEVICE)
    for target, source in itertools.permutations([real, pairs]):
        assert check(aten.copy_.default, target, source) == "unsupported dtype"
    assert check(aten.copy_.default, truths, torch._neg_view(real)) == "raised"
    assert check(aten.neg.default, pairs) == check(aten.cat.default, [pairs, pairs]) == "unsupported dtype"
    assert check(aten._to_copy.default, real, dtype=torch.complex32) == "unsupported dtype"
