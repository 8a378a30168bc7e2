"""FlagGems' switches and functions, so that a program written for it runs by changing its import."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch

from tritops.compat.gems import attention, direct, layers, modules, runtime
from tritops.compat.gems.modules import fused_add_rms_norm as fused_add_rms_norm
from tritops.compat.gems.modules import skip_layer_norm as skip_layer_norm
from tritops.compat.gems.pointwise import pointwise_dynamic as pointwise_dynamic
from tritops.dispatch import python_route, selection, switch
from tritops.dispatch.leaves import COMPOSITES
from tritops.fused import gelu_and_mul as gelu_and_mul
from tritops.fused import silu_and_mul as silu_and_mul
from tritops.runtime import torch_private
from tritops.runtime.errors import TritopsWarning
from tritops.runtime.process import settings, storage
from tritops.runtime.process.locks import setup_lock

__version__ = "5.3.4+tritops"  # The release of FlagGems that these names and arguments follow.

Names = str | os.PathLike[str] | Iterable[str] | None

# FlagGems names its functions. Most stand for the forward leaves of the composite op of that name, and have a
# counterpart that ends in `_backward`. These are the ones that differ.
_LEAVES = {
    **{name: leaves.forward for name, leaves in COMPOSITES.items()},
    **{f"{name}_backward": leaves.backward for name, leaves in COMPOSITES.items() if leaves.backward},
    **{
        name: leaves.forward + leaves.backward for name, leaves in COMPOSITES.items() if "convolution" in leaves.forward
    },
    "dropout": ("native_dropout",),
    "sort_stable": ("sort",),
    "to_copy": ("_to_copy",),
    "unique": ("_unique", "_unique2"),
    "weight_norm_interface": ("_weight_norm_interface",),
    "weight_norm_interface_backward": ("_weight_norm_interface_backward",),
}
_DEFAULT_LISTS = {"include": ["softmax", "cumsum"], "exclude": []}  # FlagGems has one such file, for every vendor.
DEFAULT_LOG = Path("~/.flaggems/oplist.log")
_FUSED = {name: getattr(source, name) for source in (attention, layers, modules) for name in source.__all__}
aten_lib = registrar = None  # The defaults of `lib` and `registrar`, for a program that passes them.


def __getattr__(name: str) -> Any:
    """The device and the ops are found on first use, so that importing touches no device and imports no op."""
    if name in ("device", "vendor_name"):
        found = runtime.DeviceDetector()
        return found.name if name == "device" else found.vendor_name
    if name in ("fused", "ops"):
        return sys.modules[__name__]
    if name in _FUSED:
        return _FUSED[name]
    if name.endswith("__") or (op := direct.aten_name(name)) is None:
        raise AttributeError(runtime.not_offered(f"flag_gems.{name}"))
    return direct.function(name, op)  # Among the globals, `any` or `all` would hide the builtin.


def _warn(message: str) -> None:
    """Blames the program's line, however deep in this module the cause was found."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = len(list(itertools.takewhile({__file__, switch.__file__}.__contains__, files)))
    warnings.warn(message, TritopsWarning, stacklevel=depth + 1)


def _listed(names: Names, key: str) -> list[str]:
    if not isinstance(names, str | os.PathLike):
        return list(names or ())
    if names == "default":
        return _DEFAULT_LISTS[key]
    if isinstance(names, str) and not (names.lower().endswith((".yaml", ".yml")) or os.sep in names):
        return [names] if names.strip() else []
    content = storage.read_yaml(path := settings.expanded(names)) or {}
    if not isinstance(content, dict):
        raise storage.FileError(f"{path} has no `{key}:` list of op names")
    if not (lists := [value or [] for name, value in content.items() if str(name).lower() == key]):
        _warn(f"{path} has no `{key}:` list, so it names no ops")
    if not all(isinstance(found, list) and all(isinstance(name, str) for name in found) for found in lists):
        raise storage.FileError(f"{path} has no `{key}:` list of op names")
    return [name for found in lists for name in found]


def _aten_names(names: list[str]) -> list[str]:
    known, lacking = set(switch.list_ops()), []
    found: list[str] = []
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"ops are named by strings such as 'add', not by {name!r}")
        exact = name.strip().lower().removeprefix("aten::").partition(".")[0]
        stems = [exact, direct.OVERLOAD.sub("", exact)]
        stems += [stem.removesuffix("_") for stem in stems] + [f"{stem}_" for stem in stems]
        leaves = next((_LEAVES.get(stem, [stem]) for stem in stems if stem in known or stem in _LEAVES), [])
        found += leaves
        lacking += [] if leaves else [f"{name} ({selection.hint(exact)})"]
    if lacking:
        _warn(f"tritops has no kernel for these, which stay with PyTorch: {', '.join(lacking)}")
    return found


class _Recorder:
    """Writes a line for each served call, or for the first of each op."""

    def __init__(self, path: str | os.PathLike[str] | None, once: bool) -> None:
        self._path, self._once = settings.expanded(path or DEFAULT_LOG).absolute(), once
        self._seen: set[str] = set()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("")

    def __call__(self, call: python_route.Served) -> object:
        if not (self._once and call.op.name in self._seen):
            self._seen.add(call.op.name)
            with self._path.open("a", encoding="utf-8") as file:
                print(call.target.describe(call.op, call.plan), file=file)
        return call.serve()


