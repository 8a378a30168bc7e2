"""Integers that record what a planner does with them, so that its plan can serve other sizes too.

Arithmetic on a `Size` appends an instruction to its `Trace`, and a comparison appends a guard on the outcome. A `Size`
is no `int` to the interpreter, so Python and C code can read its value only through the methods here. Each one that
gives the value away first guards that it is exactly that value. A planner therefore cannot depend on a size unguarded.
"""

from __future__ import annotations

import ctypes
import enum
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# An `int` or a `Size`. It is left open for the type checker, since a Size poses as an int wherever it goes.
Integral: TypeAlias = Any
Method: TypeAlias = Callable[..., Integral]


class Opcode(enum.IntEnum):
    """generic.h has the same codes. All but the first three take two registers."""

    INPUT = 0  # Word `right` of the signature.
    CONSTANT = 1  # The value `right`.
    GUARD = 2  # The plan applies only if register `left` holds the value `right`.
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    FLOOR_DIVIDE = 6
    MODULO = 7
    SHIFT_LEFT = 8
    BIT_LENGTH = 9
    GCD = 10
    MINIMUM = 11
    MAXIMUM = 12
    LESS = 13
    EQUAL = 14
    FLOAT32_RATIO = 15  # The bits of `left / right`.
    FLOAT64_RATIO = 16


class Instruction(NamedTuple):
    """Its result goes to the register whose number is its own position."""

    opcode: Opcode
    left: int
    right: int


def float_bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def float32_bits(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def _shift_left(value: int, places: int) -> int:
    if not 0 <= places < 63:
        raise OverflowError
    return value << places


OPERATIONS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOOR_DIVIDE: operator.floordiv,
    Opcode.MODULO: operator.mod,
    Opcode.SHIFT_LEFT: _shift_left,
    Opcode.BIT_LENGTH: lambda value, _: value.bit_length(),
    Opcode.GCD: math.gcd,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.LESS: operator.lt,
    Opcode.EQUAL: operator.eq,
    Opcode.FLOAT32_RATIO: lambda left, right: float32_bits(float(left) / float(right)),
    Opcode.FLOAT64_RATIO: lambda left, right: float_bits(float(left) / float(right)),
}
_COMMUTATIVE = {Opcode.ADD, Opcode.MULTIPLY, Opcode.GCD, Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.EQUAL}
_RIGHT_IDENTITY = {Opcode.ADD: 0, Opcode.SUBTRACT: 0, Opcode.MULTIPLY: 1, Opcode.FLOOR_DIVIDE: 1}

REGISTER_RANGE = range(-(2**63) + 1, 2**63)  # Without the least int64, whose negation would overflow.


class Trace:
    """The instructions of one run of a planner. No expression is computed twice, and no guard is repeated."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.is_open = True
        self._registers: dict[tuple[Opcode, int, int], int] = {}
        self._equals: dict[int, Integral] = {}  # What guards have shown a register to equal, if it is simpler.

    def close(self) -> None:
        """A Size that outlives its trace, as in a planner's cache, is just its value."""
        self.is_open = False
        self._registers.clear()
        self._equals.clear()

    def input(self, position: int, value: int) -> Integral:
        return Size(self, self._emit(Opcode.INPUT, 0, position), value)

    def _emit(self, *parts: Any) -> int:
        if (register := self._registers.setdefault(parts, len(self.instructions))) == len(self.instructions):
            self.instructions.append(Instruction(*parts))
        return register

    def simplest(self, operand: Integral) -> Integral:
        while type(operand) is Size and operand.trace is self and operand.register in self._equals:
            operand = self._equals[operand.register]
        return operand.pin() if type(operand) is Size and operand.trace is not self else operand

    def guard(self, size: Size) -> None:
        self._emit(Opcode.GUARD, size.register, size.value)
        self._equals[size.register] = size.value

    def apply(self, opcode: Opcode, left: Integral, right: Integral) -> Integral:
        left, right = self.simplest(left), self.simplest(right)
        if opcode in _COMMUTATIVE and _age(left) < _age(right):
            left, right = right, left
        operation = OPERATIONS[opcode]
        if type(right) is not Size:
            if type(left) is not Size:
                return operation(left, right)
            if _RIGHT_IDENTITY.get(opcode) == right:
                return left
            if (opcode, right) in ((Opcode.MULTIPLY, 0), (Opcode.MODULO, 1)):
                return 0
        elif type(left) is Size and left.register == right.register and opcode in (Opcode.LESS, Opcode.EQUAL):
            return opcode is Opcode.EQUAL
        values = value_of(left), value_of(right)
        result = int(operation(*values))
        if not all(value in REGISTER_RANGE for value in (result, *values)):
            raise OverflowError("a register holds 64 bits")
        size = Size(self, self._emit(opcode, self._register(left), self._register(right)), result)
        if opcode is Opcode.EQUAL and result:
            self._equals[left.register] = right
        return size

    def _register(self, operand: Integral) -> int:
        return operand.register if type(operand) is Size else self._emit(Opcode.CONSTANT, 0, int(operand))


