"""Attention against its definition in fp64, and its life among autograd, tracers and the switch."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tritops
from tests.oracle import check
from tests.support import DEVICE, on, plan_for, randn, served
from tritops import backends
from tritops.engines.attention.flash import Attention, Tiling
from tritops.harness.conformance.oracle import WithGradients
from tritops.ops.nn.attention import attention_backward

NAME = "scaled_dot_product_attention"
SDPA = torch.ops.aten.scaled_dot_product_attention.default


def heads(batch, count, length, width, dtype=torch.float32):
    """As a model's projection lays them out."""
    return randn(batch, length, count, width, dtype=dtype).transpose(1, 2)


def large_calls(empty):
    q, k, saved = empty(2, 8, 512, 64), empty(2, 2, 640, 64), empty(3, 2, 8, 512, dtype=torch.float32)
    return [
        (SDPA, q, k, k, None, 0.0, True, None, True),
        (SDPA, q, k, k, empty(512, 640, dtype=torch.bool), 0.1, False, 0.5, True),
        (attention_backward, q, q, saved, q, k, k, empty(512, 640), 0.1, False, None, False),
        (attention_backward, q, q, saved, q, k, k, empty(8, 512, 640), 0.1, False, None, True),
    ]


def _tuned(x, dim):
    q, k = heads(1, 1, 140, 64, torch.half), heads(1, 1, 150, 64, torch.half)
    return WithGradients(NAME), q, k, k.flip(2)


TUNED_CALLS = dict.fromkeys(("attend", "query gradient", "key gradients"), _tuned)


def definition(q, k, v, mask=None, causal=False, scale=None, kept=1):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=DEVICE).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    unseen = (scores == -math.inf).all(-1, keepdim=True)
    return (scores.masked_fill(unseen, 0).softmax(-1) * ~unseen * kept) @ v


def with_gradients(function, inputs, grad):
    inputs = [x.detach().to(grad.dtype).requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, grad)


def assert_right(ours, inputs, grad, **options):
    exact = with_gradients(lambda *x: definition(*x, **options), inputs, grad.double())
    torch.testing.assert_close(ours, [x.float() for x in exact])


@settings(max_examples=10)
@given(st.data(), st.sampled_from([None, "causal", "bool", "added"]), st.sampled_from([None, 0.1, -0.2]))
def test_any_lengths_heads_and_masks(data, masking, scale):
    queries, keys = (data.draw(st.sampled_from([1, 7, 33, 50])) for _ in range(2))
    width, out_width = (data.draw(st.sampled_from([3, 16, 40])) for _ in range(2))
    shared, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    q, k = heads(2, shared * group, queries, width), heads(2, shared, keys, width)
    inputs, grad = (q, k, randn(2, shared, out_width, keys).mT), randn(*q.shape[:3], out_width)
    noise = randn(*(data.draw(st.sampled_from([1, size])) for size in q.shape[:3]), keys)
    mask = {"bool": noise > 0, "added": noise.masked_fill(noise > 0.5, -math.inf)}.get(masking)
    options = {"attn_mask": mask, "is_causal": masking == "causal", "scale": scale, "enable_gqa": True}
    with served(NAME, real_tiles=True):
        ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, **options), inputs, grad)
    assert_right(ours, inputs, grad, mask=mask, causal=masking == "causal", scale=scale)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("masking", [None, "causal", "bool"])
def test_half_precision_is_as_accurate_as_pytorchs(dtype, masking):
    q, k, v = (heads(1, 2, length, 64, dtype) for length in (200, 264, 264))
    mask = randn(200, 264) > 0 if masking == "bool" else None
    assert check(WithGradients(NAME), q, k, v, mask, 0.0, masking == "causal", real_tiles=True) == "served"


