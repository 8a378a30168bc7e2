"""Writes to a paged cache, bit for bit against a loop over the tokens."""

import contextlib
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.targets import build, variants_for
from tests.ops.test_decode_attention import BRAIN, DTYPES, assert_same, maker
from tests.runtime.test_generic import H100, assert_as_if_fresh
from tests.support import DEVICE, examples, fused_by_us, on, randn, tensor
from tritops import fused
from tritops.dispatch import custom_ops
from tritops.runtime.planning import signature
from tritops.runtime.registry import OPS

own = torch.ops.tritops
FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LAYOUTS = "packed", "flash", "heads first", "interleaved", "latent"
NAMES = {
    "packed": "reshape_and_cache",
    "interleaved": "reshape_and_cache_interleaved",
    "latent": "concat_and_cache_mla",
}


def planned_call(empty, tokens=4096, blocks=512, fp8=False):
    caches = [empty(blocks, 16, 8, 128, dtype=torch.uint8 if fp8 else BRAIN) for _ in range(2)]
    entries, scale = empty(tokens, 48, 128).split(8, 1)[4:], empty(dtype=torch.float32) if fp8 else None
    return own.reshape_and_cache_flash.default, *entries, *caches, empty(tokens, dtype=torch.int64), scale, scale, False


def large_calls(empty):
    slots, scale = empty(64, dtype=torch.int64), empty(1, dtype=torch.float32)
    caches = empty(9, 8, 10, 16, 8), empty(9, 8, 80, 16)
    latents = empty(64, 512), empty(64, 64), empty(9, 64, 576, dtype=torch.uint8)
    return [
        planned_call(empty, fp8=True),
        (own.reshape_and_cache.default, empty(64, 8, 80), empty(64, 8, 80), *caches, slots, None, None, False),
        (own.concat_and_cache_mla.default, *latents, slots, scale, True),
    ]


@contextlib.contextmanager
def fallbacks():
    """As on a device with no backend."""
    with pytest.MonkeyPatch.context() as patch:
        custom_ops.forget()
        patch.setattr(custom_ops, "install", lambda: None)
        tritops.reset_stats()
        yield
        assert not tritops.stats()


class Cache:
    """Both caches lie in one buffer, between margins that must stay as they are."""

    def __init__(self, layout, dtype, blocks=3, block_size=4, heads=2, width=8):
        self.layout, self.sizes = layout, (blocks, block_size, 1 if layout == "latent" else heads, width)
        self.memory = randn(2 * math.prod(self.sizes) + 2048).to(dtype)
        self.name = NAMES.get(layout, "reshape_and_cache_flash")

    def views(self, memory):
        (blocks, block_size, heads, width), inner = self.sizes, memory[1024:-1024]
        if self.layout == "packed":
            keys, values = inner.chunk(2)
            return keys.view(blocks, heads, -1, block_size, math.gcd(width, 8)), values.view(blocks, heads, width, -1)
        if self.layout == "heads first":
            return inner.view(2, blocks, heads, block_size, width).transpose(2, 3).unbind()
        if self.layout == "interleaved":
            return inner.view(blocks, 2, block_size, heads, width).unbind(1)
        return [inner.view(blocks, block_size, -1)] if self.layout == "latent" else inner.view(2, *self.sizes).unbind()

    def expected(self, key, value, slots, kind, scales):
        memory, (blocks, block_size, *_) = self.memory.clone(), self.sizes
        if kind != "auto":
            largest, memory = torch.finfo(FORMATS[kind]).max, memory.view(FORMATS[kind])
            scaled = (x.float() / scale.view(-1, 1) for x, scale in zip((key, value), scales))
            key, value = (x.clamp(-largest, largest).to(memory.dtype).float() for x in scaled)
        caches = self.views(memory)
        for token, slot in enumerate(slots.tolist()):
            block, position = divmod(slot, block_size)
            if not 0 <= block < blocks:
                continue
            if self.layout == "latent":
                caches[0][block, position] = torch.cat([key[token, 0], value[token, 0]])
            elif self.layout == "packed":
                caches[0][block, :, :, position] = key[token].unflatten(1, (-1, caches[0].shape[4]))
                caches[1][block, :, :, position] = value[token]
            else:
                caches[0][block, position], caches[1][block, position] = key[token], value[token]
        return memory

    def write(self, key, value, slots, kind="auto", scales=(None, None)):
        caches = self.views(self.memory)
        if self.layout == "latent":
            return fused.concat_and_cache_mla(key[:, 0], value[:, 0], *caches, slots, kind, scales[0])
        function = fused.reshape_and_cache if self.layout == "packed" else fused.reshape_and_cache_flash
        return function(key, value, *caches, slots, kind, *scales)

    def check(self, key, value, slots, kind="auto", scales=(None, None), on_kernels=True):
        expected, version = self.expected(key, value, slots, kind, scales), self.memory._version
        with fused_by_us(self.name, real_tiles=True) if on_kernels else fallbacks():
            self.write(key, value, slots, kind, scales)
        assert_same(self.memory.view(expected.dtype).double(), expected.double())
        assert self.memory._version > version or not len(slots)


