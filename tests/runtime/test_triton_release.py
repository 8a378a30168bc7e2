"""What differs between releases of Triton. `make test-stacks` runs these, and the rest, on the oldest ones."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.compiler import code_generator

from tests.support import run_python
from tritops.runtime import triton_private
from tritops.runtime.compilation.variants import const, variant_of, word


class Span(NamedTuple):
    data: tl.tensor
    START: tl.constexpr
    END: tl.constexpr


@triton.jit
def fill(span: Span):
    tl.store(span.data + tl.arange(span.START, span.END), 0)


@triton.jit
def fill_all(spans: tl.tuple):
    for k in tl.static_range(len(spans)):
        fill(spans[k])


def test_each_constant_in_a_nested_tuple_keeps_its_value():
    spans = tuple(Span(word("*i32", 4), const(start), const(end)) for start, end in ((8, 16), (32, 64)))
    parse, code = code_generator.str_to_ty, triton_private.inlined_ir(variant_of(const(fill_all), (spans,), 1, 1))
    assert "end = 16 : i32, start = 8 : i32" in code and "end = 64 : i32, start = 32 : i32" in code
    assert code_generator.str_to_ty is parse


def test_an_old_triton_is_refused_with_the_release_that_is_needed():
    program = """
        import sys, torch, triton, tritops, tritops.cli
        triton.__version__ = "3.3.1+git0a1b"
        for attempt in tritops.enable, tritops.enable, lambda: tritops.optim:
            try:
                attempt()
            except RuntimeError as error:
                print(error)
        assert (torch.ones(2, device=DEVICE) + 1).tolist() == [2, 2] and not tritops.stats()
        try:
            sys.argv = ["tritops", "info"]
            tritops.cli.main()
        except SystemExit as exit:
            print("status", exit.code)
    """
    output = run_python(program)
    assert output.count("needs Triton 3.4 or later, and this is 3.3.1+git0a1b") == 4 and "status 2" in output
