"""Keeps the library's own ops, `torch.ops.tritops.*`, on our kernels whether or not `enable()` was called."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from tritops import backends
from tritops.dispatch import routes, selection, switch
from tritops.runtime import torch_private
from tritops.runtime.planning import Target

_lock = threading.Lock()
_installed: tuple[Target, routes.Install] | None = None
_restorers: list[Callable[[], None]] = []


@functools.cache
def _default() -> tuple[Target, routes.Install] | None:
    backend = backends.choose()
    if backend is None or backend.absence():
        return None
    platform = backends.connect(backend)
    return Target(platform, everything=True), routes.route_for(platform)


@torch_private.run_while_tracing
def _install() -> None:
    global _installed
    setting = switch.current()
    wanted = (Target(setting.target.platform, everything=True), setting.install) if setting else _default()
    if wanted != _installed:
        with _lock:
            while _restorers:
                _restorers.pop()()
            _restorers.extend(wanted[1](wanted[0], op) for op in selection.own_ops() if wanted)
            _installed = wanted


def ops() -> Any:
    """The namespace, served by the enabled backend or else the detected one."""
    _install()
    return torch.ops.tritops
