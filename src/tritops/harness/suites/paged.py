"""Attention over packed sequences and paged caches, and the writes to such a cache.

PyTorch has no paged attention, so its side gets the same keys laid out densely. The interpreter gets tiny sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tritops import fused
from tritops.harness.benchmarks.timing import Bench
from tritops.reports.results import Row

HEADS, KV_HEADS, WIDTH, BLOCK_SIZE = 32, 8, 128, 16  # As in Llama 3 8B under vLLM.
LATENT, ROTARY, LATENT_BLOCK_SIZE = 512, 64, 64  # As in DeepSeek V3.


class Shapes(NamedTuple):
    decoding: tuple[tuple[int, int], ...]  # Each is a batch and a length.
    prefill: tuple[tuple[int, int], ...]
    writes: tuple[int, ...]


REAL = Shapes(((64, 4096), (1, 32768)), ((16, 1024), (4, 4096)), (16, 32768))
INTERPRETED = Shapes(((1, 64),), ((1, 4),), (4,))


def _randn(bench: Bench, *shape: int) -> Tensor:
    return torch.randn(shape, device=bench.device, dtype=torch.bfloat16)


def _offsets(bench: Bench, batch: int, length: int) -> Tensor:
    return torch.arange(batch + 1, device=bench.device, dtype=torch.int32) * length


def _shuffled_table(bench: Bench, batch: int, blocks_each: int) -> Tensor:
    return torch.randperm(batch * blocks_each, device=bench.device, dtype=torch.int32).view(batch, -1)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _decoding(bench: Bench, batch: int, length: int) -> Row:
    table, q = _shuffled_table(bench, batch, length // BLOCK_SIZE), _randn(bench, batch, HEADS, WIDTH)
    k, v = caches = _randn(bench, 2, table.numel(), BLOCK_SIZE, KV_HEADS, WIDTH)
    dense = caches[:, table].flatten(2, 3).transpose(2, 3).contiguous()
    stock = functools.partial(_dense_attention, q[:, :, None], dense[0], dense[1], causal=False)
    arguments = q, k, v, 1, _offsets(bench, batch, 1), length, None, _offsets(bench, batch, length).diff()
    ours = functools.partial(fused.flash_attn_varlen_func, *arguments, causal=True, block_table=table)
    return bench.compare(f"decoding, {batch} x {length}", stock, ours, caches.nbytes + 2 * q.nbytes)


def _latent_decoding(bench: Bench, batch: int, length: int, heads: int = 16) -> Row:
    table, width = _shuffled_table(bench, batch, length // LATENT_BLOCK_SIZE), LATENT + ROTARY
    q, cache = _randn(bench, batch, 1, heads, width), _randn(bench, table.numel(), LATENT_BLOCK_SIZE, width)
    dense, lengths = cache[table].flatten(1, 2), _offsets(bench, batch, length).diff()
    return bench.compare(
        f"flash_mla, {batch} x {length}",
        lambda: (q[:, 0] @ dense.mT * width**-0.5).softmax(2) @ dense[..., :LATENT],
        lambda: fused.flash_mla(
            q, table, cache, length, LATENT_BLOCK_SIZE, batch, 1, lengths, heads, 1, width, LATENT, causal=True
        ),
        cache.nbytes + q.nbytes,
    )


def _prefill(bench: Bench, batch: int, length: int) -> Iterator[Row]:
    """Beside PyTorch's flash backend."""
    q, k, v = inputs = [_randn(bench, batch * length, n, WIDTH).requires_grad_() for n in (HEADS, KV_HEADS, KV_HEADS)]
    dense, offsets = [x.unflatten(0, (batch, length)).transpose(1, 2) for x in inputs], _offsets(bench, batch, length)
    stock = functools.partial(_dense_attention, dense[0], dense[1], dense[2], causal=True)
    ours = functools.partial(fused.flash_attn_varlen_func, q, k, v, length, offsets, length, offsets, causal=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        forward = bench.compare(f"prefill, {batch} x {length}", stock, ours)
        results = stock(), ours(return_softmax_lse=True)[0]
    stock_backward, our_backward = (
        functools.partial(torch.autograd.grad, x, inputs, torch.randn_like(x), retain_graph=True) for x in results
    )
    yield forward
    yield bench.compare(f"prefill, {batch} x {length}, backward", stock_backward, our_backward)


def _writes(bench: Bench, tokens: int) -> Iterator[Row]:
    key, value = entries = _randn(bench, 2, tokens, KV_HEADS, WIDTH)
    slots, scale = torch.randperm(tokens * 4, device=bench.device)[:tokens], torch.ones((), device=bench.device)

    def stock(caches: Tensor) -> None:
        stored = entries if caches.dtype is entries.dtype else (entries / scale).to(torch.float8_e4m3fn)
        caches.flatten(1, 2)[:, slots] = stored.view(caches.dtype)

    for kind, dtype in ("auto", torch.bfloat16), ("fp8", torch.uint8):
        caches = entries.new_zeros(2, tokens * 4 // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS, WIDTH, dtype=dtype)
        arguments = key, value, caches[0], caches[1], slots, kind, scale, scale
        ours = functools.partial(fused.reshape_and_cache_flash, *arguments)
        moved = entries.nbytes + entries.numel() * dtype.itemsize
        yield bench.compare(f"reshape_and_cache_flash, {tokens}, {kind}", functools.partial(stock, caches), ours, moved)


def rows(bench: Bench) -> Iterator[Row]:
    shapes = INTERPRETED if bench.device == "cpu" else REAL
    for batch, length in shapes.decoding:
        yield _decoding(bench, batch, length)
        yield _latent_decoding(bench, batch, length)
    for batch, length in shapes.prefill:
        yield from _prefill(bench, batch, length)
    for tokens in shapes.writes:
        yield from _writes(bench, tokens)
