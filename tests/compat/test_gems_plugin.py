"""The imports and calls of FlagGems' plugin for vLLM, vllm-plugin-FL at commit 8e0422d."""

import importlib
import inspect
import sys

import pytest
import torch
from torch.nn import functional as F

import tritops
from tests.support import BACKEND, fused_by_us, randn, tensor
from tritops.compat import flag_gems

ATTENTION = (
    "q k v out cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_k softmax_scale causal alibi_slopes "
    "window_size block_table softcap return_softmax_lse scheduler_metadata fa_version q_descale k_descale v_descale "
    "num_splits"
)
# A function, how many arguments go by position, and the names of the others.
CALLS = [
    ("enable", 0, "record unused"),
    ("flash_attn_varlen_func", 0, ATTENTION),
    ("flash_mla", 13, ""),
    ("fused.gelu_and_mul", 3, ""),
    ("modules.activation.gems_silu_and_mul", 2, ""),
    ("modules.normalization.gems_rms_forward", 4, ""),
    ("modules.rotary_embedding.gems_rope_forward", 4, "position_ids rotary_interleaved inplace"),
    ("moe_align_block_size_triton", 6, ""),
    ("moe_sum", 2, ""),
    ("reshape_and_cache_flash", 8, ""),
    ("topk_softmax", 4, ""),
]


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", BACKEND)
    assert tritops.compat.install("flag_gems") == ["flag_gems"]
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flag_gems"]:
        del sys.modules[name]


@pytest.mark.parametrize("path, positional, named", CALLS, ids=[call[0] for call in CALLS])
def test_each_call_finds_a_function_that_takes_its_arguments(path, positional, named):
    module, _, name = f"flag_gems.{path}".rpartition(".")
    function = getattr(importlib.import_module(module), name)
    bound = inspect.signature(function).bind(*range(positional), **dict.fromkeys(named.split()))
    assert len(bound.arguments) == positional + len(named.split())


def test_the_plugins_switch_leaves_its_unused_ops_alone():
    import flag_gems as gems

    gems.enable(record=False, unused=["index", "index_put_"])
    assert {"add", "index", "index_put_"} & set(gems.all_registered_ops()) == {"add"}
    assert gems.fused.gelu_and_mul is tritops.fused.gelu_and_mul


def test_a_formula_finds_its_decorator_and_functions():
    from flag_gems.utils import pointwise_dynamic, tl_extra_shim

    assert pointwise_dynamic is flag_gems.pointwise_dynamic and callable(tl_extra_shim.erf)


def test_the_norms_with_and_without_a_residual():
    x, residual, weight = randn(3, 16), randn(3, 16).flip(0), randn(16)
    total = x + residual
    plain, added = F.rms_norm(x, [16], weight, 0.1), F.rms_norm(total, [16], weight, 0.1)
    with fused_by_us("norm", "add_rms_norm_"):
        results = (
            flag_gems.gems_rms_forward(x, None, weight, 0.1),
            flag_gems.add_rms_norm(x, residual, [16], weight, 0.1),
        )
        written = flag_gems.gems_rms_forward(x, residual, weight, 0.1)
    assert written[0] is x and written[1] is residual
    torch.testing.assert_close((*results, x, residual), (plain, added, added, total))


@pytest.mark.parametrize("inplace", [False, True])
def test_the_rotation_follows_the_positions(inplace):
    query, key, angles, positions = randn(3, 2, 8), randn(3, 1, 8), randn(5, 4), tensor([4, 0, 2], torch.int64)
    turns = torch.polar(torch.ones_like(angles), angles)[positions, None]
    expected = [
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2) for x in (query, key)
    ]
    results = flag_gems.gems_rope_forward(
        query, key, angles.cos(), angles.sin(), position_ids=positions, rotary_interleaved=True, inplace=inplace
    )
    assert (results[0].data_ptr() == query.data_ptr()) is inplace
    torch.testing.assert_close(list(results), expected)
