"""Attention over packed sequences and paged caches, against a loop over the sequences in fp64."""

import functools
import itertools
import math
import re
import subprocess

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.targets import build, variants_for
from tests.ops.test_decode_attention import BRAIN, DTYPES, HALF, SINGLE, assert_near, assert_same, maker
from tests.ops.test_paged_cache import fallbacks
from tests.runtime.test_generic import H100, assert_as_if_fresh
from tests.support import DEVICE, examples, fused_by_us, on, plan_for, randn, setting, tensor
from tritops import backends, fused
from tritops.dispatch import python_route, switch
from tritops.engines.attention.varlen import Varlen
from tritops.harness.conformance.verify import Verifier
from tritops.runtime.compilation import limits
from tritops.runtime.planning import signature
from tritops.runtime.registry import OPS

own, NAME, NVIDIA = torch.ops.tritops, "varlen_attention", backends.choose("nvidia")
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
MARGIN = 3  # The tokens at each end of a packed tensor that belong to no sequence.


def kernels(*names):
    return fused_by_us(*names or [NAME], real_tiles=True)


on_both = pytest.mark.parametrize("route", [kernels, fallbacks])


def offsets(lengths):
    return tensor([*itertools.accumulate(lengths, initial=MARGIN)], torch.int32)


class Batch:
    """Sequences of (queries, keys). Whatever belongs to none of them is NaN."""

    def __init__(self, lengths, kv_heads=2, group=2, width=16, dtype=SINGLE, block_size=None, value_width=None):
        self.query_lengths, self.key_lengths = [q for q, _ in lengths], [k for _, k in lengths]
        self.cu_q, self.cu_k = offsets(self.query_lengths), offsets(self.key_lengths)
        self.q, self.k, self.v = (
            randn(sum(counts) + 2 * MARGIN, heads, features, dtype=dtype)
            for counts, heads, features in (
                (self.query_lengths, kv_heads * group, width),
                (self.key_lengths, kv_heads, width),
                (self.key_lengths, kv_heads, value_width or width),
            )
        )
        for x in self.q, self.k, self.v:
            x[:MARGIN] = x[-MARGIN:] = math.nan
        self.block_size = block_size

    def paged(self):
        """Shuffled blocks of one buffer, and a table whose unused entries are out of range."""
        counts = [math.ceil(length / self.block_size) for length in self.key_lengths]
        order = torch.randperm(sum(counts) + 1, device=DEVICE).split([*counts, 1])
        table = torch.full((len(counts), max(counts, default=0) + 1), 2**30, dtype=torch.int32, device=DEVICE)
        joined = torch.cat([self.k.float(), self.v.float()], 2)
        cache = joined.new_full((sum(counts) + 1, self.block_size, *joined.shape[1:]), math.nan)
        for row, blocks, (start, stop) in zip(table, order, itertools.pairwise(self.cu_k.tolist())):
            row[: len(blocks)], position = blocks, torch.arange(stop - start, device=DEVICE)
            cache[blocks[position // self.block_size], position % self.block_size] = joined[start:stop]
        k, v = cache.to(self.k.dtype).split([self.k.shape[2], self.v.shape[2]], 3)
        return {"k": k, "v": v, "block_table": table, "seqused_k": self.cu_k.diff()}

    def arguments(self):
        keys = self.paged() if self.block_size else {"k": self.k, "v": self.v, "cu_seqlens_k": self.cu_k}
        longest = {"max_seqlen_q": max([0, *self.query_lengths]), "max_seqlen_k": max([0, *self.key_lengths])}
        return {"q": self.q, "cu_seqlens_q": self.cu_q, **longest, **keys}

    def exact(self, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, s_aux=None, **more):
        q, k, v, group = self.q.double(), self.k.double(), self.v.double(), self.q.shape[1] // self.k.shape[1]
        sinks = q.new_full(q.shape[1:2], -math.inf) if s_aux is None else s_aux.double()
        result, lse = q.new_zeros(*q.shape[:2], v.shape[2]), sinks[:, None].repeat(1, len(q))
        spans = [itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (self.cu_q, self.cu_k)]
        for index, (rows, columns) in enumerate(zip(*spans)):
            queries, keys, values = (
                x * more[name][index, :, None].repeat_interleave(x.shape[1] // k.shape[1], 0) if name in more else x
                for x, name in ((q[rows], "q_descale"), (k[columns], "k_descale"), (v[columns], "v_descale"))
            )
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
            if "q_v" in more:
                queries, keys = torch.cat([queries, more["q_v"][rows]], 2), torch.cat([keys, values], 2)
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * (softmax_scale or queries.shape[2] ** -0.5)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            age = torch.arange(-len(queries), 0, device=DEVICE)[:, None] - torch.arange(-len(keys), 0, device=DEVICE)
            if more.get("alibi_slopes") is not None:
                slopes = more["alibi_slopes"].expand(len(self.key_lengths), -1)[index]
                scores = scores - slopes.double()[:, None, None] * age.abs()
            before, after = (math.inf if side < 0 else side for side in window_size)
            scores = scores.where((age <= before) & (-age <= (0 if causal else after)), -math.inf)
            scores = torch.cat([scores, sinks.clamp(min=-1e9)[:, None, None].expand(-1, len(queries), 1)], 2)
            result[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], values)
            lse[:, rows] = scores.logsumexp(2).where(scores.amax(2) > -1e9, -math.inf)
        return result, lse

    def check(self, route=kernels, **options):
        arguments = self.arguments()
        with route():
            result, lse = fused.flash_attn_varlen_func(**arguments | options, return_softmax_lse=True)
        expected, expected_lse = self.exact(**options)
        assert_near(result, expected)
        assert_near(lse, expected_lse)
        return result

    def check_gradients(self, route, through_lse, **options):
        leaves = [x.requires_grad_() for x in (self.q, self.k, self.v, options.get("s_aux")) if x is not None]
        expected = self.exact(**options)[: 1 + through_lse]
        grads = [randn(*x.shape, dtype=self.q.dtype) for x in expected]
        with route():
            ours = fused.flash_attn_varlen_func(**self.arguments(), **options, return_softmax_lse=True)
            found = torch.autograd.grad(ours[: 1 + through_lse], leaves, grads)
        assert route is fallbacks or tritops.stats()[f"{NAME}_backward"].served
        for actual, wanted in zip(found, torch.autograd.grad(expected, leaves, grads), strict=True):
            # Each is a long sum of terms that were rounded to the operands' dtype, even if the sinks have another.
            size = 2 ** math.ceil(math.log2(max(wanted.abs().max().item(), 1)))
            assert actual.dtype is wanted.dtype
            assert_near((actual / size).to(self.q.dtype), wanted.double() / size)


def drawn(data, **fixed):
    """A batch and a call's options."""

    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    queries = pick((1, 0), (1, 2, 5), (0, 1, 17, 40))
    lengths = [(pick(*queries), pick(70, 0, 1, 16, 64, 150)) for _ in range(pick(2, 1, 3))]
    sizes = {"kv_heads": pick(2, 1), "group": pick(4, 1, 3), "width": pick(64, 128, 80, 5, 256)}
    layout = {"dtype": pick(*DTYPES), "block_size": pick(16, None, 1, 24, 256), "value_width": pick(None, 32)}
    heads = sizes["kv_heads"] * sizes["group"]
    return Batch(lengths, **sizes | layout | fixed), {
        "causal": pick(True, False),
        "softmax_scale": pick(None, 0.05, -0.1),
        "window_size": pick((-1, -1), (20, 0), (0, 0), (100, 7), (-1, 3), (2**40, 2**40)),
        "softcap": pick(0.0, 2.0),
        "alibi_slopes": pick(None, randn(heads).abs() / 8, randn(len(lengths), heads).abs() / 8),
        "s_aux": pick(None, randn(heads, 2)[:, 1]),
    }


@examples(20)
@given(data=st.data())
def test_any_call(data):
    batch, options = drawn(data)
    for route in kernels, fallbacks:
        batch.check(route, **options, num_splits=data.draw(st.sampled_from([0, 3])))


@examples(8)
@given(data=st.data(), through_lse=st.booleans())
def test_any_gradient(data, through_lse):
    batch, options = drawn(data, block_size=None)
    for route in kernels, fallbacks:
        batch.check_gradients(route, through_lse, **options)


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (200, 40), "softcap": 5.0}], ids=str)
def test_long_prompts_have_clear_tiles_and_boundary_tiles(options):
    lengths = [(300, 330), (3, 140), (150, 20)]
    Batch(lengths, 1, 2, 128, HALF).check_gradients(kernels, False, **options)
    for splits in 1, 2:
        Batch(lengths, 1, 2, 128, BRAIN, block_size=16).check(**options, num_splits=splits)


