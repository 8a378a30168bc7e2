"""Writes to a paged cache, in vLLM's three layouts. A cache of fp8 comes as its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from tritops.engines.attention import cache_write
from tritops.engines.attention.cache_write import Part
from tritops.engines.language import Function, Tile
from tritops.engines.low_precision.float8 import encode
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.checks import AnyTensor, check_devices, check_dtype, check_shape, check_written, require_valid
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.registry import custom_op, register_fake


@triton.jit
def _e4m3(x: Tile) -> Tile:
    return encode(x, MANTISSA_BITS=3, LEAST_EXPONENT=-6, LARGEST=448.0)


@triton.jit
def _e5m2(x: Tile) -> Tile:
    return encode(x, MANTISSA_BITS=2, LEAST_EXPONENT=-14, LARGEST=57344.0)


_ENCODERS: dict[bool, Function] = {False: _e4m3, True: _e5m2}


class Write(NamedTuple):
    """A call in any layout. Its tensors are PyTorch's in a fallback."""

    parts: list[Part]
    slot_mapping: AnyTensor
    e5m2: bool


def _part(name: str, entries: AnyTensor, cache: AnyTensor, scale: AnyTensor | None, slot_mapping: AnyTensor) -> Part:
    """Tokens past the end of `slot_mapping` are padding."""
    check_dtype(name, entries, FLOATS)
    check_dtype(f"the cache of {name}", cache, [entries.dtype if scale is None else torch.uint8])
    check_written(f"the cache of {name}", cache)
    check_dtype(f"the scale of {name}", scale, [torch.float32])
    if scale is not None and scale.shape not in [(), (1,), entries.shape[1:2]]:
        raise ValueError(f"the scale of {name} must be one number or one for each head, not {tuple(scale.shape)}")
    check_dtype("slot_mapping", slot_mapping, INDICES)
    check_shape("slot_mapping", slot_mapping, ["tokens"])
    if slot_mapping.shape[0] > entries.shape[0]:
        raise ValueError(f"slot_mapping has {slot_mapping.shape[0]} tokens, but {name} has only {entries.shape[0]}")
    return Part(entries.narrow(0, 0, slot_mapping.shape[0]), cache, scale)


def _packed_layout(
    key: AnyTensor,
    value: AnyTensor,
    key_cache: AnyTensor,
    value_cache: AnyTensor,
    slot_mapping: AnyTensor,
    k_scale: AnyTensor | None,
    v_scale: AnyTensor | None,
    e5m2: bool,
) -> Write:
    check_shape("key", key, ["tokens", "heads", "width"])
    _, heads, width = key.shape
    check_shape("value", value, ["tokens", heads, "width"])
    check_shape("key_cache", key_cache, ["blocks", heads, "width / x", "block_size", "x"])
    blocks, _, chunks, block_size, packing = key_cache.shape
    if chunks * packing != width:
        raise ValueError(f"key_cache holds {chunks} times {packing} features of a head, but key has {width}")
    check_shape("value_cache", value_cache, [blocks, heads, value.shape[2], block_size])
    keys = _part("key", key, key_cache.permute([0, 3, 1, 2, 4]), k_scale, slot_mapping)
    values = _part("value", value, value_cache.permute([0, 3, 1, 2]), v_scale, slot_mapping)
    return Write([keys, values], slot_mapping, e5m2)


def _flash_layout(
    key: AnyTensor,
    value: AnyTensor,
    key_cache: AnyTensor,
    value_cache: AnyTensor,
    slot_mapping: AnyTensor,
    k_scale: AnyTensor | None,
    v_scale: AnyTensor | None,
    e5m2: bool,
) -> Write:
    check_shape("key", key, ["tokens", "heads", "width"])
    check_shape("value", value, ["tokens", key.shape[1], "width"])
    check_shape("key_cache", key_cache, ["blocks", "block_size", *key.shape[1:]])
    check_shape("value_cache", value_cache, [*key_cache.shape[:2], *value.shape[1:]])
    keys = _part("key", key, key_cache, k_scale, slot_mapping)
    return Write([keys, _part("value", value, value_cache, v_scale, slot_mapping)], slot_mapping, e5m2)


