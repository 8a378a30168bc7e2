"""Keeps our custom ops, `torch.ops.tritops.*`, on our kernels whether or not `enable()` was called."""

import functools
from typing import Any

import torch

from tritops import backends
from tritops.dispatch import routes, selection, switch
from tritops.dispatch.setting import Install, Restore, Setting
from tritops.runtime import torch_private
from tritops.runtime.execution.native.bridge import Native
from tritops.runtime.execution.native.gathering import Gathering
from tritops.runtime.execution.platform import Platform
from tritops.runtime.planning.target import Target
from tritops.runtime.process.locks import dispatcher_lock, setup_lock
from tritops.runtime.process.signals import uninterrupted

_UNKNOWN = object()
_installed: tuple[Target, Install] | None = None
_installed_for: object = _UNKNOWN  # The setting, or None, that the last call saw.
_restorers: list[Restore] = []


@functools.cache
def _default() -> tuple[Target, Install] | None:
    with setup_lock:
        backend = backends.choose()
        if backend is None or backend.absence():
            return None
        found = backends.connect(backend)
        return Target(found, everything=True, launcher=routes.asked_launcher()), routes.route_for(found)


def _for_setting(setting: Setting) -> tuple[Target, Install]:
    return Target(setting.target.platform, everything=True, launcher=setting.target.launcher), setting.install


def _move(wanted: tuple[Target, Install] | None, setting: object) -> None:
    global _installed, _installed_for
    with dispatcher_lock:
        if wanted != _installed:  # Another thread may have got here first, and be calling them.
            _installed, _installed_for = None, _UNKNOWN
            while _restorers:
                _restorers.pop()()
            _restorers.extend(wanted[1](wanted[0], op) for op in selection.custom_ops() if wanted)
        _installed, _installed_for = wanted, setting


@torch_private.run_while_tracing
def install() -> None:
    """Have the enabled backend serve them, or else the detected one."""
    if (setting := switch.current()) is _installed_for:
        return
    wanted = _for_setting(setting) if setting else _default()
    uninterrupted(functools.partial(_move, wanted, setting))


def forget() -> None:
    """Have the next call install them again, since there is a new one."""
    uninterrupted(functools.partial(_move, None, _UNKNOWN))


def ops() -> Any:
    install()
    return torch.ops.tritops


def native_core() -> Native | None:
    """If that serves them."""
    install()
    return (installed := _installed) and routes.native_core(installed[1])


def gathering() -> Gathering | None:
    return native.gathering if (native := native_core()) else None


def platform() -> Platform | None:
    install()
    return (installed := _installed) and installed[0].platform


def serves(device_type: str) -> bool:
    return (found := platform()) is not None and found.device_type == device_type