def test_a_long_cache_is_split_and_repeats_bit_for_bit(launches, executor):
    batch = Batch([(1, 1500)], 1, 4, 128, BRAIN, block_size=16)
    batch.q *= 3  # A few keys then decide the result, and the splits' maxima differ.
    assert_same(batch.check(s_aux=(sinks := randn(4))), batch.check(s_aux=sinks))
    assert [launch.variant.name for launch in launches[:2]] == ["attend_sequences", "merge_sequences"]


def test_more_sequences_than_one_step_of_the_search_takes():
    Batch([(2, 3), *[(0, 0)] * 520, (20, 9), (1, 4)], 1, 1).check(causal=True)


@on_both
@pytest.mark.parametrize("block_size", [None, 4])
def test_keys_before_every_window_may_be_nan(route, block_size):
    batch = Batch([(2, 30)], block_size=block_size)
    expected, _ = batch.exact(window_size=(5, 0))
    batch.k[: MARGIN + 23] = batch.v[: MARGIN + 23] = math.nan
    with route():
        assert_near(fused.flash_attn_varlen_func(**batch.arguments(), window_size=(5, 0)), expected)


@on_both
@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(3, 0)], [(0, 3)]], ids=str)
def test_batches_with_nothing_to_attend_to(route, lengths):
    batch = Batch(lengths)
    batch.q, batch.k, batch.v = (x[MARGIN:-MARGIN].clone() for x in (batch.q, batch.k, batch.v))
    batch.cu_q, batch.cu_k = batch.cu_q - MARGIN, batch.cu_k - MARGIN
    assert not batch.check(route).any()
    leaves = [x.requires_grad_() for x in (batch.q, batch.k, batch.v, randn(4))]
    with route():
        result = fused.flash_attn_varlen_func(**batch.arguments(), s_aux=leaves[3])
        assert not any(grad.any() for grad in torch.autograd.grad(result.sum(), leaves))


