"""Every import of Triton's private API. tests/test_private_api.py says which one a release has moved."""

from __future__ import annotations

import os
import threading
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter as stock_interpreter
from triton.runtime.jit import JITFunction

from tritops.runtime.variants import Const, Variant, Word

__all__ = ["GPUTarget", "JITFunction", "stock_interpreter"]

# The interpreter swaps out `triton.language` while it runs, so it excludes itself and the compiler.
language_lock = threading.RLock()
os.register_at_fork(
    before=language_lock.acquire, after_in_parent=language_lock.release, after_in_child=language_lock.release
)


def current_target() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def current_stream(index: int) -> int:
    return triton.runtime.driver.active.get_current_stream(index)


def parse_type(name: str) -> tl.dtype:
    return tl.str_to_ty(name, None)


def _types(node: Any) -> Any:
    return "constexpr" if type(node) is Const else node.type if type(node) is Word else tuple(map(_types, node))


def compile_variant(variant: Variant, target: GPUTarget) -> Any:
    """Compile for any target, present or not. Only the variant's own hints specialise the code."""
    leaves = list(variant.leaves())
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, _types(variant.parameters))),
        {path: leaf.value for path, leaf in leaves if isinstance(leaf, Const)},
        {
            path: [["tt.divisibility", leaf.divisor]]
            for path, leaf in leaves
            if isinstance(leaf, Word) and leaf.divisor > 1
        },
    )
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_reflect_ftz": False,  # PyTorch keeps subnormal numbers, which libdevice would flush to zero.
        "debug": True,  # Keeps `tl.device_assert`, which stops at a bad index as PyTorch's kernels do...
        "sanitize_overflow": False,  # ...without the checks on integer arithmetic that it would bring.
    }
    with language_lock:
        return triton.compile(source, target=target, options=options)
