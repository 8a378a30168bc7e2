"""Rules for the source of kernels, which no linter has."""

import ast
import gc
import inspect
import textwrap
from pathlib import Path

import pytest

import tritops
from tritops.runtime.compilation.sources import source_lines
from tritops.runtime.triton_private import JITFunction

ROOT = Path(tritops.__file__).parent
FILES = [str(path.relative_to(ROOT)) for part in ("engines", "ops", "backends") for path in (ROOT / part).rglob("*.py")]


def compiled_functions(file):
    functions = [node for node in ast.walk(ast.parse((ROOT / file).read_text())) if isinstance(node, ast.FunctionDef)]
    marks = "triton.jit", "kernel", "formula"
    return [each for each in functions if any(ast.unparse(mark).startswith(marks) for mark in each.decorator_list)]


def picks_by_number(node):
    """The first or the last of like things may be picked so, and a tile's side."""
    if not isinstance(node, ast.Subscript) or getattr(node.value, "attr", None) == "shape":
        return False
    return isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, int) and node.slice.value > 0


@pytest.mark.parametrize("file", sorted(FILES))
def test_no_kernel_picks_a_field_by_number(file):
    picks = [node for function in compiled_functions(file) for node in ast.walk(function) if picks_by_number(node)]
    assert not [f"{node.lineno}: {ast.unparse(node)}" for node in picks]


def test_ops_hold_no_kernels():
    assert not [file for file in FILES if file.startswith("ops") and "\n@kernel" in (ROOT / file).read_text()]


def test_triton_has_the_whole_source_of_each_of_our_functions():
    tritops.list_ops()
    ours = [x for x in gc.get_objects() if type(x) is JITFunction and x.fn.__code__.co_filename.startswith(str(ROOT))]
    assert len(ours) > 500 and inspect.getmodule(JITFunction).inspect is inspect
    for each in ours:
        lines, first = inspect.getsourcelines(each.fn)
        assert source_lines(each.fn) == (lines, first)
        assert textwrap.dedent("".join(lines)).endswith(each.src)