def _age(operand: Integral) -> int:
    return operand.register if type(operand) is Size else -1


def value_of(operand: Integral) -> int:
    """Reads without a guard, so it is not for planners."""
    return operand.value if type(operand) is Size else int(operand)


def compute(opcode: Opcode, left: Integral, right: Integral) -> Integral:
    """One operation on ints or Sizes."""
    for operand in left, right:
        if type(operand) is Size and operand.trace.is_open:
            return operand.trace.apply(opcode, left, right)
    return OPERATIONS[opcode](value_of(left), value_of(right))


def _pinned(operation: Method) -> tuple[Method, Method]:
    """A method, and its reflection, for an operation that instructions cannot express."""
    return (
        lambda size, *others: operation(size.pin(), *others),
        lambda size, other: operation(other, size.pin()),
    )


def _recorded(opcode: Opcode) -> tuple[Method, Method]:
    pinned, reflected = _pinned(OPERATIONS[opcode])
    return (
        lambda size, other: compute(opcode, size, other) if isinstance(other, int) else pinned(size, other),
        lambda size, other: compute(opcode, other, size) if isinstance(other, int) else reflected(size, other),
    )


def _less(left: Integral, right: Integral) -> bool:
    """One side may be a float, or a number too large for a register."""
    if type(left) is not Size and not REGISTER_RANGE.start <= left < REGISTER_RANGE.stop:
        return bool(left < 0)
    if type(right) is not Size and not REGISTER_RANGE.start <= right < REGISTER_RANGE.stop:
        return bool(right > 0)
    return bool(int(compute(Opcode.LESS, math.floor(left), math.ceil(right))))


class Size:
    """A size, a stride or an integer argument while a plan is traced, or a value computed from them."""

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds."""
        return int

    def pin(self) -> int:
        """The value, to which the plan is from here on limited."""
        if self.trace.is_open and type(simplest := self.trace.simplest(self)) is Size:
            self.trace.guard(simplest)
        return self.value

    __index__ = __int__ = pin
    __add__, __radd__ = _recorded(Opcode.ADD)
    __sub__, __rsub__ = _recorded(Opcode.SUBTRACT)
    __mul__, __rmul__ = _recorded(Opcode.MULTIPLY)
    __floordiv__, __rfloordiv__ = _recorded(Opcode.FLOOR_DIVIDE)
    __mod__, __rmod__ = _recorded(Opcode.MODULO)
    __lshift__, __rlshift__ = _recorded(Opcode.SHIFT_LEFT)
    __truediv__, __rtruediv__ = _pinned(operator.truediv)
    __pow__, __rpow__ = _pinned(operator.pow)
    __rshift__, __rrshift__ = _pinned(operator.rshift)
    __and__, __rand__ = _pinned(operator.and_)
    __or__, __ror__ = _pinned(operator.or_)
    __hash__, __repr__, __format__ = _pinned(hash)[0], _pinned(repr)[0], _pinned(format)[0]

    def __divmod__(self, other: Integral) -> tuple[Integral, Integral]:
        return self // other, self % other

    def __rdivmod__(self, other: Integral) -> tuple[Integral, Integral]:
        return other // self, other % self

    def __neg__(self) -> Integral:
        return 0 - self

    def __abs__(self) -> Integral:
        return compute(Opcode.MAXIMUM, self, -self)

    def __floor__(self) -> Size:
        return self

    __ceil__ = __floor__

    def bit_length(self) -> Integral:
        return compute(Opcode.BIT_LENGTH, self, self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return bool(int(compute(Opcode.EQUAL, self, other)))
        return other is not None and self.pin() == other

    def __bool__(self) -> bool:
        return self != 0

    def __lt__(self, other: Integral) -> bool:
        return _less(self, other)

    def __gt__(self, other: Integral) -> bool:
        return _less(other, self)

    def __le__(self, other: Integral) -> bool:
        return other == other and not _less(other, self)

    def __ge__(self, other: Integral) -> bool:
        return other == other and not _less(self, other)


# The builtins give the same values, but `math.gcd` pins its arguments, and `min` and `max` guard on which one won.


def gcd(*values: int) -> int:
    result = 0
    for value in values:
        result = compute(Opcode.GCD, result, value)
    return result


def least(left: int, right: int) -> int:
    return compute(Opcode.MINIMUM, left, right)


def greatest(left: int, right: int) -> int:
    return compute(Opcode.MAXIMUM, left, right)
