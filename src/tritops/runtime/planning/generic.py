"""Generic plans: one plan for all the sizes on which a planner takes the same path.

Signatures that differ only in sizes, strides and integer arguments are a family. The first is planned exactly.
From the second on, the words that have been seen to vary are traced, and each trace joins the family's decision tree.
generic.h walks the same tree natively.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.sizes import OPERATIONS, REGISTER_RANGE, Instruction, Integral, Opcode, Size, Trace

MAX_PLANS = 256  # In one family.
MAX_BRANCHES = 32  # From one guard. More mean that it pins a size, so that tracing further values is wasted.
MAX_WIDENINGS = 4  # Each one drops the family's plans, so after these all of its sizes are traced.
MAX_FAILURES = 4


@dataclass(frozen=True, slots=True)
class Computed:
    """Stands in a plan for the value of a register."""

    register: int


@dataclass(eq=False)
class GenericPlan:
    instructions: Sequence[Instruction]
    template: Plan
    # The plan that goes on when the guard at a position finds another value. Up to there it has the same instructions.
    branches: dict[int, dict[int, GenericPlan]] = field(default_factory=dict)
    flat: array[int] | None = None

    def instantiate(self, registers: Sequence[int]) -> Plan:
        return self.template.map(lambda word: registers[word.register] if type(word) is Computed else word)


def trace(plan_for: Callable[[Sequence[int]], Plan], signature: Sequence[int], varying: Sequence[int]) -> GenericPlan:
    recording, words = Trace(), list(signature)

    def template_word(word: Integral) -> int | Computed:
        word = recording.simplest(word)
        return Computed(word.register) if type(word) is Size else word

    try:
        for position in varying:
            words[position] = recording.input(position, signature[position])
        return GenericPlan(recording.instructions, plan_for(words).map(template_word))
    finally:
        recording.close()


class Match(NamedTuple):
    """Where a signature's way through a tree ends. The registers stop short of the first instruction that failed."""

    plan: GenericPlan
    registers: list[int]

    @property
    def accepted(self) -> bool:
        return len(self.registers) == len(self.plan.instructions)

    @property
    def can_branch(self) -> bool:
        """An overflow is no guard, so no other plan can take over from it."""
        position = len(self.registers)
        is_guard = self.plan.instructions[position].opcode is Opcode.GUARD
        return is_guard and len(self.plan.branches.get(position, ())) < MAX_BRANCHES


def match(plan: GenericPlan, signature: Sequence[int]) -> Match:
    registers: list[int] = []
    while len(registers) < len(plan.instructions):
        opcode, left, value = plan.instructions[len(registers)]
        if opcode is Opcode.INPUT:
            value = signature[value]
        elif opcode is Opcode.GUARD:
            if registers[left] != value:
                if (branch := plan.branches.get(len(registers), {}).get(registers[left])) is None:
                    break
                plan = branch
        elif opcode is not Opcode.CONSTANT:
            try:
                value = OPERATIONS[opcode](registers[left], registers[value])
            except ArithmeticError:
                break
        if value not in REGISTER_RANGE:
            break
        registers.append(value)
    return Match(plan, registers)


@dataclass(eq=False)
class Family:
    example: Sequence[int]
    fixed: Sequence[int]  # The positions of the sizes that have never differed from the example's.
    varying: Sequence[int] = ()
    widenings: int = 0
    failures: int = 0
    plans: list[GenericPlan] = field(default_factory=list)  # The root is first.

    def widened_for(self, signature: Sequence[int]) -> Family:
        """This family, or a new one in which more sizes vary."""
        fixed = [position for position in self.fixed if signature[position] == self.example[position]]
        if len(fixed) == len(self.fixed):
            return self
        fixed = fixed if self.widenings < MAX_WIDENINGS else []
        return Family(self.example, fixed, sorted({*self.varying, *self.fixed} - {*fixed}), self.widenings + 1)

    def match(self, signature: Sequence[int]) -> Match | None:
        return match(self.plans[0], signature) if self.plans else None

    def can_grow(self, missed: Match | None) -> bool:
        has_room = len(self.plans) < MAX_PLANS and self.failures < MAX_FAILURES
        return bool(self.varying) and has_room and (missed is None or missed.can_branch)

    def add(self, new: GenericPlan, signature: Sequence[int]) -> bool:
        """A planner is deterministic, so the new trace follows an old one up to the guard that `signature` failed."""
        if missed := self.match(signature):
            if missed.accepted or not missed.can_branch:
                return False
            position, old = len(missed.registers), missed.plan.instructions
            found = missed.registers[old[position].left]
            if new.instructions[: position + 1] != [*old[:position], old[position]._replace(right=found)]:
                return False
            missed.plan.branches.setdefault(position, {})[found] = new
        self.plans.append(new)
        return True

    def flatten(self, plan_words: Callable[[Plan], Sequence[Any]]) -> array[int]:
        """The family as `Family::Family` in generic.h reads it."""
        plans = {plan: index for index, plan in enumerate(self.plans)}
        fixed = [word for position in self.fixed for word in (position, self.example[position])]
        words = array("q", [len(fixed), *fixed, len(plans)])
        for plan in plans:
            plan.flat = plan.flat or array("q", _flat_words(plan, plan_words(plan.template)))
            branches = [
                word
                for position, by_value in list(plan.branches.items())
                for value, branch in list(by_value.items())
                if branch in plans
                for word in (position, value, plans[branch])
            ]
            words += plan.flat
            words.extend([len(branches), *branches])
        return words


def _flat_words(plan: GenericPlan, template: Sequence[Any]) -> Iterator[int]:
    computed = [part for at, word in enumerate(template) if type(word) is Computed for part in (at, word.register)]
    instructions = [part for instruction in plan.instructions for part in instruction]
    for words in instructions, [0 if type(word) is Computed else word for word in template], computed:
        yield len(words)
        yield from words