@examples(25)
@given(data=st.data())
def test_any_write(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    layout, dtype, kind = pick(*LAYOUTS), pick(*DTYPES), pick("auto", "auto", *FORMATS)
    blocks, block_size, width, tokens = pick(5, 2), pick(16, 1, 12), pick(64, 80, 5, 256), pick(7, 40, 1, 0)
    heads, capacity = 1 if layout == "latent" else pick(2, 1, 5), blocks * block_size
    slots = (torch.randperm(max(capacity, tokens) + 4, device=DEVICE)[:tokens] - 2).to(pick(torch.int64, torch.int32))
    entries = randn(tokens + pick(0, 3), 3, heads, width, dtype=dtype)[:, 1:].unbind(1)
    scales = [randn(*pick((), (1,), (heads,))).abs() * pick(1, 1e-3, 100) for _ in range(2)]
    scales = scales[:1] * 2 if layout == "latent" else scales
    stored = dtype if kind == "auto" else pick(torch.uint8, FORMATS[kind])
    for on_kernels in True, False:
        Cache(layout, stored, blocks, block_size, heads, width).check(*entries, slots, kind, scales, on_kernels)


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slots_that_the_cache_lacks_are_padding(layout, on_kernels):
    cache, slots = Cache(layout, torch.float32), tensor([-1, 12, 2**32 + 3, -(2**63), 2**31, 11], torch.int64)
    cache.check(*randn(2, 6, *cache.sizes[2:]), slots, on_kernels=on_kernels)
    cache.check(*randn(2, 5, *cache.sizes[2:]), slots[:5], on_kernels=on_kernels)


@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2"])
def test_every_bf16_is_rounded_as_pytorch_rounds_it(kind):
    entries = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BRAIN).view(2, 32, 4, 256)
    slots, scales = torch.arange(32, device=DEVICE), [tensor(1.0), tensor(0.3)]
    Cache("flash", FORMATS[kind], 2, 16, 4, 256).check(*entries, slots, kind, scales)


def check_a_write():
    Cache("flash", torch.float32, width=5).check(*randn(2, 3, 2, 5), tensor([7, 0, 2], torch.int64))


def test_both_executors(executor):
    check_a_write()


def call_every_op():
    for layout in LAYOUTS:
        cache = Cache(layout, torch.uint8)
        cache.write(*randn(2, 2, *cache.sizes[2:]), tensor([7, -1], torch.int64), "fp8", [tensor(0.5)] * 2)


