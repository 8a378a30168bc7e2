"""The Python executor: replays plans on any platform, and is the reference for the native one."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tritops.runtime.dtypes import RESULT_BY_CODE
from tritops.runtime.planning.builder import number_bits
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.plan import ADDRESS, CONSTANT, RANDOM, TABLE, Integer, Plan, Slots, Table
from tritops.runtime.planning.signature import Call
from tritops.runtime.planning.target import CACHE_WORDS, Target
from tritops.runtime.process.locks import fork_safe_lock
from tritops.runtime.registry import Op

# Gradients that are freed at every step come back at a few recurring sets of addresses.
COPIES_PER_TABLE = 4

_lock = fork_safe_lock()


@dataclass
class Entry:
    """A cached plan, and each table's recent copies on the device, keyed by stream and by the words that vary.

    A copy is never written again and is used on one stream only, so the allocator's stream order makes it safe to drop.
    """

    plan: Plan
    weight: int
    copies: dict[int, dict[tuple[int, bytes], torch.Tensor]] = field(default_factory=dict)


class Executor:
    def __init__(self, target: Target) -> None:
        self._families, self._platform = Families(target), target.platform
        self._young: dict[tuple[object, ...], Entry] = {}
        self._old: dict[tuple[object, ...], Entry] = {}
        self._weight = 0

    def lookup(self, op: Op, call: Call) -> Entry:
        """Plans that go unused for a whole generation are dropped, which bounds memory."""
        key = (op, *call.words)
        if (entry := self._young.get(key)) is None:
            if (entry := self._old.get(key)) is None:
                plan = self._families.find(op, call.words).plan
                entry = Entry(plan, plan.weight + len(key) + sum(sum(table.runs) for table in plan.tables) // 2)
            with _lock:
                if self._weight > CACHE_WORDS:
                    self._old, self._young, self._weight = self._young, {}, 0
                self._young[key] = entry
                self._weight += entry.weight
        return entry

    def can_capture(self, plan: Plan) -> bool:
        """Python cannot reach the state from which a captured graph draws PyTorch's random numbers."""
        platform = self._platform
        return not (plan.tables and not platform.keeps_tables) and not (plan.random and platform.matched_streams)

    def run(self, entry: Entry, call: Call) -> Any:
        plan, platform = entry.plan, self._platform
        tensors, device = call.tensors, torch.device(platform.device_type, call.device)
        if plan.bumps:
            torch.autograd.graph.increment_version([tensors[register] for register in plan.bumps])
        with platform.guard(call.device):
            for dtype, shape, strides, base, offset in plan.allocations:
                if base < 0:
                    tensors.append(torch.empty_strided(shape, strides, dtype=RESULT_BY_CODE[dtype], device=device))
                else:
                    view = torch.empty(0, dtype=RESULT_BY_CODE[dtype], device=device)
                    tensors.append(view.set_(tensors[base].untyped_storage(), offset, shape, strides))
                call.addresses.append(tensors[-1].data_ptr())
            stream = platform.stream(call.device)
            random = self._draw(call, device, plan.random) if plan.random else ()
            tables = [self._place(entry, index, call, stream) for index in range(len(plan.tables))]
            for variant, programs, slots in plan.launches:
                platform.launch(variant, call.device, programs, _evaluate(slots, call, tables, random), stream)
        results = [_result(result, tensors) for result in plan.results]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _place(self, entry: Entry, index: int, call: Call, stream: int) -> int:
        """The device address of a table that holds this call's words."""
        table = entry.plan.tables[index]
        words = _evaluate(table.slots, call, (), ())
        if self._platform.capturing():
            return self._platform.keep(_fixed_part(table) + words, call.device)
        with _lock:
            copies = entry.copies.setdefault(index, {})
            copy = copies.pop((stream, words), None)
        if copy is None:
            copy = self._platform.upload(_fixed_part(table) + words, call.device)
        with _lock:
            copies[stream, words] = copy
            if len(copies) > COPIES_PER_TABLE:
                del copies[next(iter(copies))]
        call.tensors.append(copy)  # Another thread may evict it before our launch is queued.
        return copy.data_ptr()

    def _draw(self, call: Call, device: torch.device, increment: int) -> tuple[int, int, int, int]:
        """Take a range of Philox offsets from the generator, or have it draw a seed if its state is not known."""
        default = self._platform.generator(call.device)
        if default is None or self._platform.capturing():
            call.tensors.append(torch.empty((), dtype=torch.int64, device=device).random_(generator=call.generator))
            return 0, 0, call.tensors[-1].data_ptr(), 0
        generator = call.generator or default
        with _lock:
            offset = generator.get_offset()
            generator.set_offset(offset + increment)
        return _signed(generator.initial_seed()), _signed(offset), 0, 0


def _result(
    result: int | list[int] | Integer, tensors: Sequence[torch.Tensor]
) -> torch.Tensor | list[torch.Tensor] | int | None:
    if isinstance(result, int):
        return tensors[result] if result >= 0 else None
    return result.value if isinstance(result, Integer) else [tensors[register] for register in result]


def _fixed_part(table: Table) -> bytes:
    runs = np.repeat(np.arange(len(table.runs), dtype=np.int32), table.runs).tobytes()
    return array("q", table.data).tobytes() + runs + bytes(-len(runs) % 8)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _evaluate(slots: Slots, call: Call, tables: Sequence[int], random: Sequence[int]) -> bytes:
    words, parts = array("q"), iter(slots)
    for kind, index, value in zip(parts, parts, parts):
        if kind == ADDRESS:
            words.append(call.addresses[index] + value)
        elif kind == CONSTANT:
            words.append(value)
        elif kind == TABLE:
            words.append(tables[index] + value)
        elif kind == RANDOM:
            words.append(random[index])
        else:
            words.append(number_bits(kind, 1 - call.numbers[index] if value else call.numbers[index]))
    return words.tobytes()
