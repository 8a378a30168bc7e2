"""Embedding bags, segments, writes by index or by mask, searches, runs, and FSDP's packed copies."""

import itertools
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.engines.test_properties import any_dtype, assert_served, broadcast_views, shapes, views
from tests.ops.test_layers import assert_quickly_served, sides
from tests.ops.test_scatter import deterministic
from tests.support import DEVICE, ON_GPU, assert_accurate, assert_values, examples, on, randn, served, tensor
from tritops.ops.indexing.runs import numbered_runs
from tritops.ops.reduction.segments import reduced_segments

aten = torch.ops.aten
ELSEWHERE = dict.fromkeys(
    ("_embedding_bag_forward_only", "_embedding_bag_dense_backward", "embedding_renorm_"), "ops/test_indexing.py"
)
numeric_dtype, wide_float = (
    any_dtype.filter(lambda dtype: dtype is not torch.bool),
    st.sampled_from([torch.float32, torch.float64]),
)
index_dtype = st.sampled_from([torch.int64, torch.int32])
filled_shapes = shapes(1, 3)
on_the_host = pytest.mark.skipif(ON_GPU, reason="a failed assertion would end the device's context")


def large_calls(empty):
    table, pooled = empty(50_000, 128, dtype=torch.float16), empty(4096, 128, dtype=torch.float16)
    indices, offsets, weights = empty(1 << 16, dtype=torch.int64), empty(4096, dtype=torch.int64), empty(1 << 16).half()
    mask = empty(4096, 128, dtype=torch.bool)
    return [
        (aten._embedding_bag.default, table, indices, offsets, False, 0, False, weights),
        (aten._embedding_bag.default, table, indices, offsets, False, 2),
        (
            aten._embedding_bag_dense_backward.default,
            pooled,
            indices,
            indices,
            offsets,
            offsets,
            50_000,
            False,
            1,
            None,
        ),
        (aten._embedding_bag_per_sample_weights_backward.default, pooled, table, indices, offsets, indices, 0),
        (reduced_segments, table, "max", offsets, None),
        (aten.searchsorted.Tensor, empty(4096, 100), empty(4096, 64)),
        (numbered_runs, indices, offsets, offsets[:1]),
        (aten.masked_scatter_.default, pooled, mask, table),
        (aten.nonzero_static.default, mask, 1000),
    ]


def below(size, *shape, dtype=torch.int64):
    return torch.randint(size, shape, dtype=dtype, device=DEVICE)


def offsets_of(lengths, dtype=torch.int64):
    return tensor([0, *itertools.accumulate(lengths)], dtype)


bag_lengths = st.lists(st.sampled_from([0, 1, 2, 5, 40]), min_size=1, max_size=12).filter(any)


