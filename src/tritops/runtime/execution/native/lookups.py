"""The Python end of lookups.h, which checks many attributes and items with no Python for each."""

from __future__ import annotations

import ctypes
import enum
import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple


class Way(enum.IntEnum):
    ENTRY = 0  # Of a dictionary, whatever methods its class has.
    ATTRIBUTE = 1
    ITEM = 2
    LENGTH = 3


class Lookup(NamedTuple):
    way: Way
    holder: object
    key: object
    expected: object  # The very object, or a length.


class Lookups:
    """It keeps their objects alive. One that expects `absent` must find nothing."""

    def __init__(self, library: ctypes.PyDLL, lookups: Sequence[Lookup], absent: object) -> None:
        self._lookups, self._words = lookups, array("q")
        for way, holder, key, expected in lookups:
            word = expected if way is Way.LENGTH else 0 if expected is absent else id(expected)
            self._words.extend((way, id(holder), id(key), word))  # type: ignore[arg-type]
        check = library.tritops_all_hold
        check.restype, check.argtypes = ctypes.c_bool, (ctypes.c_void_p, ctypes.c_int64)
        self.hold = functools.partial(check, self._words.buffer_info()[0], len(lookups))
