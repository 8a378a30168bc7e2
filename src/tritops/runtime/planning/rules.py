"""Which calls of an op to hand back on a device, from how the tuner's calls did against the vendor's kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton

from tritops.runtime.process import settings

WINS, TIES, LOSES, WRONG = OUTCOMES = "wins", "ties", "loses", "wrong"


@functools.cache
def current_stack() -> str:
    """A change to any of these changes one side's speed."""
    return f"tritops {settings.version()}, torch {torch.__version__}, Triton {triton.__version__}"


class Measurement(NamedTuple):
    backend: str
    device: str
    stack: str
    op: str
    call: str  # Its dtype and shape.
    elements: int  # In all of its tensor arguments.
    outcome: str
    reasons: list[str]  # Those of the built-in rules that would have handed it back.

    @property
    def is_valid(self) -> bool:
        is_typed = all(map(isinstance, self, (str, str, str, str, str, int, str, list)))
        return is_typed and self.outcome in OUTCOMES and self.elements >= 0 and all(map(_is_text, self.reasons))


def _is_text(value: object) -> bool:
    return isinstance(value, str)


class Span(NamedTuple):
    """Numbers of elements, with both ends included."""

    least: int
    most: int | None


class Rule(NamedTuple):
    served: tuple[Span, ...]
    lifted: frozenset[str]  # The built-in rules that do not hold here, by their reasons.
    is_wrong: bool = False

    @property
    def serves_every_size(self) -> bool:
        return self.served == (Span(0, None),)

    def serves(self, sizes: Iterable[int]) -> bool:
        """Each comparison becomes a guard of a generic plan, so a rule that serves every size makes none."""
        if self.serves_every_size:
            return True
        elements = sum(sizes)
        return any(elements >= least and (most is None or elements <= most) for least, most in self.served)

    def __str__(self) -> str:
        if not self.served:
            return "none, since a result was wrong" if self.is_wrong else "none"
        return " and ".join(map(_in_words, self.served))


def _in_words(span: Span) -> str:
    if span.most is None:
        return f"{span.least:,} elements or more" if span.least else "all"
    return f"{span.least:,} to {span.most:,} elements" if span.least else f"up to {span.most:,} elements"


def rule_from(measurements: Sequence[Measurement], needs_proof: bool) -> Rule:
    """A size counts as the worst of its calls, and the smallest and largest sizes stand for all beyond them.

    An op that `needs_proof` is served between two sizes only if it wins at both. Any other is served wherever it does
    not lose at the nearer one.
    """
    if any(each.outcome == WRONG for each in measurements):
        return Rule((), frozenset(), is_wrong=True)
    confirmed = {reason for each in measurements if each.outcome != WINS for reason in each.reasons}
    lifted = frozenset(reason for each in measurements for reason in each.reasons) - confirmed
    reached = [each for each in measurements if lifted.issuperset(each.reasons)]
    if not reached:
        return Rule(() if needs_proof else (Span(0, None),), lifted)
    bad = {each.elements for each in reached if each.outcome == LOSES or (needs_proof and each.outcome == TIES)}
    sizes, spans = sorted({each.elements for each in reached}), []
    for is_bad, run in itertools.groupby(range(len(sizes)), lambda at: sizes[at] in bad):
        if is_bad:
            continue
        first, *_, last = [*run] * 2
        least, most = sizes[first], sizes[last]
        if not needs_proof:
            least = math.isqrt(sizes[first - 1] * least) + 1
            most = math.isqrt(most * sizes[(last + 1) % len(sizes)])
        spans.append(Span(least if first else 0, most if last + 1 < len(sizes) else None))
    return Rule(tuple(spans), lifted)
