"""FlagGems' spellings of paged attention, called as its vLLM plugin calls them."""

import inspect

import pytest
import torch

from tests.ops.test_decode_attention import BRAIN, assert_near
from tests.ops.test_varlen_attention import MARGIN, Batch
from tests.support import DEVICE, fused_by_us, randn, tensor
from tritops import fused
from tritops.compat.gems import attention as gems


def test_the_plugins_step_writes_and_attends():
    batch, one = Batch([(3, 3)], dtype=BRAIN), tensor(1.0)
    q, k, v = (x[MARGIN:-MARGIN] for x in (batch.q, batch.k, batch.v))
    (key_cache, value_cache), out = randn(2, 4, 2, 2, 16, dtype=BRAIN), torch.empty_like(q)
    lengths = {"cu_seqlens_q": tensor([0, 3], torch.int32), "seqused_k": tensor([3], torch.int32)}
    unused = dict.fromkeys(["alibi_slopes", "scheduler_metadata", "s_aux", "cp_tot_seqused_k"])
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (-1, -1), "softcap": 0}
    options |= {f"{x}_descale": one.expand(1, 2) for x in "qkv"}
    with fused_by_us("reshape_and_cache_flash", "varlen_attention_into"):
        gems.reshape_and_cache_flash(k, v, key_cache, value_cache, tensor([6, 7, 2], torch.int64), "auto", one, one)
        gems.flash_attn_varlen_func(
            **{"q": q, "k": key_cache, "v": value_cache, "out": out, "block_table": tensor([[3, 1]], torch.int32)},
            **{
                "max_seqlen_q": 3,
                "max_seqlen_k": 3,
                "fa_version": 2,
                "num_splits": 0,
                "cp_world_size": 1,
                "cp_rank": 0,
            },
            **lengths | unused | options,
        )
    assert_near(out, batch.exact(softmax_scale=0.2, causal=True)[0][MARGIN:-MARGIN])


@pytest.mark.parametrize("spelling, fp8", [("fp8e4m3", torch.float8_e4m3fn), ("fp8e5m2", torch.float8_e5m2)])
def test_its_names_for_fp8(spelling, fp8):
    entries, cache = randn(1, 12), torch.zeros(1, 1, 12, dtype=torch.uint8, device=DEVICE)
    with fused_by_us("concat_and_cache_mla"):
        gems.concat_and_cache_mla(*entries.split(8, 1), cache, tensor([0], torch.int64), spelling, tensor([0.5]))
    assert torch.equal(cache[0], (entries * 2).to(fp8).view(torch.uint8))


def test_the_longest_lengths_may_be_tensors():
    batch = Batch([(3, 20)], block_size=4)
    longest = {"max_seqlen_q": tensor(3, torch.int32), "max_seqlen_k": torch.tensor(20)}
    with fused_by_us("varlen_attention"):
        assert_near(gems.flash_attn_varlen_func(**batch.arguments() | longest), batch.exact()[0])


def test_it_differs_from_vllms_only_in_the_order_of_its_last_arguments():
    theirs, ours = (inspect.signature(module.flash_attn_varlen_func).parameters for module in (gems, fused))
    assert {name: each.default for name, each in theirs.items()} == {name: each.default for name, each in ours.items()}
    assert list(theirs)[:24] == list(ours)[:24] and list(theirs)[24] == "s_aux" and list(ours)[24] == "num_splits"


def test_a_query_that_sees_no_key_has_a_log_sum_exp_of_plus_infinity():
    with fused_by_us("varlen_attention"):
        _, lse = gems.flash_attn_varlen_func(**Batch([(2, 1)]).arguments(), causal=True, return_softmax_lse=True)
    assert lse[:, MARGIN].isposinf().all() and lse[:, MARGIN + 1].isfinite().all()
