"""What Triton's compiler makes of tuples, where its interpreter would not show a fault."""

import re
import sys
from typing import NamedTuple

import pytest
import triton
import triton.language as tl

from tests.fusion import test_fuse
from tests.support import plan_for
from tritops import backends
from tritops.runtime import triton_private
from tritops.runtime.compilation.variants import const, variant_of, word
from tritops.runtime.triton_private import JITFunction

NVIDIA = backends.choose("nvidia")


class Strides(NamedTuple):
    rows: tl.tuple
    columns: tl.tuple


class Swapped(NamedTuple):
    columns: tl.tuple
    rows: tl.tuple


@triton.jit
def stride_down(strides):
    stride = tl.full((), 0, tl.int32)
    if len(strides.rows) > 0:
        stride = strides.rows[0]
    return stride


@triton.jit
def two_strides(target, first, second):
    tl.store(target, stride_down(first))
    tl.store(target + 1, stride_down(second))


@pytest.mark.parametrize("kind", [Strides, Swapped])
def test_tuples_with_the_same_leaves_do_not_share_a_functions_code(kind):
    """Only the first has a row stride, so the kernel must never read the second's integer."""
    stride = word("i32", 1)
    parameters = word("*i32", 4), Strides((stride,), ()), kind(rows=(), columns=(stride,))
    ir = triton_private.inlined_ir(variant_of(const(two_strides), parameters, 1, 1))
    first, second = re.findall(r"(%\w+): i32", ir)
    assert ir.count(first) == 2 and ir.count(second) == 1


def test_every_fused_kernel_of_the_large_calls_passes_the_front_end():
    for call in test_fuse.large_calls(None):
        launches = plan_for(NVIDIA, NVIDIA.typical, *call).launches
        assert launches and all("tt.store" in triton_private.front_end(launch.variant) for launch in launches)


def test_no_function_fails_to_hash_after_those_that_it_calls():
    """Triton compares the globals that both use, if it has hashed the callee already. NaN differs from itself."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tritops.")]
    functions = {id(x): x for module in modules for x in vars(module).values() if isinstance(x, JITFunction)}
    hashes = [*map(triton_private.source_hash, functions.values())]
    for function, expected in zip(functions.values(), hashes):
        function.hash = None
        assert triton_private.source_hash(function) == expected
