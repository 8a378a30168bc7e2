"""The signatures that a program whose sizes vary is likely to come to next."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tritops.runtime.planning.signature import TENSOR, size_ranges
from tritops.runtime.registry import Op

MAX_SIZES = 3  # Of one signature, that are varied in turn.
NEAR = 2  # Sizes this close move together, as a cache does with its next length.
ROUND = 64  # A multiple of this is a model's width or a padded length, so it is not expected to become odd.


class Sibling(NamedTuple):
    distance: int  # The nearest are the likeliest.
    signature: list[int]


def resized(op: Op, signature: Sequence[int], old: int, new: int, varying: Collection[int]) -> list[int]:
    """The signature with a size replaced where it may vary, and with the strides that step over it to match."""
    words = list(signature)
    for tag, positions in size_ranges(op, signature):
        rank = len(positions) // 2 if tag == TENSOR else 1
        for dim, position in enumerate(positions[:rank]):
            size = signature[position]
            if position not in varying or abs(size - old) > NEAR * (old > 4 * NEAR):
                continue
            words[position] = max(size + new - old, 0)
            span = size * signature[positions[rank + dim]] if tag == TENSOR else 0
            for stride in positions[rank:]:
                if span and stride != positions[rank + dim] and signature[stride] % span == 0:
                    words[stride] = words[stride] // size * max(words[position], 1)
    return words


def siblings(op: Op, signature: Sequence[int], varying: Collection[int]) -> Iterator[Sibling]:
    """Kernels are specialised on a size's magnitude and on the powers of two that divide it."""
    sizes = {
        signature[position]
        for tag, positions in size_ranges(op, signature)
        for position in (positions[: len(positions) // 2] if tag == TENSOR else positions)
        if position in varying and signature[position] > 1
    }
    for size in sorted(sizes, key=lambda size: (size % ROUND == 0, -size))[:MAX_SIZES]:
        is_round = size % ROUND == 0
        for doublings in 0, 1, -1, 2, -2, 3, 4:
            base = max(int(size * 2.0**doublings) // ROUND, 1) * ROUND
            scaled = max(int(size * 2.0**doublings), 2)
            for new in [base] if is_round else [scaled, scaled | 1, base, base + 2, base + 4, base + 8]:
                yield Sibling(abs(doublings) + 3 * is_round, resized(op, signature, size, new, varying))
