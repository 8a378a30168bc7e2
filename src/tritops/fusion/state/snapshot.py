"""All that a traced function may have read beside its arguments: attributes, closure values, globals and functions.

`watch` says which names its code used. Following those names from the function finds the values. A call whose values
are still the very same objects may use the trace, and so may another module whose values are equal.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from tritops.fusion.refusal import Refusal
from tritops.fusion.state.guards import ABSENT, Getter, Guards, Slot, contents, item
from tritops.fusion.state.lines import Reads
from tritops.runtime import torch_private

MAX_ITEMS = 512  # In one container.
CONSTANTS = (
    *(type(None), bool, int, str, bytes, range, type(...), type(NotImplemented), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
INEXACT = float, complex, np.generic, slice  # Equal ones may differ, as 0.0 and -0.0 do, so their text is compared.
# The standard modules that compute a result from their arguments, and do nothing else.
PURE_MODULES = frozenset(
    "builtins math cmath operator _operator functools _functools itertools collections _collections typing types abc "
    "_abc enum dataclasses contextlib inspect numbers copy re string".split()
)
IMPURE_BUILTINS = frozenset("print open input exec eval breakpoint globals __import__".split())
STATE = "_fused_calls"  # The attribute in which a module keeps its guards.
_CACHING = type(functools.cache(len))
_INERT = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(
        types.ClassMethodDescriptorType,
        types.GenericAlias,
        types.UnionType,
        np.ufunc,
        type(Slot.key),
    ),
)
_UNTRACEABLE = torch.Tensor, torch.Generator, torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod
# The settings that traced code may ask for, beside those in `Modes`.
SETTINGS = torch.are_deterministic_algorithms_enabled, torch.get_float32_matmul_precision
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _current(variable: contextvars.ContextVar[object], key: None, default: object) -> object:
    return variable.get(default)


def _setting(ask: Callable[[], object], key: None, default: object) -> object:
    return sys.intern(str(ask()))


def _has_strides(tensor: torch.Tensor) -> bool:
    with torch_private.without_function_modes():
        return not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided and not tensor.is_nested


class Snapshot:
    """The values that were found, and where. If `strict`, one that could change unnoticed raises a Refusal."""

    def __init__(self, roots: Sequence[object], reads: Reads, owner: nn.Module | None, strict: bool = True) -> None:
        self._strict = strict
        self.description: list[object] = []  # Equal for two snapshots that can share a trace.
        self.tensors: list[torch.Tensor] = []
        self.mutable: list[Any] = []  # The containers and cells.
        self.attribute_holders: list[dict[str, object] | type] = []
        self.cached_code: set[types.CodeType | None] = set()  # Of functions that remember their results.
        self._reads, self._own = reads, None if owner is None else vars(owner)
        self._seen: dict[int, tuple[int, object]] = {}
        self._slots: dict[Getter | None, list[Slot]] = collections.defaultdict(list)
        self._tensor_slots: list[tuple[Getter, object, object]] = []
        self._sized: list[Any] = []
        self._owner, self._reads_environment = owner, False
        self._visit(*roots, torch.Tensor, *map(sys.modules.get, sorted(reads.imports)))
        for (_, name), scope in reads.globals.items():
            if self._follow(dict.get, scope, name) is ABSENT and name in IMPURE_BUILTINS:
                self._refuse(f"it calls {name}")
        if self._reads_environment:
            texts = [each[1] for each in self.description if type(each) is tuple and each[0] is str]
            for name in sorted({*reads.environment, *filter(str.isupper, (*reads.names, *texts))}):
                self._follow(dict.get, os.environ._data, os.fsencode(name))  # type: ignore[attr-defined]
        # A key may be an object's `id`, which stands for the same thing in another module's state.
        places = {key: ("id", place) for key, (place, _) in self._seen.items() if key > 0}
        self.description = [places.get(each, each) if type(each) is int else each for each in self.description]

    def _refuse(self, reason: str) -> None:
        if self._strict:
            raise Refusal(reason)
        self.description.append(reason)

    def guards(self) -> Guards:
        return Guards(self._slots, self._tensor_slots, self._sized, len(self._own or ()))

    def _follow(self, get: Getter, holder: Any, key: Any) -> object:
        value = get(holder, key, ABSENT)
        self.description.append(key)
        if isinstance(value, torch.Tensor) and _has_strides(value):  # Each call fetches it anew.
            self._tensor_slots.append((get, None if holder is self._own else holder, key))
            self.tensors.append(value)
            self.description.append("tensor")
        else:
            self._slots[None if holder is self._own else get].append(
                Slot(holder is not self._own and holder, key, value)
            )
            self._visit(value)
        return value

    def _visit(self, *values: Any) -> None:
        for value in values:
            try:
                self._visit_by_type(value)
            except Refusal as refusal:
                self._refuse(str(refusal))

    def _visit_by_type(self, value: Any) -> None:
        if value is ABSENT or isinstance(value, CONSTANTS):
            return self.description.append((type(value), value))
        if isinstance(value, INEXACT):
            return self.description.append((type(value), repr(value)))
        if id(value) in self._seen:
            return self.description.append(self._seen[id(value)][0])
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif any(value is each for each in SETTINGS):
            self._follow(_setting, value, None)
        elif value is os.environ or value is os.getenv:
            self._reads_environment = True
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            self._visit(value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__)
        elif isinstance(value, property | functools.cached_property):
            self._visit(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, contextvars.ContextVar):
            self._follow(_current, value, None)
        elif isinstance(value, types.BuiltinFunctionType):
            self._visit_builtin(value)
        else:
            self._visit_instance(value)

    def _named(self, attributes: Mapping[str, object]) -> list[str]:
        return sorted(self._reads.names.keys() & attributes.keys())

    def _require_pure(self, module: str | None) -> None:
        if (package := package_of(module)) in sys.stdlib_module_names and package not in PURE_MODULES:
            raise Refusal(f"it uses the module {package.lstrip('_')}")

    def _visit_module(self, module: types.ModuleType) -> None:
        if module is os and {"environ", "getenv"} >= self._reads.attributes_of_os != set():
            return self._visit(os.environ)
        self._require_pure(module.__name__)
        self.description.append(module.__name__)
        for name in self._named(vars(module)):
            if not isinstance(inner := vars(module)[name], types.ModuleType) or not _is_incidental(inner, module):
                self._follow(dict.get, vars(module), name)
        self.attribute_holders.append(vars(module))

    def _visit_class(self, kind: type) -> None:
        self._require_pure(kind.__module__)
        self.description.append(weakref.ref(kind))
        for base in kind.__mro__:
            if not base.__flags__ & _IMMUTABLE_TYPE and package_of(base.__module__) not in sys.stdlib_module_names:
                if (key := -id(base)) not in self._seen:
                    self._seen[key] = 0, base
                    self._sized.append(attributes := vars(base))
                    self.attribute_holders.append(base)
                    for name in self._named(attributes):
                        self._follow(types.MappingProxyType.get, attributes, name)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._require_pure(function.__globals__.get("__name__"))
        code, reads = function.__code__, self._reads
        self.description += code, id(function.__globals__)
        if package_of(function.__module__) in ("tritops", *PURE_MODULES) and not reads.names[code.co_name]:
            return
        self._slots[getattr].append(Slot(function, "__code__", code))
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._follow(getattr, function, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if (code, name) in reads.free_variables or callable(contents(cell, "cell_contents", None)):
                self.mutable.append(cell)
                self.description.append(name)
                self._follow(contents, cell, "cell_contents")
        self._visit_attributes(vars(function), sized=False)

    def _visit_builtin(self, function: types.BuiltinFunctionType) -> None:
        owner = function.__self__
        if owner is not None and not isinstance(owner, types.ModuleType | type) and not _is_torchs(function):
            self.description.append(function.__name__)
            return self._visit(owner)
        self._require_pure(module := function.__module__)
        if function is torch.is_inference_mode_enabled or (
            module == "builtins" and function.__name__ in IMPURE_BUILTINS
        ):
            raise Refusal(f"it calls {function.__name__}")
        if module and package_of(module) not in ("torch", "numpy", *PURE_MODULES):
            raise Refusal(f"it calls {module}.{function.__name__}, which is not written in Python")
        self.description.append(function)

    def _visit_attributes(self, attributes: dict[str, object], sized: bool = True) -> None:
        self.attribute_holders.append(attributes)
        if sized and attributes is not self._own:
            self._sized.append(attributes)
        everything = sized and self._reads.any_attribute
        for name in [name for name in attributes if name != STATE] if everything else self._named(attributes):
            self._follow(dict.get, attributes, name)

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            self._slots[getattr].append(Slot(value, "__class__", kind))  # A lazy parameter changes its class.
        if isinstance(value, _UNTRACEABLE):
            raise Refusal(f"it uses a {kind.__name__}, which cannot be traced")
        if isinstance(value, _CACHING):
            self.cached_code.add(getattr(value.__wrapped__, "__code__", None))
            return self.description.append(value)
        if isinstance(value, _INERT) or package_of(kind.__module__) in ("typing", "re") or kind is object:
            return self.description.append(_Identity(value))
        is_an_op = kind.__module__.startswith(("torch._ops", "torch._library"))
        if is_an_op or isinstance(value, torch.finfo | torch.iinfo) or hasattr(kind, "__members__"):
            return self.description.append(_Identity(value))
        if isinstance(value, tuple | list | dict | set | frozenset):
            self._visit_container(value)
        elif not hasattr(value, "__dict__") or any(vars(base).get("__slots__") for base in kind.__mro__):
            raise Refusal(f"it reads a {kind.__name__}, whose changes cannot be noticed")
        self._visit(kind)
        if not kind.__flags__ & _IMMUTABLE_TYPE and value is not self._owner:
            self._slots[getattr].append(Slot(value, "__class__", value.__class__))
        if kind is not collections.OrderedDict and hasattr(value, "__dict__"):
            self._visit_attributes(vars(value))

    def _visit_container(self, container: Any) -> None:
        if len(container) > MAX_ITEMS:
            raise Refusal(f"it reads a {type(container).__name__} of more than {MAX_ITEMS} items")
        self.description.append(len(container))
        if not isinstance(container, tuple | frozenset):
            self._sized.append(container)
            self.mutable.append(container)
        if isinstance(container, dict):
            for key in list(container):
                self._follow(dict.get, container, key)
        elif isinstance(container, tuple | list):
            for position in range(len(container)):
                self._follow(item, container, position)
        else:
            self.description.append(frozenset(container))
            self._slots[_contains] += [Slot(container, member, True) for member in container]


def _contains(container: set[object], member: object, default: object) -> bool:
    return member in container


def _is_torchs(value: object) -> bool:
    return package_of(getattr(value, "__module__", None)) in ("torch", "pybind11_builtins")


def _is_incidental(inner: types.ModuleType, outer: types.ModuleType) -> bool:
    """Whether a library merely imports another, as torch does `os`. Then a name that they share means nothing."""
    return package_of(outer.__name__) in ("torch", "numpy") and package_of(inner.__name__) != package_of(outer.__name__)


class _Identity:
    """Equal only for the same object, whatever that object's own `==` says."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