def _interleaved_layout(key: AnyTensor, value: AnyTensor, kv_cache: AnyTensor, *rest: Any) -> Write:
    """The flash layout's two caches as one argument, since two that are written may not span the same memory."""
    check_shape("kv_cache", kv_cache, [2, "blocks", "block_size", "heads", "width"])
    key_cache, value_cache = kv_cache.unbind()
    return _flash_layout(key, value, key_cache, value_cache, *rest)


def _latent_layout(
    kv_c: AnyTensor, k_pe: AnyTensor, kv_cache: AnyTensor, slot_mapping: AnyTensor, scale: AnyTensor | None, e5m2: bool
) -> Write:
    check_shape("kv_c", kv_c, ["tokens", "kv_lora_rank"])
    check_shape("k_pe", k_pe, ["tokens", "pe_dim"])
    rank, rotary = kv_c.shape[1], k_pe.shape[1]
    check_shape("kv_cache", kv_cache, ["blocks", "block_size", rank + rotary])
    cache = kv_cache.unsqueeze(2)
    latents = _part("kv_c", kv_c.unsqueeze(1), cache.narrow(3, 0, rank), scale, slot_mapping)
    rotated = _part("k_pe", k_pe.unsqueeze(1), cache.narrow(3, rank, rotary), scale, slot_mapping)
    return Write([latents, rotated], slot_mapping, e5m2)


def _write_in_torch(
    entries: AnyTensor, cache: AnyTensor, scale: AnyTensor | None, slots: AnyTensor, e5m2: bool
) -> None:
    """Dropping the padding would wait for the device. So it repeats a real token, or rewrites a slot as it is."""
    blocks, block_size = cache.shape[:2]
    if not (entries.numel() and cache.numel()):
        return
    if scale is not None:
        fp8 = torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn
        largest = torch.finfo(fp8).max
        entries = (entries.float() / scale.reshape(-1, 1)).clamp(-largest, largest).to(fp8).view(torch.uint8)
    has_slot = (slots >= 0) & (slots < blocks * block_size)
    token = torch.arange(len(slots), device=slots.device).where(has_slot, has_slot.int().argmax())
    slot = slots[token].long().clamp(0, blocks * block_size - 1)
    place = slot // block_size, slot % block_size
    cache[place] = entries[token].reshape(-1, *cache.shape[2:]).where(has_slot.any(), cache[place])


def _define(schema: str, layout: Callable[..., Write]) -> None:
    def checked(*arguments: Any) -> Write:
        write = layout(*arguments)
        if len({part.scale is None for part in write.parts}) > 1:
            raise ValueError("keys and values must both have a scale, or neither")
        return write

    def fake(*arguments: Any) -> None:
        check_devices(*arguments)
        checked(*arguments)

    def in_torch(*arguments: Any) -> None:
        check_devices(*arguments)
        parts, slot_mapping, e5m2 = checked(*arguments)
        for part in parts:
            _write_in_torch(*part, slot_mapping, e5m2)

    @custom_op(f"{schema}, bool e5m2) -> ()", in_torch, comparable=True)
    def write(plan: Builder, *arguments: Any) -> None:
        parts, slot_mapping, e5m2 = require_valid(checked, *arguments)
        require(not any(part.cache.may_overlap_itself() for part in parts), "operands overlap")
        cache_write.apply(plan, parts, slot_mapping, _ENCODERS[e5m2] if parts[0].scale else None)

    register_fake(schema.partition("(")[0], fake)


_ENTRIES, _CACHES = "Tensor key, Tensor value", "Tensor(a!) key_cache, Tensor(b!) value_cache"
_SLOTS = "Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale"
_define(f"reshape_and_cache({_ENTRIES}, {_CACHES}, {_SLOTS}", _packed_layout)
_define(f"reshape_and_cache_flash({_ENTRIES}, {_CACHES}, {_SLOTS}", _flash_layout)
_define(f"reshape_and_cache_interleaved({_ENTRIES}, Tensor(a!) kv_cache, {_SLOTS}", _interleaved_layout)
_define(
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, Tensor? scale",
    _latent_layout,
)
