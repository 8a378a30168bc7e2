"""Which ops `include` and `exclude` name."""

import difflib
import fnmatch
import itertools
from collections.abc import Iterable

import tritops.ops  # noqa: F401  (importing the ops registers them)
from tritops.dispatch.leaves import COMPOSITES
from tritops.runtime import torch_private
from tritops.runtime.registry import OPS, Op, leaves

Patterns = str | Iterable[str] | None
MAX_HINTS = 4


def aten_ops() -> list[Op]:
    return [op for op in OPS.values() if op.schema.name.startswith("aten::")]


def custom_ops() -> list[Op]:
    return [op for op in OPS.values() if op.schema.name.startswith("tritops::")]


def hint(misspelt: str) -> str:
    ours = {op.name for op in aten_ops()}
    longer = sorted(name for name in ours if f"_{misspelt}_" in f"_{name}_")[:MAX_HINTS]
    if misspelt.isidentifier() and torch_private.schemas(misspelt) and not leaves(misspelt):
        perhaps = f" (perhaps {', '.join(longer)})" if longer else ""
        return f"PyTorch composes it of other ops, so name those{perhaps}, which tritops.stats() lists after a call"
    close = difflib.get_close_matches(misspelt, ours) + difflib.get_close_matches(misspelt, COMPOSITES, 1)
    nearest = dict.fromkeys(longer + close)
    return f"did you mean {', '.join(nearest)}?" if nearest else "see tritops.list_ops()"


def _matching(patterns: str | Iterable[str], names: set[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(f"ops are named by strings such as 'add', not by {pattern!r}")
        bare = pattern.strip().lower().removeprefix("aten::")
        parts = [bare, *itertools.chain(*COMPOSITES.get(bare, ()))]  # A user may have given a composite name a kernel.
        matches = {name for leaf in parts for form in (leaf, f"{leaf}_") for name in fnmatch.filter(names, form)}
        if not matches:
            raise ValueError(f"tritops has no op named {pattern!r}; {hint(bare)}")
        found |= matches
    return found


def select(include: Patterns, exclude: Patterns) -> list[Op]:
    """A name or glob covers its in-place and out forms. A composite op's name stands for the leaves that it calls."""
    ops = aten_ops()
    names = {op.name for op in ops}
    excluded = _matching(exclude or (), names)
    if "scaled_dot_product_attention" in excluded:  # It is an op of ours, and PyTorch's own goes on to two more.
        excluded |= _matching("_scaled_dot_product_*", names)
    chosen = (names if include is None else _matching(include, names)) - excluded
    return [op for op in ops if op.name in chosen]


def names(include: Patterns, backend: str = "") -> list[str]:
    """Those that every backend has, and this one's own."""
    return sorted({op.name for op in select(include, None) if op.is_reached_on(backend)})
