"""The imports and calls of FlagGems' plugin for vLLM, vllm-plugin-FL at commit 8e0422d."""

import importlib
import inspect
import sys

import pytest
import torch
from torch.nn import functional as F

import tritops
from tests.support import BACKEND, DEVICE, fused_by_us, randn, tensor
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


def test_the_plugin_finds_the_device():
    from flag_gems.runtime import backend
    from flag_gems.runtime.backend.device import DeviceDetector

    device = DeviceDetector()
    backend.set_torch_backend_device_fn(device.vendor_name)
    assert (device.name, device.vendor_name, device.dispatch_key) == (DEVICE, BACKEND, DEVICE.upper())
    assert backend.gen_torch_device_object() is getattr(torch, DEVICE) and device.device_count >= 1
    assert backend.get_torch_backend_device_fn() is getattr(torch.backends, DEVICE)
    with pytest.raises(ValueError, match="set GEMS_VENDOR"):
        backend.set_torch_backend_device_fn("ascend")


def test_the_runtime_and_the_version():
    import flag_gems as gems
    from flag_gems.runtime import device, torch_device_fn

    assert device.name == gems.device == flag_gems.runtime.device.name and torch_device_fn is getattr(torch, DEVICE)
    assert gems.__version__ == "5.3.4+tritops"


@pytest.mark.parametrize(
    "module, name",
    [
        ("ops.add", "add"),
        ("ops.div", "div_mode"),
        ("ops.uniform", "uniform_"),
        ("ops.layernorm", "layer_norm"),
        ("fused.moe_sum", "moe_sum"),
        ("fused.fused_moe", "fused_experts_impl"),
        ("utils.pointwise_dynamic", "pointwise_dynamic"),
    ],
)
def test_the_module_of_an_op_has_its_function_and_does_not_hide_it(module, name):
    found = importlib.import_module(f"flag_gems.{module}")
    assert getattr(found, name) is getattr(sys.modules[found.__name__.rpartition(".")[0]], name)
    assert getattr(found, name) is getattr(flag_gems, name)


@pytest.mark.parametrize(
    "statement",
    [
        "import flag_gems.ops.linalg_svd",
        "import flag_gems.fused.FLA.chunk",
        "from flag_gems import mrope",
        "from flag_gems.ops.add import add_func",
        "from flag_gems.runtime import get_tuned_config",
        "from flag_gems.utils import libentry",
    ],
)
def test_an_import_that_is_not_offered_points_to_the_table(statement):
    with pytest.raises(ImportError, match=r"does not offer flag_gems\..*docs/flag-gems\.md"):
        exec(statement)


def test_the_plugins_gates():
    import flag_gems as gems

    gate, up = randn(3, 16).chunk(2, -1)
    with fused_by_us():
        results = gems.modules.activation.gems_silu_and_mul(gate, up), gems.fused.gelu_and_mul(gate, up, "tanh")
    assert sum(record.served for record in tritops.stats().values()) == 2
    torch.testing.assert_close(results, (F.silu(gate) * up, F.gelu(gate, approximate="tanh") * up))


def test_the_plugins_steps_around_its_experts():
    import flag_gems as gems

    logits, rows, weights, total = tensor([[0, 1, 2], [2, 0, 1]]), randn(2, 2, 8), randn(2, 2), randn(2, 8)
    shapes = (2, 2), (2, 2), (7,), (4,), (1,)
    ids, sources, pairs, experts, length = (torch.empty(each, dtype=torch.int32, device=DEVICE) for each in shapes)
    with fused_by_us("topk_softmax_", "moe_align_block_size_", "moe_sum_"):
        gems.topk_softmax(weights, ids, sources, logits)
        gems.moe_align_block_size_triton(ids, 3, 2, pairs, experts, length)
        gems.moe_sum(rows, total)
    torch.testing.assert_close((weights, total), (logits.softmax(1).topk(2).values, rows.sum(1)))
    assert (pairs[:6].tolist(), experts[:3].tolist(), length.item()) == ([2, 4, 1, 4, 0, 3], [0, 1, 2], 6)


def test_the_plugins_latent_attention():
    from flag_gems import flash_mla

    q, cache, table, lengths = randn(1, 1, 2, 48), randn(2, 16, 48), *(tensor(x, torch.int32) for x in ([[1]], [5]))
    with fused_by_us("varlen_attention"):
        result = flash_mla(q, table, cache, None, 16, 1, 1, lengths, 2, None, 48, 32, True)
    keys = cache[1, :5]
    torch.testing.assert_close(result, (q @ keys.T / 48**0.5).softmax(-1) @ keys[:, :32], atol=2e-3, rtol=2e-3)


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