@dataclasses.dataclass(frozen=True, eq=False)
class _Request:
    """One call of a switch."""

    setting: switch.Setting | None
    adds: bool = False  # It names the ops to serve, which join those that are served already.
    records: bool = False
    lib: torch.library.Library | None = None  # It is kept alive, as FlagGems keeps it.

    def after(self, earlier: switch.Setting | None) -> switch.Setting | None:
        if not (self.setting and earlier and earlier.target.platform is self.setting.target.platform):
            return self.setting
        ops = tuple(dict.fromkeys(earlier.ops + self.setting.ops)) if self.adds else self.setting.ops
        target = (earlier if self.adds else self.setting).target
        target = dataclasses.replace(
            target, allows_other_streams=self.setting.target.allows_other_streams
        )  # Naming an op asks for that.
        return switch.Setting(target, (self.setting if self.records else earlier).install, ops)


def _request(names: Names, key: str, record: bool, once: bool, path: str | None) -> _Request | None:
    """None if it asks for nothing, which FlagGems answers with a warning."""
    listed, adds = _listed(names, key), key == "include"
    if adds and not listed:
        _warn("only_enable was given no ops, so it enables none")
        return None
    aten_names = _aten_names(listed)
    include, exclude = (aten_names, None) if adds else (None, aten_names)
    setting = switch.resolve(include, exclude, runtime.asked_vendor(), False, False)
    if record and setting:
        setting = python_route.observed(setting, _Recorder(path, once))
    return _Request(setting, adds, record)


class _Registrations:
    """The calls that hold until their `lib` is destroyed, or the library is switched by other means."""

    def __init__(self) -> None:
        self._requests: list[_Request] = []
        self._applied: switch.Setting | None = None

    def _apply(self, requests: list[_Request]) -> None:
        setting = None
        for request in requests:
            setting = request.after(setting)
        switch.apply(setting)
        self._requests, self._applied = requests, switch.current()

    def add(self, request: _Request | None, lib: torch.library.Library | None) -> None:
        if request is None:
            return
        request = dataclasses.replace(request, lib=lib)
        with setup_lock:
            current = switch.current()
            is_undoable = current == self._applied and any(earlier.lib for earlier in self._requests)
            self._apply([*(self._requests if is_undoable else [_Request(current)]), request])
        if lib is not None:
            torch_private.on_destroy(lib, functools.partial(self._remove, request))

    def _remove(self, request: _Request) -> None:
        with setup_lock:
            if request in self._requests and switch.current() == self._applied:
                self._apply([other for other in self._requests if other is not request])


_registrations = _Registrations()


def _check(lib: object, registrar: object) -> None:
    if not isinstance(lib, torch.library.Library | None):
        raise TypeError(f"lib takes a torch.library.Library, not {lib!r}; ops go in `unused=` or `include=`")
    if registrar is not None:
        raise ValueError("tritops takes no registrar; `tritops run --verify` checks each call's precision")


@torch_private.outside_compiler
def enable(
    lib: torch.library.Library | None = None,
    unused: Names = None,
    registrar: None = None,
    record: bool = False,
    once: bool = False,
    path: str | None = None,
) -> None:
    """Serve every op but the `unused` ones. `record` logs the served calls to `path`, which slows each."""
    _check(lib, registrar)
    _registrations.add(_request(unused, "exclude", record, once, path), lib)


@torch_private.outside_compiler
def only_enable(
    lib: torch.library.Library | Names = None,
    include: Names = None,
    registrar: None = None,
    record: bool = False,
    once: bool = False,
    path: str | None = None,
) -> None:
    """Serve these ops, beside those that are served already. Without a `lib`, the ops may come first."""
    if include is None and not isinstance(lib, torch.library.Library):
        lib, include = None, lib
    _check(lib, registrar)
    request = _request("default" if include is None else include, "include", record, once, path)
    _registrations.add(request, cast(torch.library.Library | None, lib))


def use_gems(
    exclude: Names = None, include: Names = None, record: bool = False, once: bool = False, path: str | None = None
) -> switch.Block:
    """`only_enable` for the length of a block if there is an `include`, in which case `exclude` is ignored; else
    `enable`."""

    def block() -> contextlib.AbstractContextManager[None]:
        request = _request(include or exclude, "include" if include else "exclude", record, once, path)
        return switch.for_block(request.after(switch.current())) if request else contextlib.nullcontext()

    return switch.Block(block)


def all_registered_ops() -> list[str]:
    """The ATen names that are being served now."""
    setting = switch.current()
    return sorted({op.name for op in setting.ops}) if setting else []


def all_registered_keys() -> list[str]:
    """The overloads that are being served now, such as `add.Tensor` and `_softmax`."""
    setting = switch.current()
    return sorted(op.qualified_name.removeprefix("aten::") for op in setting.ops) if setting else []
