"""Finds the source of our Triton functions quickly. Python's tokenizer would take a third of the first `enable()`."""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
from pathlib import Path
from types import FunctionType

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def source_lines(function: FunctionType) -> tuple[list[str], int]:
    """As `inspect.getsourcelines`. Our files are formatted, so a function ends where its indentation does."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if not (code.co_filename.startswith(_PACKAGE) and lines) or hasattr(function, "__wrapped__"):
        return inspect.getsourcelines(function)
    margin = _indent(lines[0])
    body = 1 + next(k for k, line in enumerate(lines) if line.startswith("def ", margin))

    def belongs(line: str) -> bool:
        return line.isspace() or _indent(line) > margin or line.startswith(")", margin)

    found = [*lines[:body], *itertools.takewhile(belongs, lines[body:])]
    while found[-1].isspace():
        found.pop()
    return found, code.co_firstlineno