@on_both
@pytest.mark.parametrize("block", [-1, 4, 2**32, -(2**63)])
def test_a_block_out_of_range_reads_as_zeros(route, block):
    q, memory = randn(1, 2, 16), torch.full((2, 12, 4, 1, 16), math.nan, device=DEVICE)
    memory[:, 5], memory[:, 6] = randn(2, 4, 1, 16), 0
    call = functools.partial(fused.flash_attn_varlen_func, q, *memory[:, 4:8], 1, tensor([0, 1], torch.int32), 8)
    with route():
        results = [
            call(seqused_k=tensor([length], torch.int64), block_table=tensor([[1, second]], torch.int64))
            for length, second in ((8, block), (2**33, 2), (8, 2))
        ]
    assert results[2].isfinite().all() and torch.equal(results[0], results[2]) and torch.equal(*results[1:])


@examples(10)
@given(st.lists(st.sampled_from([-(2**31), -1, 0, 3, 20, 21, 2**31 - 1]), min_size=8, max_size=8))
def test_no_offsets_lead_outside_the_tensors(numbers):
    memory = torch.full((4, 100, 2, 16), math.nan, device=DEVICE)
    q, k, v, out = memory[:, 40:60].normal_()
    cu_q, cu_k = tensor(numbers, torch.int32).chunk(2)
    with kernels(f"{NAME}_into"):
        assert fused.flash_attn_varlen_func(q, k, v, 20, cu_q, 20, cu_k, out=out, num_splits=1) is out
    assert out.isfinite().all() and memory[:, :40].isnan().all() and memory[:, 60:].isnan().all()


