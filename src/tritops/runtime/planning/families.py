"""Answers a miss in an executor's cache of exact plans, from a generic plan if there is one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from tritops.runtime import counters
from tritops.runtime.compilation import background
from tritops.runtime.compilation.tuning import UNTUNED
from tritops.runtime.planning import generic
from tritops.runtime.planning.generic import Family, GenericPlan
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.signature import size_positions
from tritops.runtime.planning.target import CACHE_WORDS, Target
from tritops.runtime.process.signals import raise_if_from_handler
from tritops.runtime.registry import Op

log = logging.getLogger("tritops")


class Found(NamedTuple):
    plan: Plan
    family: Family | None = None  # Set if one of its generic plans covers the signature.


class Families:
    """The families of one target. When they outgrow their bound they are all dropped, and traced again as needed."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._families: dict[tuple[object, ...], Family] = {}
        self._weight = 0

    def find(self, op: Op, signature: Sequence[int]) -> Found:
        family = self._family(op, signature)
        match = family.match(signature)
        if match and match.accepted:
            return Found(match.plan.instantiate(match.registers), family)
        with counters.planning():
            plan = self._target.plan(op, signature)
            if not family.can_grow(match):
                return Found(plan)
            if plan.launches and background.is_running():
                self._compile_siblings(op, signature, family.varying)
            traced = self._trace(op, signature, family.varying, plan)
            if not (traced and family.add(traced, signature)):
                family.failures += 1
                return Found(plan)
            self._weight += 3 * len(traced.instructions) + traced.template.weight
            return Found(plan, family)

    def _family(self, op: Op, signature: Sequence[int]) -> Family:
        positions, masked = size_positions(op, signature), list(signature)
        for position in positions:
            masked[position] = 0
        if self._weight > CACHE_WORDS:
            self._families, self._weight = {}, 0
        if (family := self._families.get(key := (op, *masked))) is None:
            family = Family(signature, positions)
            self._weight += 64 + 3 * len(signature)
        family = self._families[key] = family.widened_for(signature)
        return family

    def _compile_siblings(self, op: Op, signature: Sequence[int], varying: Sequence[int]) -> None:
        platform, index, tuned = self._target.platform, signature[1], self._target.tuning is not UNTUNED
        if target := platform.compile_target(index):
            backend, device = platform.backend.name.lower(), platform.describe(index)
            background.submit(background.Request(op.qualified_name, signature, varying, backend, device, target, tuned))

    def _trace(self, op: Op, signature: Sequence[int], varying: Sequence[int], exact: Plan) -> GenericPlan | None:
        """A trace counts only if it gives the exact plan back, which a planner that asks for `type(size)` may not."""
        try:
            traced = generic.trace(functools.partial(self._target.plan_or_raise, op), signature, varying)
        except Exception as error:
            raise_if_from_handler(error)
            log.debug("%s: has no generic plan, %r", op.qualified_name, error)
            return None
        match = generic.match(traced, signature)
        if match.accepted and traced.instantiate(match.registers) == exact.map(int):
            return traced
        log.debug("%s: has no generic plan, its trace differs", op.qualified_name)
        return None
