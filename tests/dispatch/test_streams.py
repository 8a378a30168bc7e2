"""A seeded program draws the same numbers with the library as without it, or has asked not to."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritops
from tests.support import BACKEND, DEVICE, ON_GPU, randn, served
from tritops import backends
from tritops.backends import nvidia
from tritops.compat import flag_gems
from tritops.dispatch import switch
from tritops.runtime.backend import RANDOM_OPS
from tritops.runtime.planning.target import Target

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
THREADS = 1536
ATTENTION = "scaled_dot_product_attention"
OTHER_LAYOUT = "PyTorch's random numbers have another layout"
CALLS = {
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True),
    "uniform_": lambda x: x.uniform_(-0.37, 1.9),
    "normal_": lambda x: x.normal_(0.3, 1.7),
    "normal": lambda x: torch.normal(x, 0.7),
    "exponential_": lambda x: x.exponential_(0.3),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli": torch.bernoulli,
    "cauchy_": lambda x: x.cauchy_(0.3, 1.7),
    "geometric_": lambda x: x.geometric_(0.3),
    "log_normal_": lambda x: x.log_normal_(0.3, 0.7),
    "random_": lambda x: x.random_(-7, 200),
    "rrelu_with_noise": lambda x: F.rrelu(x - 0.5, training=True),
    "_fused_dropout": lambda x: torch._fused_dropout(x, 0.7),
}
LAYOUTS = {
    "dense": lambda make: make(0),
    "transposed": lambda make: make(0).t(),
    "gaps": lambda make: make(3)[:, 3:],
    "transposed with gaps": lambda make: make(3)[:, 3:].t(),
    "misaligned": lambda make: make(2).flatten()[2 : 2 + make(0).numel()],
}


def philox(seed, subsequence, counter):
    """Philox4x32-10, from Salmon, Moraes, Dror and Shaw's paper, as fp32 numbers in (0, 1]."""
    state = [np.full_like(subsequence, counter), np.zeros_like(subsequence), subsequence, np.zeros_like(subsequence)]
    key = [seed % 2**32, seed >> 32]
    for _ in range(10):
        first, second = state[0] * 0xD2511F53, state[2] * 0xCD9E8D57
        state = [second >> 32 ^ state[1] ^ key[0], second % 2**32, first >> 32 ^ state[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return np.stack(state, 1).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


def grid_stride_loop(seed, numel, vector):
    """Each element's number, as PyTorch's threads would take them one iteration after another."""
    threads = np.arange(min(THREADS, math.ceil(numel / 256) * 256), dtype=np.uint64)
    draws, calls, taken = [], math.ceil(vector / 4), 0
    while taken < numel:
        numbers = np.hstack([philox(seed, threads, len(draws) * calls + call) for call in range(calls)])
        draws.append(numbers.T.ravel() if vector == 1 else numbers[:, :vector].ravel())
        taken += len(draws[-1])
    return torch.from_numpy(np.concatenate(draws)[:numel])


@pytest.mark.skipif(ON_GPU, reason="there PyTorch itself is the reference")
@settings(max_examples=20)
@given(st.integers(1, 4000), st.sampled_from([1, 2, 4, 8]), st.sampled_from(FLOATS))
def test_numbers_land_where_a_grid_stride_loop_puts_them(vectors, vector, dtype):
    setting, numel = switch.resolve(["native_dropout", "uniform_"], None, BACKEND, True, False), vectors * vector
    device = dataclasses.replace(nvidia.H100, philox_threads=THREADS)
    platform = backends.connect(dataclasses.replace(setting.target.platform.host, describe=lambda _: device))
    torch.manual_seed(numel)
    seeds = [torch.empty((), dtype=torch.int64).random_().item() for _ in range(2)]
    torch.manual_seed(numel)
    with switch.applied(dataclasses.replace(setting, target=Target(platform))):
        kept, values = torch.native_dropout(torch.ones(numel, dtype=dtype), 0.5, True)[1], torch.rand(numel)
    assert torch.equal(kept, grid_stride_loop(seeds[0], numel, math.gcd(numel, 16 // dtype.itemsize)) < 0.5)
    assert torch.equal(values, grid_stride_loop(seeds[1], numel, 1) % 1)


def drawn(call, x, seed=2**63 + 5):
    """The call's results, and where it leaves the generator."""
    torch.manual_seed(seed)
    torch.cuda.default_generators[0].set_offset(2**34 - 4)  # The counter's low word is about to carry.
    return call(x), torch.cuda.default_generators[0].get_offset()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_bit_and_the_offset_are_pytorchs(name, dtype, monkeypatch):
    shapes = [(1, 1), (7, 6), (255, 129), (1024, 1056), (1024, 1057), (1026, 2051), (2052, 2051), (2051, 2053)]
    for index, (height, width) in enumerate(shapes):
        monkeypatch.setenv("TRITOPS_NATIVE", "01"[index % 2])

        def make(extra, height=height, width=width):
            return torch.linspace(0, 1, height * (width + extra), device=DEVICE).to(dtype).view(height, -1)

        for label, layout in LAYOUTS.items() if index in (1, 3, 7) else [("dense", LAYOUTS["dense"])]:
            expected, x = drawn(CALLS[name], layout(make)), layout(make)
            tritops.reset_stats()
            with tritops.enabled(name, everything=True):
                ours = drawn(CALLS[name], x)
            torch.testing.assert_close(ours, expected, rtol=0, atol=0, msg=f"{height} x {width}, {label}")
            may_differ = "dropout" in name and label not in ("dense", "gaps")
            assert tritops.stats()[name].served or (may_differ and OTHER_LAYOUT in tritops.stats()[name].reasons)


@pytest.mark.gpu
@pytest.mark.parametrize("native", "01")
def test_a_captured_graph_draws_what_pytorchs_would(native, monkeypatch):
    monkeypatch.setenv("TRITOPS_NATIVE", native)
    x, graph = randn(1500, 1000), torch.cuda.CUDAGraph()
    with tritops.enabled("native_dropout"), torch.cuda.graph(graph):
        results = F.dropout(x), torch.rand_like(x), F.dropout(x.half())
    assert tritops.stats()["native_dropout"] == (
        tritops.OpStats(2) if native == "1" else tritops.OpStats(0, {"graph capture": 2})
    )
    ours = drawn(lambda _: graph.replay() or results, x)
    expected = drawn(lambda x: (F.dropout(x), torch.rand_like(x), F.dropout(x.half())), x)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_seeded_gpt2_step_draws_the_same_masks():
    width, length = (256, 512) if ON_GPU else (8, 4)
    config = transformers.GPT2Config(n_embd=width, n_layer=1 + ON_GPU, n_head=4, vocab_size=67)
    model, tokens = transformers.GPT2LMHeadModel(config).to(DEVICE), torch.randint(67, (12, length), device=DEVICE)
    masks = []
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_hook(lambda _, given, result: masks.append((result == 0, given[0] == 0)))

    def step():
        torch.manual_seed(1)
        model(tokens, labels=tokens).loss.backward()
        return torch.get_device_module(DEVICE).get_rng_state() if ON_GPU else torch.get_rng_state()

    state = step()
    with tritops.enabled(backend=BACKEND):
        assert torch.equal(step(), state)
    assert ON_GPU or set(tritops.stats()[ATTENTION].reasons) == {"the random numbers would not be PyTorch's"}
    assert not ON_GPU or tritops.stats()["native_dropout"].served == len(masks) // 2
    for (stock, was_zero), (ours, is_zero) in zip(masks, masks[len(masks) // 2 :]):
        assert stock.any() and ((stock == ours) | was_zero | is_zero).all()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block", [tritops.enabled, flag_gems.use_gems])
def test_a_checkpointed_dropout_is_recomputed_after_the_block(block, reentrant, monkeypatch):
    monkeypatch.setenv("TRITOPS_BACKEND", BACKEND)
    weight, ones = torch.ones(256, device=DEVICE, requires_grad=True), torch.ones(256, device=DEVICE)
    with block():
        y = checkpoint(
            lambda w: F.dropout(torch.native_dropout(ones, 0.5, True)[0]) * w, weight, use_reentrant=reentrant
        )
    y.sum().backward()
    assert torch.equal(weight.grad, y) and tritops.stats()["mul"].served
    assert ("native_dropout" in tritops.stats()) == ON_GPU


@pytest.mark.parametrize("backend", ["amd", "interpreter"])
def test_other_numbers_must_be_asked_for(backend):
    def random_ops(include=None, everything=False):
        setting = switch.resolve(include, None, backend, everything, backend != "interpreter")
        return {op.name for op in setting.ops} & RANDOM_OPS

    assert not random_ops()
    assert random_ops(["add", "native_dropout"]) == {"native_dropout"}
    assert random_ops(everything=True) == RANDOM_OPS


def test_every_op_that_draws_is_known_to():
    seeded = {
        op.name
        for op in switch.resolve("*", None, BACKEND, True, False).ops
        if torch.Tag.nondeterministic_seeded
        in getattr(getattr(torch.ops.aten, op.name), op.schema.overload_name or "default").tags
    }
    without_dropout = {name for name in seeded if "cudnn_attention" in name}  # They hand back every call that draws.
    assert seeded - without_dropout == RANDOM_OPS | {ATTENTION}


def test_asking_for_them_in_a_block_warns():
    with pytest.warns(tritops.TritopsWarning, match="randperm draw other numbers.*checkpointed") as caught:
        with tritops.enabled(["add", "randperm"], backend=BACKEND):
            torch.randperm(5, device=DEVICE)
    assert caught[0].filename == __file__ and tritops.stats()["randperm"].served
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tritops.enable("randperm", backend=BACKEND)


@pytest.mark.parametrize("reentrant", [False, True])
def test_switching_them_between_a_checkpoint_and_its_backward_warns(reentrant):
    for toggle in lambda: tritops.enable("randperm", backend=BACKEND), tritops.disable:
        y = checkpoint(torch.sin, randn(3).requires_grad_(), use_reentrant=reentrant)
        with pytest.warns(tritops.TritopsWarning, match="randperm draw other numbers after this switch") as caught:
            toggle()
        assert caught[0].filename == __file__
        y.sum().backward()
    tritops.enable("randperm", backend=BACKEND), tritops.disable()


def test_naming_them_to_flag_gems_after_enable_asks_for_them(monkeypatch):
    monkeypatch.setenv("TRITOPS_BACKEND", BACKEND)
    flag_gems.enable(), flag_gems.only_enable(["randperm"])
    torch.randperm(5, device=DEVICE)
    assert tritops.stats()["randperm"] == tritops.OpStats(1)


@pytest.mark.gpu
def test_everything_keeps_to_pytorchs_numbers():
    def program(x):
        return (
            torch.randperm(5000, device=DEVICE),
            torch.multinomial(x, 1),
            torch.multinomial(x, 9),
            F.dropout2d(x[None]),
        )

    x = randn(64, 3000).abs()
    expected = drawn(program, x)
    with tritops.enabled(everything=True):
        torch.testing.assert_close(drawn(program, x), expected, rtol=0, atol=0)
    assert tritops.stats()["exponential_"].served == 2


def test_a_later_torch_is_not_assumed_to_draw_alike(monkeypatch):
    assert nvidia._philox_threads(84, 1536) == 84 * 1536 or torch.__version__ >= "2.15"
    monkeypatch.setattr(torch, "__version__", "2.15.0+cu130")
    assert nvidia._philox_threads(84, 1536) == 0


def test_any_layout_is_served_where_the_numbers_are_our_own():
    x = randn(31, 40).t()[:, ::2]
    with switch.applied(switch.resolve("native_dropout", None, "amd", True, True)):
        y, kept = torch.native_dropout(x, 0.5, True)
    assert torch.equal(y, x * kept * 2) and y.stride() == torch.empty_like(x).stride()
    with served("native_dropout"):
        assert torch.native_dropout(x[:0], 0.5, True)[1].shape == (0, 16)