@pytest.mark.parametrize("held, streamed, queries, keys", [(64, 128, 270, 140), (128, 32, 140, 270), (32, 32, 96, 96)])
def test_causal_tiles_of_any_proportions(held, streamed, queries, keys, monkeypatch):
    monkeypatch.setattr(Attention, "_tiling", lambda *_: Tiling(4, 1, held, streamed))
    inputs, grad = [heads(1, 1, length, 16) for length in (queries, keys, keys)], randn(1, 1, queries, 16)
    with served(NAME):
        ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), inputs, grad)
    assert_right(ours, inputs, grad, causal=True)


def test_a_row_of_the_lowest_float_is_an_average_and_one_of_infinities_is_zero():
    inputs, grad = [heads(1, 1, 3, 8) for _ in range(3)], randn(1, 1, 3, 8)
    mask = torch.tensor([[0], [torch.finfo().min], [-math.inf]], device=DEVICE).expand(3, 3)
    with served(NAME):
        ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, mask), inputs, grad)
    torch.testing.assert_close(ours[0][0, 0, 1], inputs[2][0, 0].mean(0))
    assert not ours[0][0, 0, 2].any()
    assert_right(ours, inputs, grad, mask=mask.double())


@pytest.mark.parametrize("shape", [(2, 4, 35, 50), (1, 4, 35, 50), (2, 1, 1, 50), (35, 50), (35, 1)], ids=str)
def test_a_mask_has_a_gradient(shape):
    mask = randn(*shape[::-1]).permute(*reversed(range(len(shape))))
    mask[..., 2::9, :] = mask[..., 3::7] = -math.inf
    inputs, grad = [heads(2, 4, 35, 16), heads(2, 2, 50, 16), heads(2, 2, 50, 16), mask], randn(2, 4, 35, 16)
    with served(NAME, real_tiles=True):
        ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), inputs, grad)
    assert_right(ours, inputs, grad)


def test_only_the_mask_has_a_gradient():
    q, mask, grad = randn(3, 5, 8), randn(5, 5), randn(3, 5, 8)
    with served(NAME):
        ours = with_gradients(lambda x: F.scaled_dot_product_attention(q, q, q, x), [mask], grad)
    exact = with_gradients(lambda x: definition(*[q.double()] * 3, x), [mask], grad.double())
    torch.testing.assert_close(ours, [x.float() for x in exact])


@pytest.mark.parametrize("length, batches, mask_dtype", [(5, 1, "bfloat16"), (136, 2, "bfloat16"), (136, 1, "float32")])
def test_a_masks_gradient_in_half_precision(length, batches, mask_dtype):
    inputs = [heads(2, 2, length, 64, torch.bfloat16) for _ in range(3)]
    mask, grad = randn(batches, 2, length, length, dtype=getattr(torch, mask_dtype)), inputs[0].flip(2)

    def gradient(attend, dtype=None):
        *operands, leaf, weights = (x.detach().to(dtype or x.dtype) for x in (*inputs, mask, grad))
        return torch.autograd.grad(attend(*operands, leaf.requires_grad_()), leaf, weights)[0]

    with served(NAME, real_tiles=True):
        ours = gradient(F.scaled_dot_product_attention)
    exact = gradient(definition, torch.float64)
    assert ours.dtype is mask.dtype and (ours - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()


def test_a_masks_gradient_passes_through_dropout():
    inputs, grad = [*(heads(1, 2, 20, 20) for _ in range(3)), randn(20, 20)], randn(1, 2, 20, 20)
    with served(NAME):
        torch.manual_seed(1)
        identity = torch.eye(20, device=DEVICE).expand(1, 2, 20, 20)
        kept = F.scaled_dot_product_attention(*inputs[:2], identity, None, 0.5) != 0
        torch.manual_seed(1)
        ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, 0.5), inputs, grad)
    assert_right(ours, inputs, grad, kept=kept.double() * 2)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_uses_one_mask_both_ways_even_after_the_library_is_switched_off(causal):
    inputs, grad, p = [heads(2, count, 64, 64) for count in (2, 1, 1)], randn(2, 2, 64, 64), 0.25
    leaves = [x.detach().requires_grad_() for x in inputs]
    with served(NAME, real_tiles=True):
        torch.manual_seed(1)
        identity = torch.eye(64, device=DEVICE).expand(2, 1, 64, 64)
        kept, other = (F.scaled_dot_product_attention(*inputs[:2], identity, None, p) != 0 for _ in range(2))
        torch.manual_seed(1)
        result = F.scaled_dot_product_attention(*leaves, None, p, causal)
    ours = result, *torch.autograd.grad(result, leaves, grad)
    assert_right(ours, inputs, grad, causal=causal, kept=kept.double() / (1 - p))
    # The share that is kept, then that of pairs: from two calls, and neighbours in each dimension.
    pairs = [kept & other, *(kept.movedim(dim, 0)[::2] & kept.movedim(dim, 0)[1::2] for dim in range(4))]
    for sample, share in [(kept, 1 - p), *((pair, (1 - p) ** 2) for pair in pairs)]:
        assert abs(sample.double().mean() - share) < 5 * math.sqrt(share * (1 - share) / sample.numel())


