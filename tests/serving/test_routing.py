"""The routers, the blocks and the sum, against the same steps written out for one token at a time."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.serving.ways import BRAIN, DTYPES, SINGLE, WAYS, assert_rounded, each_way, kernels, on_three_cores
from tests.support import DEVICE, examples, randn, tensor
from tritops import fused
from tritops.compat.gems import layers

INDICES = st.sampled_from([torch.int32, torch.int64])


def best(scores, count, among=None):
    return sorted(range(len(scores)) if among is None else among, key=lambda index: (-scores[index], index))[:count]


def softmax_buffers(tokens, top_k, index=torch.int32):
    return [torch.full((tokens, top_k), -7, dtype=dtype, device=DEVICE) for dtype in (SINGLE, index, torch.int32)]


def check_topk_softmax(logits=None, top_k=3, renormalize=False, index=torch.int32, ways=(kernels,)):
    logits = randn(5, 11) if logits is None else logits
    tokens = len(logits)
    chosen = tensor([best(row, top_k) for row in logits.tolist()], torch.int64).view(tokens, top_k)
    expected = logits.double().softmax(1).gather(1, chosen)
    for way in ways:
        weights, indices, sources = buffers = softmax_buffers(tokens, top_k, index)
        with way("topk_softmax_"):
            fused.topk_softmax(*buffers, logits, renormalize)
        assert indices.tolist() == chosen.tolist()
        assert sources.tolist() == [[slot * tokens + token for slot in range(top_k)] for token in range(tokens)]
        assert_rounded(weights, expected / expected.sum(1, keepdim=True) if renormalize else expected)


@examples(15)
@given(st.integers(0, 20), st.integers(1, 300), st.integers(1, 9), st.sampled_from(DTYPES), st.booleans(), INDICES)
@example(0, 8, 2, BRAIN, False, torch.int32)
def test_topk_softmax(tokens, experts, top_k, dtype, renormalize, index):
    logits = (randn(experts, tokens, dtype=dtype) * 4).round().T / 2  # Ties are common.
    check_topk_softmax(logits if tokens % 2 else logits.contiguous(), min(top_k, experts), renormalize, index, WAYS)


def test_topk_softmax_on_whole_vectors():
    check_topk_softmax(randn(33, 1024, dtype=BRAIN), 2)


@examples(10)
@given(
    st.integers(1, 12), st.integers(2, 300), st.integers(1, 9), st.sampled_from([-3.0, 0.0, 1.0]), st.integers(0, 16)
)
@example(130, 256, 8, 1.0, 14)
def test_scores_that_differ_only_in_their_last_bits(tokens, experts, top_k, around, bits):
    steps = torch.randint(1 << bits, (tokens, experts), dtype=torch.int32, device=DEVICE)
    check_topk_softmax((tensor(around).view(torch.int32) + steps).view(SINGLE), min(top_k, experts))


def test_a_close_score_just_outside_the_top_k_is_noticed():
    check_topk_softmax(tensor([[1, 5, 1 + 2**-23, 0]]), 2)


@pytest.mark.parametrize("groups, members", [(8, 32), (3, 70), (16, 5)])
def test_grouped_topk_of_many_tokens(groups, members):
    logits, bias = randn(33000 // (groups * members) + 1, groups * members), randn(groups * members)
    logits[::7, ::5], logits[1], results = torch.nan, -bias, []
    for way in WAYS:
        with way("grouped_topk"):
            results.append(fused.grouped_topk(logits, groups, 2, 6, False, 1.0, bias))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@each_way
def test_experts_differ_whatever_the_scores(way):
    logits = tensor([[torch.nan, 0, -torch.inf, 1], [-torch.inf] * 4, [torch.nan] * 4, [0, -torch.inf, -torch.inf, 0]])
    weights, indices, _ = buffers = softmax_buffers(4, 3)
    with way("topk_softmax_", "grouped_topk"):
        fused.topk_softmax(*buffers, logits)
        _, grouped = fused.grouped_topk(logits, 2, 1, 2, False, 1.0, torch.zeros_like(logits[0]))
    assert indices.tolist() == [[3, 1, 0], [0, 1, 2], [0, 1, 2], [0, 3, 1]]
    assert weights[:3].isnan().all() and weights[3].tolist() == [0.5, 0.5, 0]
    assert grouped.tolist() == [[1, 0], [0, 1], [0, 1], [0, 1]]


@examples(15)
@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 33), st.sampled_from(DTYPES), st.booleans(), st.data())
def test_grouped_topk(tokens, groups, members, dtype, renormalize, data):
    top_groups, sigmoid = data.draw(st.integers(1, groups)), data.draw(st.booleans())
    top_k = data.draw(st.integers(1, min(8, top_groups * members)))
    logits, bias = randn(tokens, groups * members, dtype=dtype), randn(groups * members)
    if not sigmoid:  # Their sums are exact, and often equal.
        logits, bias = (logits * 2).round().abs() + 1, bias.round()
    scores, chosen = logits.double().sigmoid() if sigmoid else logits.double(), []
    for row in (scores + bias).tolist():
        by_group = [sum(sorted(row[group * members :][:members])[-2:]) for group in range(groups)]
        kept = best(by_group, top_groups)
        chosen.append(best(row, top_k, [expert for expert in range(len(row)) if expert // members in kept]))
    expected = scores.gather(1, tensor(chosen, torch.int64).view(tokens, top_k))
    for way in WAYS:
        with way("grouped_topk"):
            weights, indices = fused.grouped_topk(
                logits, groups, top_groups, top_k, renormalize, 2.5, bias, int(sigmoid)
            )
        assert indices.tolist() == chosen and (weights.dtype, indices.dtype) == (SINGLE, torch.int32)
        assert_rounded(weights, 2.5 * (expected / expected.sum(1, keepdim=True) if renormalize else expected))


def assert_blocks(results, ids, height, names):
    flat, pairs, owners = ids.flatten().tolist(), [], []
    for expert, name in enumerate(names):
        own = [pair for pair, index in enumerate(flat) if index == expert]
        pairs += own + [len(flat)] * (-len(own) % height)
        owners += [name] * -(-len(own) // height)
    found_pairs, found_owners, used = (x.tolist() for x in results)
    assert used == [len(pairs)] and all(x.dtype is torch.int32 for x in results)
    assert found_pairs == pairs + [len(flat)] * (len(found_pairs) - len(pairs))
    assert found_owners == owners + [-1] * (len(found_owners) - len(owners))


def check_blocks(tokens=9, top_k=2, experts=5, height=4, index=torch.int64, mapped=False, ways=(kernels,)):
    ids = torch.randint(-1, experts + 2, (top_k, tokens), dtype=index, device=DEVICE).T
    ids[ids == 1] = torch.iinfo(index).min  # That expert gets no token.
    names = torch.randint(-1, 3, (experts,), dtype=index, device=DEVICE) if mapped else None
    for way in ways:
        with way("moe_align_block_size"):
            results = fused.moe_align_block_size(ids, height, experts, names, pad_sorted_ids=mapped)
        assert_blocks(results, ids, height, names.tolist() if mapped else range(experts))
        most = tokens * top_k + experts * (height - 1)
        assert len(results[0]) == most + mapped * (-most % height) and len(results[1]) == -(-most // height)


@examples(12)
@given(st.integers(0, 90), st.integers(1, 5), st.integers(1, 9), st.integers(1, 70), INDICES, st.booleans())
@example(2100, 2, 3, 16, torch.int32, False)
@example(3, 2, 33, 300, torch.int64, True)
def test_moe_align_block_size(tokens, top_k, experts, height, index, mapped):
    check_blocks(tokens, top_k, experts, height, index, mapped, WAYS)


@examples(4)
@given(st.integers(700, 5000), st.integers(1, 4), st.integers(1, 300), st.integers(1, 70), INDICES, st.booleans())
@example(1025, 2, 32, 16, torch.int32, False)
def test_blocks_of_many_pairs(tokens, top_k, experts, height, index, mapped):
    check_blocks(tokens, top_k, experts, height, index, mapped, [on_three_cores])


@each_way
def test_blocks_go_to_the_shortest_buffers_and_no_further(way):
    ids, memory = tensor([[5, 0], [2, 7]], torch.int32), torch.full((23,), 99, dtype=torch.int32, device=DEVICE)
    buffers = memory[:16], memory[17:21], torch.empty_like(memory[:1])
    with way("moe_align_block_size_"):
        layers.moe_align_block_size_triton(ids, 8, 4, *buffers)
    assert_blocks(buffers, ids, 4, range(8))
    assert memory[[16, 21, 22]].tolist() == [99] * 3


@examples(10)
@given(st.integers(0, 20), st.integers(0, 9), st.integers(1, 300), st.sampled_from(DTYPES))
@example(9, 8, 512, BRAIN)
def test_moe_sum(tokens, top_k, width, dtype):
    rows = randn(tokens, top_k, width, dtype=dtype)
    for way in WAYS:
        memory = torch.full((tokens, width + 8), 7, dtype=dtype, device=DEVICE)
        with way("moe_sum_"):
            fused.moe_sum(rows, memory[:, :width])
        assert_rounded(memory[:, :width], rows.double().sum(1))
        assert (memory[:, width:] == 7).all()
