"""Which calls of an op to hand back on a device, from how the tuner's calls did against the vendor's kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritops.runtime.process import settings

WINS, TIES, LOSES, WRONG = OUTCOMES = "wins", "ties", "loses", "wrong"
SMALL = 1 << 16  # Up to this many elements a call takes the host's time, so it stands for all smaller ones.
LARGE = 1 << 25  # From this many it fills any device, so it stands for all larger ones.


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


_TYPES = dict(zip(Measurement._fields, (str, str, str, str, str, int, str, list)))


def damaged_field(entry: Any) -> str | None:
    """The first field of a stored measurement that is missing, unknown or impossible."""
    fields = entry if isinstance(entry, dict) else {}
    for name in (*_TYPES, *fields):
        if name not in _TYPES or type(fields.get(name)) is not _TYPES[name]:
            return name
    possible = {
        "elements": entry["elements"] >= 0,
        "outcome": entry["outcome"] in OUTCOMES,
        "reasons": all(isinstance(reason, str) for reason in entry["reasons"]),
    }
    return next((name for name, holds in possible.items() if not holds), None)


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
    if span.least == span.most:
        return f"{span.most:,} elements"
    return f"{span.least:,} to {span.most:,} elements" if span.least else f"up to {span.most:,} elements"


def rule_from(measurements: Sequence[Measurement], needs_proof: bool) -> Rule:
    """A size counts as the worst of its calls.

    An op that `needs_proof` is served between two sizes only if it wins at both. Any other is served wherever it does
    not lose at the size that is nearest by ratio.
    """
    if any(each.outcome == WRONG for each in measurements):
        return Rule((), frozenset(), is_wrong=True)
    confirmed = {reason for each in measurements if each.outcome != WINS for reason in each.reasons}
    lifted = frozenset(reason for each in measurements if each.elements >= LARGE for reason in each.reasons) - confirmed
    reached = [each for each in measurements if lifted.issuperset(each.reasons)]
    if not reached:
        return Rule(() if needs_proof else (Span(0, None),), lifted)
    bad = {each.elements for each in reached if each.outcome == LOSES or (needs_proof and each.outcome == TIES)}
    sizes, spans = sorted({each.elements for each in reached}), []
    for is_bad, run in itertools.groupby(sizes, bad.__contains__):
        if not is_bad:
            good = list(run)
            spans.append(_widened(good[0], good[-1], sizes, needs_proof))
    return Rule(tuple(spans), lifted)


def _widened(least: int, most: int, sizes: Sequence[int], needs_proof: bool) -> Span:
    """The span of some neighbouring good sizes, with the unmeasured ones that they stand for."""
    below = max((size for size in sizes if size < least), default=None)
    above = min((size for size in sizes if size > most), default=None)
    if needs_proof:
        return Span(0 if below is None and least <= SMALL else least, None if above is None and most >= LARGE else most)
    return Span(
        0 if below is None else math.isqrt(below * least) + 1, None if above is None else math.isqrt(most * above)
    )
