"""The part of `flag_gems.runtime` that describes the device."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from tritops import backends
from tritops.runtime.process import settings

_VENDOR_VARIABLES = "GEMS_VENDOR", "FLAGGEMS_VENDOR", "GEMS_BACKEND", "FLAGGEMS_BACKEND"


def asked_vendor() -> str | None:
    return next(filter(None, map(settings.variable, _VENDOR_VARIABLES)), None)


def not_offered(name: str) -> str:
    return f"tritops does not offer {name}; docs/flag-gems.md has a table of the names"


class DeviceDetector:
    """The backend's device, or the CPU if there is no backend."""

    def __init__(self) -> None:
        found = backends.choose(asked_vendor())
        self.name = found.device_type if found else "cpu"
        self.vendor_name = found.name if found else "cpu"
        self.dispatch_key = found.dispatch_key if found else "CPU"

    @property
    def device_count(self) -> int:
        return gen_torch_device_object().device_count()


def set_torch_backend_device_fn(vendor_name: str | None = None) -> None:
    """The environment chooses the backend, so this only refuses another vendor."""
    if vendor_name not in (None, chosen := DeviceDetector().vendor_name):
        raise ValueError(f"the vendor is {chosen}; set GEMS_VENDOR to choose {vendor_name}")


def gen_torch_device_object(vendor_name: str | None = None) -> ModuleType:
    """Such as `torch.cuda`."""
    set_torch_backend_device_fn(vendor_name)
    if (found := backends.choose(asked_vendor())) and found.plugin_trouble:  # Asking imports the vendor's plugin.
        raise RuntimeError(found.plugin_trouble)
    return getattr(torch, DeviceDetector().name)


def get_torch_backend_device_fn() -> ModuleType | None:
    """Such as `torch.backends.cuda`, if the device has one."""
    return getattr(torch.backends, DeviceDetector().name, None)


def __getattr__(name: str) -> Any:
    """These are found when they are asked for, so that importing touches no device."""
    if name == "backend":
        return sys.modules[__name__]
    if name == "device":
        return DeviceDetector()
    if name == "torch_device_fn":
        return gen_torch_device_object()
    if name == "torch_backend_device":
        return get_torch_backend_device_fn()
    raise AttributeError(not_offered(f"flag_gems.runtime.{name}"))
