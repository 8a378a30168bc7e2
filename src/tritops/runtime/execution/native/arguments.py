"""Tells `struct Arguments` in launchers.h how to turn a launch's words into the arguments of Triton's launcher."""

from array import array
from collections.abc import Iterator, Sequence

from tritops.runtime.compilation.variants import Const, Parameter, Variant, Word

TUPLE, OBJECT, PROGRAMS, STREAM, ADDRESS, INT32, INT64, FLOAT32, FLOAT64 = range(9)
_KINDS = {"i32": INT32, "i64": INT64, "fp32": FLOAT32, "fp64": FLOAT64}


def _is_constant(parameter: Parameter) -> bool:
    return all(map(_is_constant, parameter)) if isinstance(parameter, tuple) else isinstance(parameter, Const)


def _value(parameter: Parameter) -> object:
    assert not isinstance(parameter, Word)
    return parameter.value if isinstance(parameter, Const) else tuple(map(_value, parameter))


class Arguments:
    """The grid, the stream, `fixed`, then the kernel's own. It owns the objects to which `pairs` points."""

    def __init__(self, variant: Variant, fixed: Sequence[object]) -> None:
        self._objects: list[object] = []
        self.pairs = array("q", (TUPLE, 4 + len(fixed) + len(variant.parameters)))
        self.pairs.extend((PROGRAMS, 0, *self._object(1), *self._object(1), STREAM, 0))
        for parameter in (*map(Const, fixed), *variant.parameters):
            self.pairs.extend(self._encode(parameter))

    def _object(self, value: object) -> tuple[int, int]:
        self._objects.append(value)
        return OBJECT, id(value)

    def _encode(self, parameter: Parameter) -> Iterator[int]:
        if isinstance(parameter, Word):
            yield from (_KINDS.get(parameter.type, ADDRESS), 0)
        elif isinstance(parameter, Const) or _is_constant(parameter):
            yield from self._object(_value(parameter))
        else:
            yield from (TUPLE, len(parameter))
            for item in parameter:
                yield from self._encode(item)