@pytest.mark.parametrize("bound", ["max_seqlen_q", "max_seqlen_k"])
@pytest.mark.parametrize("block_size", [None, 4])
def test_the_fallback_refuses_to_cut_a_sequence_short(bound, block_size):
    arguments = Batch([(3, 5)], block_size=block_size).arguments() | {bound: 2}
    on_host = {name: x.cpu() if torch.is_tensor(x) else x for name, x in arguments.items()}  # A GPU would assert.
    with fallbacks(), pytest.raises(RuntimeError, match=f"longer than {bound}"):
        fused.flash_attn_varlen_func(**on_host)


def test_the_kernels_do_not_rely_on_the_longest_lengths():
    Batch([(40, 300)], 1, 2, 64, HALF, block_size=16).check(max_seqlen_q=1, max_seqlen_k=1)


@pytest.mark.parametrize("route", [lambda: kernels(f"{NAME}_into"), fallbacks])
@pytest.mark.parametrize("splits", [1, 2])
def test_out_may_have_any_strides(route, splits):
    batch, memory = Batch([(2, 40), (1, 3)], block_size=8), torch.zeros(16, 4, 9, 2, device=DEVICE)
    batch.check(route, out=memory[..., 0].permute(2, 1, 0), num_splits=splits)
    assert memory._version and memory[..., 0].any() and not memory[..., 1].any()


@on_both
@pytest.mark.parametrize("fp8, dtype", [(FP8[0], BRAIN), (FP8[1], HALF), (FP8[0], FP8[0])], ids=str)
def test_a_cache_of_fp8(route, fp8, dtype):
    batch = Batch([(1, 70), (3, 20)], width=64, block_size=16)
    batch.q, batch.k, batch.v = batch.q.to(dtype), batch.k.to(fp8), batch.v.to(fp8)
    names = ["k_descale", "v_descale", "q_descale"][: 2 + (dtype is fp8)]
    for splits in 1, 2:
        batch.check(route, **{name: torch.rand(2, 2, device=DEVICE) + 0.5 for name in names}, num_splits=splits)


@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_every_byte_is_decoded_as_pytorch_decodes_it(fp8):
    v, ends = torch.arange(256, device=DEVICE).byte().view(fp8).view(1, 1, 256), tensor([0, 1], torch.int32)
    k = torch.zeros(1, 1, 16, device=DEVICE).to(fp8)
    with kernels():
        assert_same(fused.flash_attn_varlen_func(randn(1, 1, 16), k, v, 1, ends, 1, ends), v.float())


@pytest.mark.parametrize("changes", [{"dtype": torch.float64}, {"width": 264}])
def test_other_calls_go_to_the_fallback(changes):
    Batch([(3, 5)], **changes).check(lambda: on([]), causal=True)
    assert tritops.stats()[NAME].handed_back and not tritops.stats()[NAME].served


def check_a_batch():
    Batch([(3, 20), (5, 2)], width=5).check(causal=True)


def check_a_batchs_gradients():
    Batch([(3, 20), (5, 2)], width=5).check_gradients(kernels, False)