def test_memory_is_linear_in_the_sequence():
    nvidia, q = backends.choose("nvidia"), torch.empty((), device=DEVICE, dtype=torch.half).expand(1, 1, 1 << 20, 64)
    forward = plan_for(nvidia, nvidia.typical, SDPA, q, q, q, None, 0.1, True)
    saved = q[None, ..., 0].float()
    backward = plan_for(nvidia, nvidia.typical, attention_backward, q, q, saved, q, q, q, None, 0.1, True, None, False)
    for plan in (forward, backward):
        assert plan.served and max(math.prod(allocation.shape) for allocation in plan.allocations) == q.numel()


def test_the_result_is_laid_out_like_the_queries_in_any_mode():
    q = heads(2, 3, 5, 8)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with served(NAME), mode():
            assert F.scaled_dot_product_attention(q, q, q).stride() == q.stride()


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def twice(q):
    with sdpa_kernel(SDPBackend.MATH):
        [grad] = torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)
    return torch.autograd.grad(grad.sum(), q)


@pytest.mark.parametrize(
    "program",
    [
        lambda q: torch.func.grad(lambda x: attend(x).square().sum())(q),
        lambda q: torch.vmap(attend)(q),
        lambda q: torch.func.jvp(attend, (q[0, 0],), (q[1, 0],)),  # Fused kernels lack forward mode.
        lambda q: make_fx(attend)(q.detach() * 2)(q.detach()),
        lambda q: torch.autograd.grad(torch.compile(attend, backend="aot_eager")(q).sum(), q),
        twice,
    ],
    ids=["grad", "vmap", "jvp", "make_fx", "compile", "twice"],
)
def test_what_we_cannot_differentiate_or_trace_goes_to_pytorch(program):
    q = heads(2, 3, 5, 8).requires_grad_()
    with on(NAME):
        ours = program(q)
    assert not any(record.served for record in tritops.stats().values())
    torch.testing.assert_close(ours, program(q))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("forward, backward", [([NAME], [NAME]), ([NAME], []), ([], [NAME])], ids=["on", "off", "late"])
def test_a_checkpointed_block_is_recomputed_as_it_ran(forward, backward, dropout, reentrant):
    q, v = heads(2, 3, 5, 8), heads(2, 3, 5, 8).requires_grad_()
    with on(forward):
        result = checkpoint(
            lambda v: F.scaled_dot_product_attention(q, q, v, None, dropout), v, use_reentrant=reentrant
        )
    with on(backward):
        result.sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), result.sum())  # The result is linear in the values.
    record = tritops.stats()[NAME]
    assert set(record.reasons) == (set() if reentrant and not dropout else {"it may be recomputed"})


def test_the_result_has_a_version_counter():
    with served(NAME), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        attend(heads(2, 3, 5, 8).requires_grad_()).mul_(2).sum().backward()
