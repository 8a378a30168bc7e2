"""The object through which a planner writes its Plan."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritops.runtime.compilation.limits import declared_dtypes
from tritops.runtime.compilation.persistent import persistent
from tritops.runtime.compilation.tuning import UNTUNED, Config, Tunable, Tuning
from tritops.runtime.compilation.variants import Const, Parameter, const, like, variant_of, word
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL, RESULT_CODES, TRITON_NAMES, dtype_name
from tritops.runtime.errors import HandBack, require
from tritops.runtime.planning.plan import (
    ADDRESS,
    CONSTANT,
    FLOAT32,
    FLOAT64,
    INT64,
    RANDOM,
    TABLE,
    Allocation,
    Integer,
    Launch,
    Plan,
    Table,
)
from tritops.runtime.planning.signature import Flags
from tritops.runtime.planning.sizes import Opcode, Size, compute, float32_bits, float_bits
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Shape, Tensor, dense_strides
from tritops.runtime.triton_private import JITFunction

INT32_LIMIT = 2**31 - 2**24  # Leaves room for the masked lanes of a last tile, whose indices must not wrap.

PROGRAM_ID = "pid", "turn"  # Either name for its first parameter lets a kernel be looped. The second is a released one.

_NONE = const(None)
_INT64 = word("i64", 1)
_NUMBER_SLOTS = {torch.float32: (word("fp32", 1), FLOAT32), torch.float64: (word("fp64", 1), FLOAT64)}
_POINTER_TYPES = {dtype: "*" + name for dtype, name in TRITON_NAMES.items()}


@dataclass(slots=True, eq=False)
class Argument:
    """A run-time argument of a kernel, or a tuple of arguments, with the slots that fill it."""

    word: Any  # A `Parameter`.
    slots: Sequence[int]


def integer(value: int, divisor: int = 1, wide: bool = False) -> Argument:
    """An integer argument. The compiler is told about `divisor` if it does divide the value."""
    kind = "i64" if wide or not -INT32_LIMIT < value < INT32_LIMIT else "i32"
    return Argument(word(kind, 1 if value % divisor else divisor), (CONSTANT, 0, value))


def pointer(tensor: Tensor, vector: int = VECTOR_BYTES) -> Argument:
    """A tensor's address, with a hint that allows accesses of up to `vector` elements."""
    itemsize = tensor.dtype.itemsize
    kind = word(_POINTER_TYPES[tensor.dtype], min(tensor.alignment, vector * itemsize))
    return Argument(kind, (ADDRESS, tensor.register, tensor.offset * itemsize))


def number(value: Number | float, dtype: torch.dtype, complement: bool = False) -> Argument:
    """One of the call's numbers, or a planner's own, as fp32, fp64 or (for any other dtype) int64."""
    kind, slot = _NUMBER_SLOTS.get(dtype, (_INT64, INT64))
    if isinstance(value, Number):
        return Argument(kind, (slot, value.register, complement))
    value = 1 - value if complement else value
    if type(value) is Size:
        return Argument(kind, (CONSTANT, 0, value)) if slot == INT64 else ratio(value, 1, dtype)
    return Argument(kind, (CONSTANT, 0, number_bits(slot, value)))


def ratio(numerator: int, denominator: int, dtype: torch.dtype) -> Argument:
    """A quotient of sizes as fp32 or fp64. Dividing them in the planner would limit the plan to their values."""
    opcode = Opcode.FLOAT32_RATIO if dtype is torch.float32 else Opcode.FLOAT64_RATIO
    return Argument(_NUMBER_SLOTS[dtype][0], (CONSTANT, 0, compute(opcode, numerator, denominator)))


def number_bits(kind: int, value: float) -> int:
    """The word that holds `value` in a slot of this kind."""
    if kind == FLOAT32:
        return float32_bits(value)
    return float_bits(value) if kind == FLOAT64 else int(value)


def bind(values: Iterable[object]) -> Argument:
    """A tuple of arguments, which can be kept and used again. Tensors, ints and Arguments are passed at run time,
    tuples and lists nest, named tuples keep their fields' names, and all else is constant.

    Triton 3.6 forgets the constants of a nested tuple that a run-time value follows, so nested ones go last.
    """
    slots: list[int] = []
    return Argument(_bind(values, slots), slots)


def constants(*values: object) -> Argument:
    return Argument(tuple(map(const, values)), ())


def constant_fields(record: tuple[object, ...]) -> Argument:
    """A named tuple whose fields are all compile-time constants, integers included."""
    return Argument(like(record, map(const, record)), ())


def _bind(values: Iterable[Any], slots: list[int]) -> tuple[Parameter, ...]:
    words: list[Parameter] = []
    for value in values:
        kind = type(value)
        if isinstance(value, (tuple, list)):
            words.append(_bind(value, slots) if value else ())
        elif kind is Argument or kind is Tensor or kind is int or kind is Size:
            bound = value if kind is Argument else pointer(value) if kind is Tensor else integer(value)
            slots += bound.slots
            words.append(bound.word)
        else:
            words.append(value if kind is Const else const(value))
    return like(values, words)