BAD = {
    "rank": (ValueError, "key must have", lambda: {"key": randn(2, 16)}),
    "heads": (ValueError, "value must have", lambda: {"value": randn(2, 3, 8)}),
    "blocks": (ValueError, "value_cache must have", lambda: {"value_cache": randn(4, 4, 2, 8)}),
    "dtype": (TypeError, "cache of value", lambda: {"value": randn(2, 2, 8).half()}),
    "expanded": (ValueError, "expanded", lambda: {"value_cache": randn(1, 4, 2, 8).expand(3, -1, -1, -1)}),
    "many slots": (ValueError, "has only 2", lambda: {"slot_mapping": tensor([0, 1, 2], torch.int64)}),
    "float slots": (TypeError, "slot_mapping", lambda: {"slot_mapping": tensor([0, 1])}),
    "device": (ValueError, "one device", lambda: {"slot_mapping": tensor([0, 1], torch.int64).to("meta")}),
    "format": (ValueError, "kv_cache_dtype", lambda: {"kv_cache_dtype": "int8"}),
    "no scale": (TypeError, "needs its scale", lambda: {"kv_cache_dtype": "fp8"}),
    "not fp8": (TypeError, "cannot hold", lambda: {"kv_cache_dtype": "fp8", "k_scale": tensor(1.0)}),
    "gradient": (RuntimeError, "no gradient", lambda: {"key": randn(2, 2, 8).requires_grad_()}),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments_are_refused_before_anything_is_written(name):
    error, message, changes = BAD[name]
    caches = randn(2, 3, 4, 2, 8)
    call = {"key": randn(2, 2, 8), "value": randn(2, 2, 8), "key_cache": caches[0], "value_cache": caches[1]}
    before = caches.clone()
    with on([]), pytest.raises(error, match=message):
        fused.reshape_and_cache_flash(**call | {"slot_mapping": tensor([0, 1], torch.int64)} | changes())
    assert torch.equal(caches, before)


def test_torch_compile_keeps_the_writes():
    (key, value), caches = randn(2, 1, 2, 8), [randn(3, 4, 2, 8) for _ in range(2)]
    compiled = torch.compile(fused.reshape_and_cache_flash, backend="aot_eager", fullgraph=True)
    with fused_by_us("reshape_and_cache_flash"):
        compiled(key, value, *caches, tensor([6], torch.int64))
    assert_same([cache[1, 2] for cache in caches], [key[0], value[0]])


def test_a_few_plans_serve_every_batch():
    calls = [planned_call(maker(BRAIN), tokens, 8) for tokens in range(1, 60)]
    op = OPS[calls[0][0].name()]
    assert assert_as_if_fresh(H100, op, [signature.encode(op, call[1:], DEVICE).words for call in calls]) >= 54


def test_entries_move_sixteen_bytes_at_a_time():
    [variant] = variants_for("sm_90", *planned_call(maker(BRAIN)))
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", build(variant, "sm_90").asm["ptx"])
    assert set(accesses) == {"ld.global.b64", "ld.global.v4.b32", "st.global.v4.b32"}  # The first is a slot.


def test_only_a_cache_past_32_bits_gets_wide_offsets():
    for blocks, is_wide in (2**16, False), (2**17 + 1, True):
        [variant] = variants_for("sm_90", *planned_call(maker(BRAIN), blocks=blocks, fp8=True))
        assert variant.parameters[-1].value is is_wide
    build(variant, "sm_90")


@pytest.mark.gpu
def test_a_captured_write_to_a_cache_beyond_32_bit_offsets():
    caches = torch.zeros(2, 2**17 + 2, 16, 8, 128, dtype=BRAIN, device=DEVICE)
    entries, slots, graph = randn(2, 2, 8, 128, dtype=BRAIN), tensor([-1, -1], torch.int32), torch.cuda.CUDAGraph()
    with fused_by_us("reshape_and_cache_flash"):
        fused.reshape_and_cache_flash(*entries, *caches, slots)
        with torch.cuda.graph(graph):
            fused.reshape_and_cache_flash(*entries, *caches, slots)
    slots[1] = 16 * caches.shape[1] - 1
    graph.replay()
    assert torch.equal(caches[:, -1, -1], entries[:, 1]) and not caches[:, :4].any()
