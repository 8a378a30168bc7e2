"""One small record for each kind of device, and the choice among them."""

import dataclasses
import functools
import os

from tritops.backends import interpreter, nvidia
from tritops.backends.record import Backend
from tritops.runtime.platform import Platform

BACKENDS = {backend.name: backend for backend in (nvidia.BACKEND, interpreter.BACKEND)}


def detect() -> Backend | None:
    return next((backend for backend in BACKENDS.values() if backend.automatic and backend.is_present()), None)


def choose(name: str | None = None) -> Backend | None:
    """The backend that is asked for, by argument or by TRITOPS_BACKEND, else the one whose device is here."""
    name = name or os.environ.get("TRITOPS_BACKEND")
    if not name:
        return detect()
    if (backend := BACKENDS.get(name.strip().lower())) is None:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(BACKENDS)}")
    return backend


@functools.cache
def rehearsal(backend: Backend) -> Platform:
    """The device at hand, or failing that the interpreter, planning as if it were the backend's typical device."""
    at_hand = detect() or interpreter.BACKEND
    platform = at_hand.connect()
    device = dataclasses.replace(backend.typical, is_cpu=at_hand.typical.is_cpu)
    platform.describe = lambda _: device
    return platform
