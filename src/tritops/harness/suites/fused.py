"""Each fused layer's forward and backward pass, beside the PyTorch ops that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tritops import fused
from tritops.harness.benchmarks.timing import Bench, Work, accelerator
from tritops.ops.fused.rotary import rotate_half
from tritops.reports.results import Row
from tritops.runtime.torch_private import pytree

TOKENS = 16384


def _learnt(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=accelerator(), dtype=dtype) * scale).requires_grad_()


def _both_passes(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Work:
    seeds = [torch.randn_like(result) for result in pytree.tree_leaves(function(*inputs))]
    return lambda: torch.autograd.grad(function(*inputs), inputs, seeds)


def _row(bench: Bench, name: str, stock: Any, ours: Any, inputs: Sequence[Tensor], moved: int | None = None) -> Row:
    return bench.compare(name, _both_passes(stock, inputs), _both_passes(ours, inputs), moved, rounds=3)


def _norms(bench: Bench, width: int = 4096) -> Iterator[Row]:
    """As under autocast: a bf16 branch joins an fp32 stream, and the result is bf16."""

    def stock(norm: Any, x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return norm(total := x + residual, [width], *parameters).bfloat16(), total

    def ours(norm: Any, x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return norm(x, [width], *parameters, residual=residual, out_dtype=torch.bfloat16)

    inputs = [_learnt(TOKENS, width), _learnt(TOKENS, width, dtype=torch.float32)]
    for name in ("rms_norm", "layer_norm"):
        inputs.append(_learnt(width, dtype=torch.float32))
        sides = functools.partial(stock, getattr(functional, name)), functools.partial(ours, getattr(fused, name))
        yield _row(bench, f"add + {name}", *sides, inputs, (12 + 16) * TOKENS * width)


def _pointwise(bench: Bench) -> Iterator[Row]:
    pair = _learnt(TOKENS, 4096), _learnt(TOKENS, 4096)
    for name in ("silu", "gelu"):
        stock = functools.partial(lambda activation, a, b: activation(a) * b, getattr(functional, name))
        yield _row(bench, f"{name}_and_mul", stock, getattr(fused, f"{name}_and_mul"), pair, 8 * pair[0].nbytes)
    heads = [_learnt(4, TOKENS // 4, count, 128).transpose(1, 2) for count in (64, 8)]
    cos, sin = _learnt(2, 1, TOKENS // 4, 128).detach()
    sides = (
        lambda *heads: [x * cos + rotate_half(x) * sin for x in heads],
        lambda q, k: fused.rotary_embedding(q, k, cos, sin),
    )
    yield _row(bench, "rotary_embedding", *sides, heads, 4 * sum(x.nbytes for x in heads))


def _losses(bench: Bench, tokens: int, width: int, words: int) -> Iterator[Row]:
    target = torch.randint(words, (tokens,), device=accelerator())

    def stock(logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), target)

    logits, ours = _learnt(tokens, words), functools.partial(fused.cross_entropy, target=target)
    yield _row(bench, f"cross_entropy {tokens} x {words}", stock, ours, [logits], 3 * logits.nbytes)
    yield _row(
        bench,
        f"linear_cross_entropy {tokens} x {width} x {words}",
        lambda x, weight: stock(functional.linear(x, weight)),
        functools.partial(fused.linear_cross_entropy, target=target),
        [_learnt(tokens, width), _learnt(words, width, scale=width**-0.5)],
    )


def layers(bench: Bench) -> Iterator[Row]:
    yield from _norms(bench)
    yield from _pointwise(bench)
    for sizes in ((8192, 768, 50257), (8192, 2048, 32000), (1024, 2048, 151936), (4096, 4096, 128256)):
        yield from _losses(bench, *sizes)
