"""One small record for each kind of device, and the choice among them."""

import difflib
import functools
from importlib import metadata

from tritops.backends import amd, ascend, cambricon, enflame, hygon, intel, interpreter, metax, mthreads, nvidia, thead
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.errors import warn_once
from tritops.runtime.execution.cuda import Cuda
from tritops.runtime.execution.platform import Accelerator, Interpreter, Platform
from tritops.runtime.process import settings
from tritops.runtime.process.signals import raise_if_from_handler

__all__ = ["Backend", "Device", "available", "choose", "connect", "detect"]

ENTRY_POINTS = "tritops.backends"
# In the order of detection. The plugins come first, since Cambricon's can pose as CUDA.
_SHIPPED = (mthreads, cambricon, ascend, enflame, hygon, amd, metax, thead, intel, nvidia, interpreter)


@functools.cache
def available() -> dict[str, Backend]:
    """Every backend by name. Other packages' come first, and may replace one of ours."""
    found = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            if not isinstance(backend := entry.load(), Backend):
                raise TypeError(f"it is a {type(backend).__name__}, not a Backend")
            found[backend.name.lower()] = backend
        except Exception as error:
            raise_if_from_handler(error)
            warn_once(f"tritops cannot load the backend {entry.name} from {entry.value}: {error}")
    return found | {module.BACKEND.name: module.BACKEND for module in _SHIPPED if module.BACKEND.name not in found}


def detect() -> Backend | None:
    return next((backend for backend in available().values() if backend.automatic and not backend.absence()), None)


def choose(name: str | None = None) -> Backend | None:
    """The backend that is asked for, by argument or by TRITOPS_BACKEND, else the one whose device is here."""
    name = (name or "").strip() or settings.variable("TRITOPS_BACKEND")
    if not name:
        return detect()
    if (backend := available().get(name.lower())) is None:
        nearest = difflib.get_close_matches(name.lower(), available(), 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the backends are {', '.join(available())}"
        raise ValueError(f"unknown backend {name!r}; {hint}")
    return backend


@functools.cache
def _platform(host: Backend, rehearsed: Backend | None) -> Platform:
    kind = Interpreter if host.device_type == "cpu" else Cuda if host.native else Accelerator
    return kind(host, rehearsed)


def connect(backend: Backend, rehearse: bool = False) -> Platform:
    """A rehearsal runs on the device at hand, or failing that on the interpreter."""
    return _platform(detect() or interpreter.BACKEND, backend) if rehearse else _platform(backend, None)
