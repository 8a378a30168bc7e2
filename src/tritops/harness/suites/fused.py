"""Each fused layer's forward and backward pass, beside the PyTorch ops that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tritops import fused
from tritops.harness.benchmarks.timing import Bench, Work, accelerator
from tritops.ops.fused.rotary import rotate_half
from tritops.reports.results import Row
from tritops.runtime.torch_private import pytree

TOKENS = 16384

Layer = Callable[..., Tensor | Sequence[Tensor]]


def _parameter(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=accelerator(), dtype=dtype) * scale).requires_grad_()


def _forward_and_backward(function: Layer, inputs: Sequence[Tensor]) -> Work:
    grad_outputs = [torch.randn_like(result) for result in pytree.tree_leaves(function(*inputs))]
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad_outputs)


def _row(bench: Bench, name: str, stock: Layer, ours: Layer, inputs: Sequence[Tensor], moved: int | None = None) -> Row:
    return bench.compare(
        name, _forward_and_backward(stock, inputs), _forward_and_backward(ours, inputs), moved, rounds=3
    )


def _norms(bench: Bench, width: int = 4096) -> Iterator[Row]:
    """As under autocast: a bf16 branch joins an fp32 stream, and the result is bf16."""

    def stock(norm: Callable[..., Tensor], x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return norm(total := x + residual, [width], *parameters).bfloat16(), total

    def ours(norm: Layer, x: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor | Sequence[Tensor]:
        return norm(x, [width], *parameters, residual=residual, out_dtype=torch.bfloat16)

    inputs = [_parameter(TOKENS, width), _parameter(TOKENS, width, dtype=torch.float32)]
    for name in ("rms_norm", "layer_norm"):
        inputs.append(_parameter(width, dtype=torch.float32))
        sides = functools.partial(stock, getattr(functional, name)), functools.partial(ours, getattr(fused, name))
        yield _row(bench, f"add + {name}", *sides, inputs, (12 + 16) * TOKENS * width)


def _pointwise(bench: Bench) -> Iterator[Row]:
    pair = _parameter(TOKENS, 4096), _parameter(TOKENS, 4096)
    for name in ("silu", "gelu"):
        stock = functools.partial(lambda activation, a, b: activation(a) * b, getattr(functional, name))
        yield _row(bench, f"{name}_and_mul", stock, getattr(fused, f"{name}_and_mul"), pair, 8 * pair[0].nbytes)
    heads = [_parameter(4, TOKENS // 4, count, 128).transpose(1, 2) for count in (64, 8)]
    cos, sin = _parameter(2, 1, TOKENS // 4, 128).detach()
    sides = (
        lambda *heads: [x * cos + rotate_half(x) * sin for x in heads],
        lambda q, k: fused.rotary_embedding(q, k, cos, sin),
    )
    yield _row(bench, "rotary_embedding", *sides, heads, 4 * sum(x.nbytes for x in heads))


def _losses(bench: Bench, tokens: int, width: int, vocab_size: int) -> Iterator[Row]:
    target = torch.randint(vocab_size, (tokens,), device=accelerator())

    def stock(logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), target)

    logits, ours = _parameter(tokens, vocab_size), functools.partial(fused.cross_entropy, target=target)
    yield _row(bench, f"cross_entropy {tokens} x {vocab_size}", stock, ours, [logits], 3 * logits.nbytes)
    yield _row(
        bench,
        f"linear_cross_entropy {tokens} x {width} x {vocab_size}",
        lambda x, weight: stock(functional.linear(x, weight)),
        functools.partial(fused.linear_cross_entropy, target=target),
        [_parameter(tokens, width), _parameter(vocab_size, width, scale=width**-0.5)],
    )


def layers(bench: Bench) -> Iterator[Row]:
    yield from _norms(bench)
    yield from _pointwise(bench)
    for sizes in ((8192, 768, 50257), (8192, 2048, 32000), (1024, 2048, 151936), (4096, 4096, 128256)):
        yield from _losses(bench, *sizes)
