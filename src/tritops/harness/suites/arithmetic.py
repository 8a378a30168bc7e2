"""The suites whose work is bound by arithmetic, not memory. They are meant for `--everything`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tritops.harness.benchmarks.timing import Bench
from tritops.harness.suites.calls import randn
from tritops.reports.results import Row

TOKENS = 8192
# The inputs and outputs of each linear layer of the Llama in models.py.
LAYERS = {"query": (2048, 2048), "key": (2048, 256), "up": (2048, 5632), "down": (5632, 2048), "head": (2048, 32000)}


class AttentionShape(NamedTuple):
    batch: int
    query_heads: int
    key_heads: int
    length: int
    head_dim: int
    causal: bool
    dropout: float = 0.0


ATTENTION_SHAPES = {
    "Llama": AttentionShape(4, 32, 4, 2048, 64, causal=True),
    "GPT-2": AttentionShape(8, 12, 12, 1024, 64, causal=True, dropout=0.1),
    "wide, causal": AttentionShape(2, 16, 16, 4096, 128, causal=True),
    "wide": AttentionShape(2, 16, 16, 4096, 128, causal=False),
    "narrow": AttentionShape(16, 16, 16, 1024, 64, causal=False),
}


def _with_rate(row: Row, operations: float) -> Row:
    return dataclasses.replace(row, note=f"{operations / row.ours / 1e6:.0f} TFLOP/s" if row.ours else "")


def product_operands() -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    yield "4096 cubed", randn(4096, 4096), randn(4096, 4096)
    for name, (inputs, outputs) in LAYERS.items():
        x, weight, grad = randn(TOKENS, inputs), randn(outputs, inputs), randn(TOKENS, outputs)
        yield name, x, weight.t()
        yield f"{name}, input gradient", grad, weight
        yield f"{name}, weight gradient", grad.t(), x


def products(bench: Bench) -> Iterator[Row]:
    for name, a, b in product_operands():
        yield _with_rate(bench.compare(name, functools.partial(torch.mm, a, b)), 2 * a.numel() * b.shape[1])


def attention(bench: Bench) -> Iterator[Row]:
    """Beside PyTorch's flash backend."""
    for name, (batch, heads, key_heads, length, head_dim, causal, dropout) in ATTENTION_SHAPES.items():
        head_counts = heads, key_heads, key_heads
        inputs = [randn(batch, length, count, head_dim).transpose(1, 2).requires_grad_() for count in head_counts]
        q, k, v = inputs
        attend = functools.partial(
            functional.scaled_dot_product_attention, q, k, v, None, dropout, causal, enable_gqa=key_heads < heads
        )
        operations, grad = 4 * q.numel() * length / (1 + causal), torch.randn_like(q)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            forward, results = bench.compare(name, attend), [attend()]
            with bench.enabled():
                results.append(attend())
            stock, ours = (functools.partial(torch.autograd.grad, x, inputs, grad, retain_graph=True) for x in results)
            backward = bench.compare(f"{name}, backward", stock, ours)
        yield _with_rate(forward, operations)
        yield _with_rate(dataclasses.replace(backward, served=forward.served), 2.5 * operations)