@examples(20)
@given(st.data(), bag_lengths, st.sampled_from([1, 3, 64, 300]), st.integers(0, 2), st.booleans(), index_dtype)
def test_embedding_bag(data, lengths, width, mode, include_last, dtype):
    table, indices = data.draw(views([7, width], wide_float)), below(7, sum(lengths), dtype=dtype)
    offsets, padding = offsets_of(lengths, dtype)[: len(lengths) + include_last], data.draw(st.sampled_from([-1, 2]))
    weights = data.draw(st.none() | views(indices.shape, st.just(table.dtype))) if mode == 0 else None
    call = table, indices, offsets, False, mode, False, weights, include_last, padding
    assert_served(aten._embedding_bag_forward_only.default, *call)
    with served("_embedding_bag"):
        pooled, bag_of, sizes, winners = aten._embedding_bag(*call)
    grad = data.draw(views(pooled.shape, st.just(table.dtype)))
    saved = grad, indices, bag_of, sizes, winners, 7, False, mode, weights, padding
    assert_served(aten._embedding_bag_dense_backward.default, *saved)
    assert_served(
        aten._embedding_bag_per_sample_weights_backward.default, grad, table, indices, offsets, bag_of, 0, padding
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("ours", ["_embedding_bag", "_embedding_bag_dense_backward"])
def test_either_half_of_an_embedding_bag_pairs_with_pytorchs_other(ours, mode):
    indices, offsets, grad = tensor([4, 0, 0, 2, 1, 1, 3], torch.int64), offsets_of([2, 0, 2, 2, 1]), randn(5, 3)

    def gradient(table):
        pooled = F.embedding_bag(
            indices, table.requires_grad_(), offsets, mode=mode, include_last_offset=True, padding_idx=1
        )
        return torch.autograd.grad(pooled, table, grad.to(table.dtype))[0]

    table = randn(5, 3)
    with served(ours):
        found = gradient(table.clone())
    assert_accurate(found, gradient, table)


def test_the_gradient_of_many_indices_with_one_frequent_row():
    indices = below(3000, 33_000).where(below(4, 33_000) > 0, 17)
    bag_of, grad = torch.arange(33_000, device=DEVICE) // 11, randn(3000, 2)
    sizes = torch.full((3000,), 11, device=DEVICE)
    assert_quickly_served(
        aten._embedding_bag_dense_backward.default, grad, indices, bag_of, sizes, sizes, 3001, False, 1, None, 5
    )


def test_the_gradient_of_a_maximum_under_the_deterministic_flag():
    table, indices = tensor([[1, 5], [2, 3]]).requires_grad_(), tensor([[0, 1], [1, 1], [1, 0]], torch.int64)
    with deterministic(), served("_embedding_bag", "_embedding_bag_backward"):
        F.embedding_bag(indices, table, mode="max").sum().backward()
    assert_values(table.grad, [[0, 2], [3, 1]])


def test_only_a_first_nan_is_the_maximum_of_a_bag():
    table, indices = tensor([[nan], [1], [-inf]]), tensor([0, 1, 1, 0, 2, 2], torch.int64)
    with served("_embedding_bag_forward_only"):
        assert_values(F.embedding_bag(indices.view(3, 2), table, mode="max"), [[nan], [1], [-inf]])


@examples(16)
@given(st.data(), bag_lengths, sides(2, 1, 3), st.sampled_from(["sum", "mean", "max", "min"]), st.booleans())
def test_segment_reduce(data, lengths, others, reduce, by_offsets):
    before, after = others[: data.draw(st.integers(0, 1))], others[data.draw(st.integers(1, 2)) :]
    x = data.draw(views([*before, sum(lengths) + 2 * by_offsets, *after], wide_float))
    cuts = offsets_of(lengths) + 1 if by_offsets else tensor(lengths, data.draw(index_dtype))
    named = {"offsets" if by_offsets else "lengths": cuts.expand(*before, -1), "axis": len(before)}
    named["initial"] = data.draw(st.sampled_from([None, 0.5]))
    assert_served(aten.segment_reduce.default, x, reduce, **named)
    if reduce in ("sum", "mean"):
        output = aten.segment_reduce(x, reduce, **named)
        assert_served(aten._segment_reduce_backward.default, torch.randn_like(output), output, x, reduce, **named)


@examples(14)
@given(st.data(), filled_shapes)
def test_slices_by_index(data, shape):
    x, dim = data.draw(views(shape, numeric_dtype)), data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = below(shape[dim], data.draw(st.integers(1, 4)), 2)[:, 0]
    source = data.draw(views(x.index_select(dim, indices).shape, st.just(x.dtype)))
    assert_quickly_served(aten.index_copy.default, x, dim, indices, source)
    assert_quickly_served(aten.index_fill_.int_Scalar, x, dim, indices - shape[dim] // 2, 3)
    assert_quickly_served(aten.index_fill_.int_Tensor, x, dim, indices, source.flatten()[0])
    reduce, include_self = data.draw(st.sampled_from(["mean", "amax", "amin"])), data.draw(st.booleans())
    assert_quickly_served(aten.index_reduce_.default, x, dim, indices, source, reduce, include_self=include_self)


def test_the_last_copy_wins_under_the_deterministic_flag():
    x, indices, source = randn(3, 4), tensor([1, 1, 0, 1], torch.int64), randn(4, 4)
    with deterministic(), served("index_copy"):
        result = x.index_copy(0, indices, source)
    assert torch.equal(result, torch.stack([source[2], source[3], x[2]]))


@examples(12)
@given(st.data(), shapes(0, 3), shapes(0, 2), st.booleans())
def test_take_and_put(data, shape, taken, accumulate):
    x = data.draw(views(shape, st.sampled_from([torch.int64, torch.bool]) if accumulate else any_dtype))
    indices = data.draw(views(taken, st.just(torch.int64))).copy_(below(2 * x.numel(), *taken) - x.numel())
    assert_quickly_served(aten.take.default, x, indices)
    assert_quickly_served(aten.put_.default, x, indices, data.draw(views(taken[::-1], st.just(x.dtype))), accumulate)


@examples(8)
@given(st.data(), st.sampled_from([1, 6, 700]), st.sampled_from([1.0, 2.0]), index_dtype)
def test_embedding_renorm(data, width, order, dtype):
    table = data.draw(views([9, width], wide_float)).contiguous()
    table[::2] /= 10 * width
    assert_served(aten.embedding_renorm_.default, table, below(7, 4, 5, dtype=dtype), 1.5, order)


@examples(12)
@given(st.data(), shapes(0, 3))
def test_masked_scatter(data, shape):
    x = data.draw(views(shape))
    mask, source = (
        data.draw(broadcast_views(shape, st.just(torch.bool))),
        data.draw(views([x.numel(), 2], st.just(x.dtype))),
    )
    assert_quickly_served(aten.masked_scatter_.default, x, mask, source)


@examples(12)
@given(st.data(), filled_shapes, st.sampled_from([0.3, 1.5]), st.booleans(), st.booleans())
def test_nonzero_static_and_unique_consecutive(data, shape, share, inverse, counts):
    x = data.draw(views(shape))
    x.copy_(below(2, *shape))
    assert_quickly_served(aten.nonzero_static.default, x, size=int(share * x.numel()), fill_value=-(2**40))
    assert_quickly_served(aten.unique_consecutive.default, x, inverse, counts)


@examples(12)
@given(st.data(), bag_lengths | st.just([0, 0]), index_dtype, st.booleans())
def test_repeat_interleave(data, lengths, dtype, sized):
    repeats = tensor(lengths * data.draw(st.sampled_from([1, 1, 100])), dtype).repeat_interleave(2)[::2]
    assert_quickly_served(aten.repeat_interleave.Tensor, repeats, output_size=int(repeats.sum()) if sized else None)


@examples(16)
@given(st.data(), filled_shapes, st.sampled_from([1, 2, 7, 64]), st.booleans(), st.booleans())
def test_searches(data, shape, length, right, narrow):
    x, rows = (
        data.draw(views(shape, numeric_dtype)),
        data.draw(views([*shape[:-1], length], numeric_dtype)).sort().values,
    )
    assert_quickly_served(aten.searchsorted.Tensor, rows, x, right=right, out_int32=narrow)
    boundaries = rows.flatten()[:length].sort().values
    assert_quickly_served(aten.bucketize.Tensor, x, boundaries, right=right, out_int32=narrow)
    assert_quickly_served(aten.bucketize.Scalar, data.draw(st.sampled_from([1, 0.5])), boundaries, right=right)


@pytest.mark.parametrize("right", [False, True])
def test_a_search_among_nans_and_infinities(right):
    values = tensor([-inf, -0.0, 0, 1, 1, inf, nan, nan])
    for length in range(1, 9):
        assert_served(aten.searchsorted.Tensor, values[-length:], values, right=right)


@examples(10)
@given(st.data(), st.lists(sides(2, 1, 9), min_size=1, max_size=4), st.integers(1, 4), st.integers(0, 1))
def test_packing_and_unpacking_chunks(data, sizes, chunks, dim):
    tensors = [data.draw(views([2] * dim + each, st.just(torch.bfloat16))) for each in sizes]
    packed = aten._chunk_cat(tensors, dim, chunks)
    assert_served(aten._chunk_cat.default, tensors, dim, chunks)
    assert_served(aten._chunk_cat.out, tensors, dim, chunks, out=torch.ones_like(packed, dtype=torch.float32))
    widths = [-(-rows // chunks) * columns for rows, columns in sizes]
    outs = [torch.ones_like(part, memory_format=torch.contiguous_format) for part in packed.split(widths, -1)]
    assert_served(aten.split_with_sizes_copy.out, packed, widths, -1, out=outs)


def longs(*values):
    return tensor(values, torch.int64)


@on_the_host
@pytest.mark.parametrize(
    "name, call",
    [
        ("_embedding_bag", lambda x: aten._embedding_bag(x, longs(0, 3), longs(0))),
        ("_embedding_bag", lambda x: aten._embedding_bag(x, longs(0, -1), longs(0))),
        ("_embedding_bag", lambda x: aten._embedding_bag(x, longs(0, 1), longs(0, 5))),
        ("_embedding_bag", lambda x: aten._embedding_bag(x, longs(0, 1), longs(0, 2, 1))),
        ("segment_reduce", lambda x: torch.segment_reduce(x, "sum", offsets=longs(0, 4))),
        ("index_copy", lambda x: x.index_copy(0, longs(-1), x[:1])),
        ("index_fill_", lambda x: x.index_fill_(0, longs(3), 0)),
        ("take", lambda x: x.take(longs(-7))),
        ("put_", lambda x: x.put_(longs(6), tensor([1]))),
        ("embedding_renorm_", lambda x: torch.embedding_renorm_(x, longs(3), 1, 2)),
        ("masked_scatter_", lambda x: x.masked_scatter_(x == x, randn(5))),
        ("repeat_interleave", lambda x: torch.repeat_interleave(longs(1, 2), output_size=4)),
        ("repeat_interleave", lambda x: torch.repeat_interleave(longs(3, -1), output_size=2)),
    ],
)
def test_a_bad_index_stops_the_kernel(name, call):
    with on([name]), pytest.raises(RuntimeError, match="index out of bounds"):
        call(randn(3, 2))


@pytest.mark.parametrize(
    "name, call, message",
    [
        ("repeat_interleave", torch.repeat_interleave, "negative"),
        ("bincount", torch.bincount, "non-negative"),
        ("segment_reduce", lambda lengths: torch.segment_reduce(randn(2), "sum", lengths=lengths), "negative"),
    ],
)
def test_what_pytorch_checks_on_the_host_raises_its_error(name, call, message):
    with on([name]), pytest.raises(RuntimeError, match=message):
        call(longs(3, -1))
