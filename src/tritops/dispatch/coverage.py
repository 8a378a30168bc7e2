"""Which ops are on by default on a backend: those known to be no slower than the vendor's."""

from __future__ import annotations

from typing import NamedTuple

from tritops.dispatch import selection
from tritops.ops.hand_back_rules import OFF_UNLESS_NAMED
from tritops.runtime.backend import RANDOM_VALUES
from tritops.runtime.compilation.tuning import Tuning
from tritops.runtime.execution.platform import Platform
from tritops.runtime.registry import Op

UNMEASURED = "so most ops are off unless they are named; `tritops tune` measures them"


class Coverage(NamedTuple):
    off: frozenset[str]  # These are not installed.
    needs_proof: frozenset[str]  # These are served only where a measurement on the device says so.


def _is_list_op(op: Op) -> bool:
    return op.name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and "List[Tensor]" in op.types


def is_cautious(platform: Platform) -> bool:
    """Whether the built-in rules were measured on another vendor's device. A rehearsal is not about speed."""
    return not (platform.backend.measured_on or platform.backend.everything or platform.rehearsing)


def coverage(platform: Platform, tuning: Tuning, everything: bool = False, named: bool = False) -> Coverage:
    """A list in one launch is a safe bet on any chip. Other random numbers change a seeded program, so they must be
    asked for, and where PyTorch's can be matched even `everything` leaves the few ops that cannot match to PyTorch."""
    backend, needs_proof = platform.backend, set[str]()
    if not (everything or backend.everything):
        needs_proof.update(backend.left_to_vendor)
        if not (named or platform.rehearsing):
            needs_proof.update(OFF_UNLESS_NAMED)
        if is_cautious(platform) and not named:
            in_one_launch = backend.typical.pointer_tables
            needs_proof.update(op.name for op in selection.aten_ops() if not (in_one_launch and _is_list_op(op)))
    # No timing of a steady call shows that compiling a random op which runs once costs more than it saves.
    proven = tuning.ops_that_win(backend.name) - RANDOM_VALUES.intersection(backend.left_to_vendor)
    asked = named or (everything and not platform.matched_streams)
    off = (needs_proof - proven).union(() if asked else platform.unmatched_streams)
    return Coverage(frozenset(off), frozenset(needs_proof))
