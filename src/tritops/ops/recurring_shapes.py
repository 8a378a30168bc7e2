"""Tells a program with fixed shapes from one whose shapes change, where a vendor's library is slow on a new one."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from tritops.runtime.planning.specs import Shape
from tritops.runtime.process.locks import fork_safe_lock

COUNT = 3  # A program with fixed shapes has so many for one kind of call: training, evaluation and a remainder.

# They stay for the life of the process, and so does the choice that they lead to for any signature.
_first_shapes: dict[Hashable, list[Shape]] = {}
_lock = fork_safe_lock()


def first_shapes(kind: Hashable, shape: Shape) -> list[Shape]:
    """The first few shapes with which this kind of call was planned, counting this one if there is room."""
    with _lock:
        first = _first_shapes.setdefault(kind, [])
        if shape not in first and len(first) < COUNT:
            first.append(tuple(map(int, shape)))
        return first.copy()


@contextlib.contextmanager
def without_history() -> Iterator[None]:
    """Every shape is a first one again, as in a new program."""
    global _first_shapes
    before, _first_shapes = _first_shapes, {}
    try:
        yield
    finally:
        _first_shapes = before
