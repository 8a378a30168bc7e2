"""The two ops with which a device graph takes its arguments and gives its results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.support import DEVICE, examples, fused_by_us, on
from tritops.dispatch import custom_ops
from tritops.ops.movement import spans

copy_spans, empty_spans = torch.ops.tritops.copy_spans.default, torch.ops.tritops.empty_spans.default
LAYOUTS = st.tuples(
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 50)), max_size=2),
    st.sampled_from([0, 0, 1, 4]),
)


def large_calls(empty):
    tensors = [empty(4096, 1024), empty(7, dtype=torch.bool), empty(300, 5, dtype=torch.float32)]
    return [(copy_spans, [torch.empty_like(x) for x in tensors], tensors)]


def call_every_op():
    sources = [torch.randn(size, device=DEVICE) for size in (3, 4, 5)]
    copy_spans(empty_spans(sources, 1), sources)


def new(dtype, dims, offset):
    memory = torch.randint(100, (4000,), device=DEVICE).to(dtype)
    return memory.as_strided([size for size, _ in dims], [stride for _, stride in dims], offset)


@pytest.mark.parametrize("route", ["kernel", "fallback"])
@examples(15)
@given(st.lists(LAYOUTS, min_size=2, max_size=5), st.integers(0, 5))
def test_tensors_survive_a_round_trip_through_a_pack(route, layouts, loose):
    loose = loose if loose < len(layouts) - 1 else len(layouts)
    sources, targets = ([new(*layout) for layout in layouts] for _ in range(2))
    memories = [x.as_strided((4000,), (1,), 0) for x in targets]
    expected = [x.clone() for x in memories]
    for memory, source in zip(expected, sources):
        spans.bytes_of(memory.as_strided(source.shape, source.stride(), source.storage_offset())).copy_(
            spans.bytes_of(source)
        )
    allocate, copy = (empty_spans, copy_spans) if route == "kernel" else (spans._empty_in_torch, spans._copy_in_torch)
    with fused_by_us(*["copy_spans", "empty_spans"] * (route == "kernel")):
        custom_ops.install()
        copy(between := allocate(sources, loose), sources)
        copy(targets, between)
    assert len(between) == min(loose + 1, len(layouts))
    torch.testing.assert_close(between[:loose], sources[:loose], rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(memories, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [[4, 5], [4], [129], [4, 4, 4]], ids=str)
def test_spans_that_differ_are_refused_with_nothing_written(sizes):
    sources = [torch.ones(4, dtype=torch.uint8, device=DEVICE) for _ in range(2)]
    targets = [sources[0].new_zeros(size) for size in sizes]
    with on([]), pytest.raises(ValueError, match=spans.MISMATCH):
        custom_ops.install()
        copy_spans(targets, sources)
    assert tritops.stats()["copy_spans"].handed_back and not any(x.any() for x in targets)
