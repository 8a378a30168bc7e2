"""A Plan: what to allocate and launch for one signature, as plain data that any executor can replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritops.runtime.compilation.variants import Variant

# A slot says how to get one 8-byte word of a kernel's arguments or of a table. It is three integers: one of these
# kinds, an index and a value. Sequences of slots are kept flat.
CONSTANT = 0  # The value itself.
ADDRESS = 1  # The address of tensor register `index`, plus `value` bytes.
TABLE = 2  # The address of table `index`, plus `value` bytes.
INT64 = 3  # Number `index`, truncated towards zero.
FLOAT32 = 4  # Number `index`. With `value` set, one minus it, subtracted before rounding.
FLOAT64 = 5
RANDOM = 6  # Word `index` of the call's random state. See `Builder.random_state`.

Slots = Sequence[int]


class Allocation(NamedTuple):
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base: int = -1  # A register whose storage this tensor shares, or -1 for memory of its own.
    offset: int = 0


class Table(NamedTuple):
    """Words that a kernel reads from device memory: fixed data, the runs, then slots that each call evaluates."""

    data: Sequence[int]
    slots: Slots
    runs: Sequence[int] = ()  # Run k is so many int32 copies of k. The last word is filled up with zero.


class Launch(NamedTuple):
    variant: Variant
    programs: int
    slots: Slots


class Integer(NamedTuple):
    """A result that is no tensor."""

    value: int


REGISTER, LIST, INTEGER = range(3)  # The kinds of result in a flat plan.


class Plan(NamedTuple):
    counter: int
    served: bool = False
    random: int = 0  # How far the generator's offset advances, if the plan draws random numbers.
    allocations: Sequence[Allocation] = ()
    tables: Sequence[Table] = ()
    launches: Sequence[Launch] = ()
    results: Sequence[int | list[int] | Integer] = ()  # A register, -1 for None, or a list of registers.
    bumps: Sequence[int] = ()  # Registers whose version counters advance.
    origin: str = "generic"  # Or the backend whose specialist made the plan.
    rewrites: bool = False  # It is not served, but the op is called again with other arguments.

    @property
    def weight(self) -> int:
        """Roughly the words that the plan holds, for bounding a cache."""
        tables = sum(len(table.data) + len(table.slots) + len(table.runs) for table in self.tables)
        return 64 + 8 * len(self.allocations) + tables + sum(len(launch.slots) for launch in self.launches)

    def map(self, convert: Callable[[Any], Any]) -> Plan:
        """The same plan with `convert` applied to every integer that can depend on a size."""

        def each(words: Sequence[int]) -> tuple[int, ...]:
            return tuple(map(convert, words))

        return self._replace(
            random=convert(self.random),
            allocations=[
                Allocation(dtype, each(shape), each(strides), base, convert(offset))
                for dtype, shape, strides, base, offset in self.allocations
            ],
            tables=[Table(*map(each, table)) for table in self.tables],
            launches=[Launch(variant, convert(programs), each(slots)) for variant, programs, slots in self.launches],
            results=[Integer(*each(result)) if isinstance(result, Integer) else result for result in self.results],
        )

    def flatten(self, kernels: Sequence[int]) -> list[int]:
        """The plan as `Plan::Plan` in plan.h reads it, given the address of each launch's `Kernel`."""
        words = [self.counter, self.served, self.rewrites, self.random, len(self.allocations)]
        for dtype, shape, strides, base, offset in self.allocations:
            words += (dtype, base, offset, len(shape), *shape, len(strides), *strides)
        words.append(len(self.tables))
        for data, slots, runs in self.tables:
            words += (len(data), *data, len(slots), *slots, len(runs), *runs)
        words.append(len(self.launches))
        for launch, kernel in zip(self.launches, kernels):
            words += (launch.variant.id, launch.programs, kernel, len(launch.slots), *launch.slots)
        words.append(len(self.results))
        for result in self.results:
            if isinstance(result, int):
                words += (REGISTER, 1, result)
            else:
                words += (INTEGER if isinstance(result, Integer) else LIST, len(result), *result)
        words += (len(self.bumps), *self.bumps)
        return words
