"""cuDNN's attention leaves against the definition in fp64, and the choice between cuDNN's kernel and ours."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import tritops
from tests.ops.test_attention import definition, heads, with_gradients
from tests.support import DEVICE, examples, randn, served
from tritops import backends
from tritops.dispatch import selection
from tritops.ops import recurring_shapes
from tritops.runtime.planning import signature
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS

NAMES = "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"
LEAF = torch.ops.aten._scaled_dot_product_cudnn_attention.default
ELSEWHERE = dict.fromkeys(NAMES, "ops/test_cudnn_attention.py")
GPU_ONLY = set(NAMES)


@pytest.fixture(autouse=True)
def _no_shapes_yet(monkeypatch):
    monkeypatch.setattr(recurring_shapes, "_first_shapes", {})


def large_calls(empty):
    q, k, lse = empty(2, 8, 515, 64), empty(2, 2, 641, 64), empty(2, 8, 515, 1, dtype=torch.float32)
    backward, bias = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default, empty(515, 641)
    return [
        (LEAF, q, k, k, bias, True),
        (backward, q, q, k, k, q, lse, None, None, bias, None, None, 515, 641, 0.0, False),
    ]


def assert_near_definition(results, inputs, grad, bias, causal):
    exact = with_gradients(
        lambda *x: definition(*x, bias if bias is None else bias.double(), causal), inputs, grad.double()
    )
    for ours, right in zip(results, exact, strict=True):
        assert (ours - right).abs().max() <= 4 * torch.finfo(ours.dtype).eps * max(right.abs().max(), 1)


@examples(12)
@given(
    st.sampled_from([1, 5, 70]),
    st.sampled_from([3, 67]),
    st.sampled_from([1, 2]),
    st.sampled_from(["none", "causal", "bias", "hidden row"]),
    st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_results_and_gradients(queries, keys, group, masking, dtype):
    inputs = (
        heads(2, 2, queries, 16, dtype),
        heads(2, 2 // group, keys, 16, dtype),
        heads(2, 2 // group, keys, 16, dtype),
    )
    grad, causal = randn(2, 2, queries, 16, dtype=dtype), masking == "causal"
    bias = None if masking in ("none", "causal") else randn(2, 1, queries, keys, dtype=dtype)
    if masking == "hidden row":
        bias[0, 0, 0] = -math.inf
    with served(*NAMES, real_tiles=True):
        results = with_gradients(lambda *x: LEAF(*x, bias, True, 0.0, causal)[0], inputs, grad)
    assert_near_definition(results, inputs, grad, bias, causal)


def test_the_other_results_are_cudnns(executor):
    for length in 3, 5, 7, 9:
        q, k = heads(1, 2, length, 16, torch.half), heads(1, 2, length + 1, 16, torch.half)
        with served(NAMES[0]):
            result, logsumexp, *rest = LEAF(q, k, k, None, True, scale=0.5)
        assert result.stride() == q.stride() and rest[:4] == [None, None, length, length + 1] and rest[6] is None
        torch.testing.assert_close(logsumexp, (q.float() @ k.float().mT / 2).logsumexp(-1, keepdim=True))


def chooser():
    families, op = Families(Target(backends.connect(backends.choose("interpreter")))), OPS[LEAF.name()]

    def is_ours(length, dropout=0.0):
        q = torch.empty(4, 8, length, 64, dtype=torch.half)
        words = signature.encode(op, [q, q, q, None, True, dropout, True, False, None], "cpu").words
        return families.find(op, words).plan.served

    return is_ours


def test_cudnn_keeps_a_program_that_pads_its_lengths():
    assert [*map(chooser(), [64, 128, 192, 256, 320, 321])] == [False] * 5 + [True]


def test_cudnn_keeps_the_first_shapes_for_good():
    is_ours, lengths = chooser(), [100, 101, 100, 102, 103, 104, 128, 105, 192]
    choices = [False, False, False, False, True, True, True, True, True]
    assert [*map(is_ours, lengths)] == choices
    assert [*map(chooser(), reversed(lengths))] == choices[::-1]  # Even once the plans have been dropped.
    assert not is_ours(103, dropout=0.1)


def test_excluding_attention_excludes_its_leaves():
    assert not {op.name for op in selection.select(None, "scaled_dot_product_attention")} & set(NAMES)


@pytest.mark.gpu
@pytest.mark.parametrize("masking", ["causal", "padding"])
@pytest.mark.parametrize("ours", NAMES)
def test_either_sides_backward_follows_the_others_forward(ours, masking):
    inputs = heads(2, 4, 150, 64, torch.bfloat16), *(heads(2, 2, 150, 64, torch.bfloat16) for _ in range(2))
    grad, causal = randn(2, 4, 150, 64, dtype=torch.bfloat16), masking == "causal"
    mask = None if causal else (torch.arange(150, device=DEVICE) < 140).expand(2, 1, 150, 150)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), served(ours):
        results = with_gradients(
            lambda *x: F.scaled_dot_product_attention(*x, mask, is_causal=causal, enable_gqa=True), inputs, grad
        )
    assert_near_definition(results, inputs, grad, None if causal else torch.where(mask, 0, -math.inf), causal)


@pytest.mark.gpu
def test_a_growing_cache_moves_to_our_kernel_unasked():
    q, cache = heads(1, 6, 1, 64, torch.half), heads(1, 6, 40, 64, torch.half)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), tritops.enabled():
        results = [F.scaled_dot_product_attention(q, cache[:, :, :n], cache[:, :, :n]) for n in range(20, 40)]
    assert tritops.stats()[NAMES[0]].served == 20 - recurring_shapes.COUNT
    for n, result in enumerate(results, 20):
        seen = cache[:, :, :n].double()
        torch.testing.assert_close(result.double(), definition(q.double(), seen, seen), atol=2e-3, rtol=2e-3)