BAD = {
    "rank": (ValueError, "q must have", lambda: {"q": randn(1, 8, 4, 16)}),
    "groups": (ValueError, "a multiple", lambda: {"q": randn(8, 3, 16)}),
    "width": (ValueError, "k must have", lambda: {"q": randn(8, 4, 8)}),
    "values": (ValueError, "v must have", lambda: {"v": randn(9, 4, 2, 16)}),
    "dtype": (TypeError, "k must be", lambda: {"q": randn(8, 4, 16).half()}),
    "bytes": (TypeError, "float8", lambda: {"k": randn(3, 4, 2, 16).byte()}),
    "both kinds of keys": (ValueError, "either", lambda: {"cu_seqlens_k": offsets([5])}),
    "no table": (ValueError, "either", lambda: {"block_table": None}),
    "table": (ValueError, "block_table must", lambda: {"block_table": randn(2, 3).int()}),
    "lengths": (TypeError, "seqused_k must", lambda: {"seqused_k": tensor([5])}),
    "order": (TypeError, "must be ints", lambda: {"max_seqlen_q": offsets([2])}),
    "out": (ValueError, "out must have", lambda: {"out": randn(7, 4, 16)}),
    "sinks": (ValueError, "s_aux must", lambda: {"s_aux": randn(2)}),
    "slopes": (ValueError, "broadcast", lambda: {"alibi_slopes": randn(2, 4)}),
    "window": (ValueError, "window_size", lambda: {"window_size": (3,)}),
    "softcap": (ValueError, "softcap", lambda: {"softcap": -1.0}),
    "splits": (ValueError, "num_splits", lambda: {"num_splits": -1}),
    "version": (ValueError, "fa_version", lambda: {"fa_version": 1}),
    "dropout": (NotImplementedError, "dropout_p", lambda: {"dropout_p": 0.1}),
    "probabilities": (NotImplementedError, "return_attn_probs", lambda: {"return_attn_probs": True}),
    "schedule": (NotImplementedError, "scheduler_metadata", lambda: {"scheduler_metadata": offsets([2])}),
    "ranks": (NotImplementedError, "cp_world_size", lambda: {"cp_world_size": 2}),
    "gradient": (RuntimeError, "no gradient", lambda: {"q": randn(8, 4, 16).requires_grad_()}),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments_are_refused_before_anything_is_written(name):
    error, message, changes = BAD[name]
    out = torch.zeros(8, 4, 16, device=DEVICE)
    with on([]), pytest.raises(error, match=message):
        fused.flash_attn_varlen_func(**Batch([(2, 5)], block_size=4).arguments() | {"out": out} | changes())
    assert not out.any()


def test_torch_compile_traces_both_directions(monkeypatch):
    compiled = torch.compile(fused.flash_attn_varlen_func, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(fused, "flash_attn_varlen_func", compiled)
    Batch([(3, 20), (5, 2)]).check_gradients(kernels, False, causal=True)
    Batch([(2, 5)], block_size=4).check(lambda: kernels(f"{NAME}_into"), out=randn(8, 4, 16))


def test_autocast_lowers_packed_operands():
    batch = Batch([(3, 20)], dtype=BRAIN)
    with torch.autocast(DEVICE, BRAIN):
        assert batch.check(q=batch.q.float()).dtype is BRAIN


def call_every_op():
    q, k, v = (randn(5, 2, 16).requires_grad_() for _ in range(3))
    arguments = q, k, v, 3, (ends := tensor([0, 3, 5], torch.int32)), 3, ends
    fused.flash_attn_varlen_func(*arguments, causal=True, s_aux=randn(2)).sum().backward()
    with torch.no_grad():
        out, lse = fused.flash_attn_varlen_func(*arguments, out=randn(5, 2, 16), return_softmax_lse=True)
        fused.merge_attn_states(randn(5, 2, 16), out, lse, randn(5, 2, 16), randn(2, 5), randn(2, 5))


def test_verify_compares_them_with_their_fallbacks():
    verifier = Verifier()
    with switch.applied(python_route.observed(setting([]), verifier)):
        call_every_op()
        Batch([(3, 90), (1, 7)], width=64, dtype=BRAIN, block_size=16).check(lambda: torch.no_grad())
    assert verifier.checked == 5 and not verifier.unchecked


# ---- Merging, and latent attention


@pytest.mark.parametrize("route", [lambda: kernels("merge_attn_states"), fallbacks])
@pytest.mark.parametrize("dtype, in_place", [(SINGLE, False), (BRAIN, True)])
def test_merged_halves_equal_the_whole(route, dtype, in_place):
    batch, halves = Batch([(2, 9), (3, 4), (1, 0), (1, 6)], dtype=dtype), []
    expected, expected_lse = batch.exact()
    whole, prefix = batch.arguments(), tensor([4, 0, 0, 6], torch.int32)
    for start, length in (batch.cu_k[:-1], prefix), (batch.cu_k[:-1] + prefix, batch.cu_k.diff() - prefix):
        table = (start[:, None] + torch.arange(9, device=DEVICE)).int()
        keys = {"k": batch.k[:, None], "v": batch.v[:, None], "cu_seqlens_k": None, "block_table": table}
        with kernels():
            halves += fused.flash_attn_varlen_func(**whole | keys, seqused_k=length, return_softmax_lse=True)
    halves[0][halves[1].isinf().T] = math.nan
    halves[1][halves[1].isinf()] = math.inf  # As FlashAttention 2 has it.
    output, lse = halves[:2] if in_place else map(torch.empty_like, halves[:2])
    with route():
        fused.merge_attn_states(output, *halves, lse)
    assert_near(output, expected)
    assert_near(lse, expected_lse)


def test_a_log_sum_exp_by_token_and_head_is_refused():
    output = torch.zeros(5, 2, 16, device=DEVICE)
    with on([]), pytest.raises(ValueError, match=r"suffix_lse must have the shape \(2, 5\)"):
        fused.merge_attn_states(output, randn(5, 2, 16), randn(2, 5), randn(5, 2, 16), randn(5, 2))
    assert not output.any()


@on_both
@pytest.mark.parametrize(
    "s_q, heads, dv, pe, causal", [(1, 16, 512, 64, True), (2, 20, 96, 8, True), (2, 2, 8, 4, False)]
)
def test_flash_mla(route, s_q, heads, dv, pe, causal):
    batch = Batch([(s_q, 270), (s_q, 1), (s_q, 0)], 1, heads, pe, BRAIN, block_size=64, value_width=dv)
    q_v, paged = randn(len(batch.q), heads, dv, dtype=BRAIN), batch.paged()
    q = torch.cat([q_v, batch.q], 2)[MARGIN:-MARGIN].unflatten(0, (3, s_q))
    cache, table, lengths = torch.cat([paged["v"], paged["k"]], 3), paged["block_table"], paged["seqused_k"]
    with route():
        result = fused.flash_mla(q, table, cache, None, 64, 3, s_q, lengths, heads, 1, dv + pe, dv, causal)
    assert_near(result, batch.exact(causal=causal, q_v=q_v)[0][MARGIN:-MARGIN].unflatten(0, (3, s_q)))


def test_q_v_beside_the_other_options():
    batch = Batch([(2, 40), (1, 9)], dtype=BRAIN, block_size=8, value_width=32)
    batch.k, batch.v, q_v = batch.k.to(FP8[0]), batch.v.to(FP8[0]), randn(9, 4, 32, dtype=BRAIN)
    descales = {name: torch.rand(2, 2, device=DEVICE) + 0.5 for name in ("k_descale", "v_descale")}
    batch.check(q_v=q_v, s_aux=randn(4), **descales)
    batch.check(lambda: on([]), q_v=q_v, softcap=2.0, **descales)
    assert tritops.stats()[NAME].reasons == {"a soft cap beside q_v": 1}


# ---- Plans and kernels


def planned(empty, batch=1, queries=1, keys=4096, heads=32, kv_heads=8, width=128, paged=True, **changes):
    """A call that is never run."""
    integers, blocks = functools.partial(empty, dtype=torch.int32), changes.pop("blocks", batch * keys // 16)
    cache = {"dtype": changes.pop("stored")} if "stored" in changes else {}
    k, v = (empty(*((blocks, 16) if paged else (batch * keys,)), kv_heads, width, **cache) for _ in range(2))
    lengths = (None, integers(batch), integers(batch, keys // 16)) if paged else (integers(batch + 1), None, None)
    tensors = empty(batch * queries, heads, width), k, v, integers(batch + 1), *lengths, *[None] * 5
    return Varlen(*tensors, queries, keys, 0.1, None, -1, 0, 0, False)._replace(**changes)


def forward_call(empty, **sizes):
    return own.varlen_attention.default, *planned(empty, **sizes)


def backward_call(empty, **sizes):
    call = planned(empty, queries=1024, keys=1024, paged=False, **sizes)
    lse = empty(*call.q.shape[1::-1], dtype=SINGLE)
    return own.varlen_attention_backward.default, call.q, None, call.q, lse, *call


def latent_call(empty, heads=128):
    v, k = empty(512, 64, 1, 576).split([512, 64], 3)
    return forward_call(empty, batch=8, heads=heads, width=64, k=k, v=v, q_v=empty(8, heads, 512))


def large_calls(empty):
    modifiers = {"softcap": 30.0, "sinks": empty(32), "alibi_slopes": empty(32, dtype=SINGLE), "keys_before": 999}
    descale, lse = empty(1, 8, dtype=SINGLE), empty(32, 512, dtype=SINGLE)
    return [
        forward_call(empty, width=80, stored=torch.uint8, k_descale=descale, v_descale=descale, **modifiers),
        latent_call(empty, 16),
        backward_call(empty, width=64, **modifiers),
        (own.merge_attn_states.default, empty(512, 32, 128), *[empty(512, 32, 128), lse] * 2, lse.clone()),
    ]


@pytest.mark.parametrize("queries", [1, 200])
def test_a_few_plans_serve_every_batch_and_length(queries):
    calls = [planned(maker(BRAIN), batch, queries + batch * (queries > 1), 512 + 16 * batch) for batch in range(34, 70)]
    op = OPS[f"tritops::{NAME}"]
    assert assert_as_if_fresh(H100, op, [signature.encode(op, call, DEVICE).words for call in calls]) >= len(calls) - 3


@pytest.mark.parametrize("batch, keys, kv_heads, splits", [(1, 32768, 8, 33), (1, 32768, 2, 132), (64, 4096, 8, 1)])
def test_only_small_batches_are_split(batch, keys, kv_heads, splits):
    call = forward_call(maker(BRAIN), batch=batch, keys=keys, heads=4 * kv_heads, kv_heads=kv_heads)
    first, *merging = plan_for(NVIDIA, NVIDIA.typical, *call).launches
    assert first.programs == (batch // 4 + batch + 2) * kv_heads * splits and len(merging) == (splits > 1)


@pytest.mark.parametrize("vendor", ["amd", "ascend", "cambricon", "metax"])
def test_a_vendors_limits_hold(vendor):
    backend, empty = backends.choose(vendor), maker(HALF)
    for call in forward_call(empty), forward_call(empty, queries=512), backward_call(empty):
        launches = plan_for(backend, backend.typical, *call).launches
        assert launches
        for launch in launches:
            limits.check(launch, backend.typical)


def test_programs_that_take_turns():
    looping = functools.partial(switch.applied, switch.resolve([], None, "ascend", True, True))
    Batch([(1, 40)] * 6, 4, dtype=HALF, block_size=16).check(looping, num_splits=2)
    assert tritops.stats()[NAME].served


def test_only_a_cache_past_32_bits_gets_wide_offsets():
    for blocks, is_wide in (2**16, False), (2**17 + 1, True):
        [variant] = variants_for("sm_90", *forward_call(maker(BRAIN), batch=64, blocks=blocks))
        assert variant.parameters[-1].value is is_wide


def test_wide_offsets_give_the_same_answers(monkeypatch, launches):
    monkeypatch.setattr("tritops.engines.attention.varlen.needs_wide", lambda *_: True)
    Batch([(3, 20), (5, 2)], block_size=4).check(num_splits=2, alibi_slopes=randn(4).abs())
    check_a_batchs_gradients()
    assert len(launches) == 5 and all(launch.variant.parameters[-1].value for launch in launches)


TIMED = {
    "decoding": lambda empty: forward_call(empty, batch=64, blocks=2**17 + 1),
    "packed prefill": lambda empty: forward_call(empty, batch=4, queries=4096, paged=False),
    "split decoding": lambda empty: forward_call(empty, keys=32768),
    "paged prefill": lambda empty: forward_call(empty, batch=4, queries=4096),
    "narrow prefill": lambda empty: forward_call(empty, batch=4, queries=4096, width=64),
    "wide prefill": lambda empty: forward_call(empty, batch=4, queries=4096, width=256, softcap=30.0),
    "backward": backward_call,
    "latent": latent_call,
    "latent, few heads": lambda empty: latent_call(empty, 16),
}


def pytest_generate_tests(metafunc):
    if "timed" in metafunc.fixturenames:
        metafunc.parametrize("timed", list(TIMED)[: None if metafunc.config.getoption("--full") else 2])


def test_keys_are_copied_128_bits_at_a_time_and_nothing_spills(timed, tmp_path):
    for variant in variants_for("sm_90", *TIMED[timed](maker(BRAIN))):
        compiled = build(variant, "sm_90")
        (binary := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert "STACK:0 " in usage
        if variant.name != "merge_sequences":
            assert re.search(r"cp\.async\.cg\.shared\.global .*?\], 0x10", compiled.asm["ptx"])
            assert "ld.global.b16" not in compiled.asm["ptx"]


# ---- On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("route", [kernels, fallbacks])
@pytest.mark.parametrize("sequences", [1, 40])
def test_a_captured_call_is_replayed_at_other_lengths(route, sequences):
    batch, graph = Batch([(1, 2000)] * sequences, 8, 4, 128, BRAIN, block_size=16), torch.cuda.CUDAGraph()
    arguments = batch.arguments()
    with route():
        fused.flash_attn_varlen_func(**arguments)  # Kernels are compiled and loaded outside the capture.
        with torch.cuda.graph(graph):
            result = fused.flash_attn_varlen_func(**arguments)
    for length in 2000, 1025, 64, 1, 0:
        arguments["seqused_k"][-1], batch.cu_k[-1] = length, batch.cu_k[-2] + length
        graph.replay()
        assert_near(result, batch.exact()[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group, width", [(4, 64), (1, 96), (7, 128), (2, 256)])
def test_realistic_heads_with_every_option(dtype, group, width):
    options = {"causal": True, "window_size": (900, 0), "softcap": 30.0, "s_aux": randn(2 * group)}
    for lengths in [(1, 3001), (1, 17)], [(700, 1500), (1, 333), (1024, 1024)]:
        Batch(lengths, 2, group, width, dtype, block_size=16).check(**options)
    Batch(lengths, 2, group, width, dtype).check_gradients(kernels, True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [None, 64])
def test_keys_beyond_32_bit_offsets(block_size):
    batch = Batch([(2, 300), (40, 70)], 2, 4, 128, BRAIN, block_size)
    arguments = batch.arguments()
    for name in "k", "v":
        x = arguments[name].contiguous()
        arguments[name] = x.new_empty_strided(x.shape, (2**32 // len(x) // 8 * 8, *x.stride()[1:])).copy_(x)
    with kernels():
        assert_near(fused.flash_attn_varlen_func(**arguments), batch.exact()[0])