class Builder:
    """Collects allocations and launches. Nothing runs until the planner returns, so it may hand back at any time."""

    def __init__(
        self,
        name: str,
        device: Device,
        flags: Flags,
        registers: int,
        outs: Sequence[Tensor],
        everything: bool,
        tuning: Tuning,
    ) -> None:
        self.device = device
        self.flags = flags
        self.outs = list(outs)  # The `out=` arguments that the planner has yet to take.
        self._name, self._everything, self._tuning = name, everything, tuning
        self._preferred: dict[Tunable, Config] = {}
        self._registers = registers
        self._random = 0
        self._allocations: list[Allocation] = []
        self._tables: list[Table] = []
        self._launches: list[Launch] = []
        self._bumps: list[int] = []

    def slower_if(self, condition: object, reason: str) -> None:
        """Leave to PyTorch a call that it runs faster, unless the user wants everything or the tuner saw us win."""
        if condition and not self._everything and not self._tuning.lifts(self.device, self._name, reason):
            raise HandBack(f"PyTorch is faster: {reason}")

    def leave_by_default(self, reason: str) -> None:
        """Leave a call to PyTorch for another reason than speed, unless the user wants everything."""
        require(self._everything, reason)

    def needs(self, *dtypes: torch.dtype) -> None:
        """Hand back if the device lacks a dtype. `launch` sees to those that its arguments show."""
        for dtype in dtypes:
            require(dtype in self.device.dtypes, f"the device lacks {dtype_name(dtype)}")

    def prefer(self, tunable: Tunable, **config: int) -> None:
        """Replace some of an engine's default settings for this plan."""
        self._preferred[tunable] = config

    def choose(self, tunable: Tunable, *traits: object) -> Sequence[int]:
        """The settings for this op on calls with such dtypes and sizes: tuned, else preferred, else the defaults."""
        if self._tuning is UNTUNED and not self._preferred:
            return tunable.default
        config = self._tuning.find(self.device, tunable, (self._name, *traits)) or self._preferred.get(tunable)
        return [*map(config.get, tunable.options, tunable.default)] if config else tunable.default

    def _allocate(self, dtype: torch.dtype, shape: Shape, strides: Shape, base: int = -1, offset: int = 0) -> int:
        self._allocations.append(Allocation(RESULT_CODES[dtype], shape, strides, base, offset))
        self._registers += 1
        return self._registers - 1

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        shape, strides = tuple(shape), dense_strides(shape) if strides is None else tuple(strides)
        return Tensor(dtype, shape, strides, self._allocate(dtype, shape, strides))

    def output(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        """The op's next result: a new tensor, or the caller's `out=` if it is laid out as a new one would be."""
        if not self.outs:
            return self.empty(shape, dtype, strides)
        out, strides = self.outs.pop(0), dense_strides(shape) if strides is None else strides
        require(out.shape == tuple(shape) and out.dtype == dtype, "out= has another shape or dtype")
        require(all(size < 2 or a == b for size, a, b in zip(shape, strides, out.strides)), "out= has another layout")
        return out

    def detach(self, view: Tensor) -> Tensor:
        """Make a view of one of the plan's allocations a tensor of its own, so that it can be returned."""
        register = self._allocate(view.dtype, view.shape, view.strides, view.register, view.offset)
        return Tensor(view.dtype, view.shape, view.strides, register, view.alignment == VECTOR_BYTES)

    def table(
        self, data: bytes | Sequence[int] = (), arguments: Iterable[Argument] = (), runs: Sequence[int] = ()
    ) -> Argument:
        """A pointer to int64 words on the device, laid out as in `Table`. They are uploaded only when they change."""
        slots = [part for argument in arguments for part in argument.slots]
        words = array("q", data + bytes(-len(data) % 8)) if isinstance(data, bytes) else data
        self._tables.append(Table(words, slots, runs))
        return Argument(word("*i64", VECTOR_BYTES), (TABLE, len(self._tables) - 1, 0))

    def random_state(self, increment: int = 4) -> tuple[Argument, ...]:
        """The state of each call's `generator=`, or else of PyTorch's own, whose offset then advances by `increment`.

        It is a seed, an offset, and for each the address of a number to add to it, or 0.
        """
        require(self.device.pointer_tables, "the device cannot follow addresses")
        self._random = max(self._random, increment)
        return tuple(Argument(_INT64, (RANDOM, index, 0)) for index in range(4))

    def bump(self, tensors: Iterable[Tensor]) -> None:
        """Advance version counters that autograd leaves to the kernel, as it does for tensor lists."""
        self._bumps += [tensor.register for tensor in tensors]

    def launch(
        self, kernel: JITFunction, programs: int, *arguments: object, warps: int = 4, stages: int = 1, **named: object
    ) -> None:
        """Run `programs` programs. The arguments are as for `bind`, then come the named constants, in order."""
        if not programs:
            return
        require(programs < 2**31, "too many programs")
        slots: list[int] = []
        parameters = _bind(arguments, slots) + tuple(map(const, named.values()))
        device, can_loop = self.device, kernel.arg_names[0] in PROGRAM_ID
        if list(named) != kernel.arg_names[can_loop + len(arguments) :]:
            raise TypeError(f"{kernel.__name__} takes {kernel.arg_names}")
        if can_loop and programs > device.grid:
            parameters = parameters, *_bind([programs, kernel], slots)
            kernel, programs = persistent, device.grid
        elif can_loop:
            parameters = _NONE, *parameters
        variant = variant_of(const(kernel), parameters, min(warps, device.max_warps), stages)
        if device.dtypes is not ALL:
            self.needs(*sorted(declared_dtypes(variant), key=str), *[torch.int64] * bool(named.get("WIDE")))
        self._launches.append(Launch(variant, programs, slots))

    def finish(self, counter: int, results: Sequence[Tensor | Sequence[Tensor] | int | None]) -> Plan:
        require(not self.outs, "out= is not supported")
        returned = [*map(_result, results)]
        return Plan(counter, True, self._random, self._allocations, self._tables, self._launches, returned, self._bumps)


def _result(result: Tensor | Sequence[Tensor] | int | None) -> int | list[int] | Integer:
    if result is None:
        return -1
    if isinstance(result, int):
        return Integer(result)
    return result.register if isinstance(result, Tensor) else [tensor.register for tensor in result]
