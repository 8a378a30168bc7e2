"""Allocates and copies tensors of any dtypes and layouts together, as a device graph's arguments and results need.

A span is the memory from a tensor's first element to its last. A pack is one tensor of bytes that holds several spans.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.layout import ceil_div
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.signature import span_bytes
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import custom_op

Span: TypeAlias = Any  # A vector of bytes, a planner's or PyTorch's.

CACHE_LINE = 128  # Bytes. Each span in a pack starts at a multiple.
WORD = torch.int32  # The list engine moves four-byte elements at the full bandwidth.
MISMATCH = "the spans of the targets and of the sources differ"


def pack_offsets(sizes: Iterable[int]) -> list[int]:
    """Where spans of so many bytes start in a pack, followed by its size."""
    return [0, *itertools.accumulate(ceil_div(size, CACHE_LINE) * CACHE_LINE for size in sizes)]


def _unpacked(spans: list[Span], others: Sequence[Span]) -> list[Span]:
    """If there are fewer spans than others, the last one is a pack of the rest."""
    if not 0 < len(spans) < len(others):
        return spans
    *loose, pack = spans
    sizes = [x.shape[0] for x in others[len(loose) :]]
    *offsets, total = pack_offsets(sizes)
    return loose + [pack.narrow(0, *each) for each in zip(offsets, sizes) if total == pack.shape[0]]


def _pairs(targets: list[Span], sources: list[Span], check: Callable[[bool, str], None]) -> list[tuple[Span, Span]]:
    targets, sources = _unpacked(targets, sources), _unpacked(sources, targets)
    check([x.shape[0] for x in targets] == [x.shape[0] for x in sources], MISMATCH)
    return [*zip(targets, sources)]


def bytes_of(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((span_bytes(x) // x.itemsize,), (1,)).view(torch.uint8)


def _copy_in_torch(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    def check(holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(message)

    for target, source in _pairs([*map(bytes_of, targets)], [*map(bytes_of, sources)], check):
        target.copy_(source)


def _span(x: Tensor) -> Tensor:
    return Tensor(torch.uint8, (x.extent * x.dtype.itemsize,), (1,), x.register, x.aligned)


def _in_words(x: Tensor) -> Tensor:
    return Tensor(WORD, (x.numel // WORD.itemsize,), (1,), x.register, offset=x.offset // WORD.itemsize)


@custom_op("copy_spans(Tensor(a!)[] targets, Tensor[] sources) -> ()", _copy_in_torch)
def copy_spans(plan: Builder, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Either list may end in a pack. It takes one launch, and a second for spans that are not of whole words."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {WORD: [], torch.uint8: []}
    for target, source in _pairs([*map(_span, targets)], [*map(_span, sources)], require):
        if target.aligned and source.aligned and target.numel % WORD.itemsize == 0:
            target, source = _in_words(target), _in_words(source)
        by_dtype[target.dtype].append((target, source))
    for dtype, pairs in by_dtype.items():
        if pairs:
            written, read = map(list, zip(*pairs))
            multi_tensor.apply(plan, pointwise.typed(pointwise.identity, 1, dtype), [written], [read])
    plan.bump(targets)


def _empty_in_torch(models: list[torch.Tensor], loose: int) -> list[torch.Tensor]:
    results = [x.new_empty_strided(x.shape, x.stride()) for x in models[:loose]]
    size = pack_offsets(map(span_bytes, models[loose:]))[-1]
    return results + [x.new_empty(size, dtype=torch.uint8) for x in models[loose:][:1]]


@custom_op("empty_spans(Tensor[] models, int loose) -> Tensor[]", _empty_in_torch)
def empty_spans(plan: Builder, models: list[Tensor], loose: int) -> list[Tensor]:
    """Tensors with the very strides of the first `loose` models, and then a pack for the rest, if there are any."""
    results = [plan.empty(x.shape, x.dtype, x.strides) for x in models[: int(loose)]]
    if rest := [_span(x).numel for x in models[int(loose) :]]:
        results.append(plan.empty(pack_offsets(rest)[-1:], torch.uint8))
    return results
