"""The vendors whose devices torch calls `cuda`: telling them apart, and reading their properties."""

import dataclasses
import functools
from typing import Any

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.runtime import triton_private
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device


def vendor() -> str | None:
    """Whose build of torch and Triton this is, including those that have no backend here."""
    version, compilers = torch.__version__, triton_private.backend_names()
    signs = {
        "hygon": hasattr(torch, "__hcu_version__") or "hcu" in compilers,
        "iluvatar": hasattr(torch, "corex"),
        "amd": torch.version.hip,
        "metax": "+metax" in version or {"metax", "maca"} & compilers,
        "thead": "+ppu" in version or "ppu" in compilers,
        "kunlunxin": "xpu" in compilers,
        "nvidia": torch.version.cuda,
    }
    return next((name for name, sign in signs.items() if sign), None)


def describe(typical: Device, index: int) -> Device:
    properties: Any = torch.cuda.get_device_properties(index)
    shared = [getattr(properties, f"shared_memory_per_block{kind}", 0) for kind in ("_optin", "")]
    return dataclasses.replace(
        typical,
        cores=properties.multi_processor_count,
        lanes=getattr(properties, "warp_size", typical.lanes),
        shared_bytes=max(shared) or typical.shared_bytes,
        name=properties.name,
    )


def backend(name: str, typical: Device, **fields: Any) -> Backend:
    """The record of a vendor that `vendor` can name."""
    defaults = Backend(
        name, "cuda", "CUDA", typical, functools.partial(describe, typical), left_to_vendor=LEFT_TO_VENDOR
    )
    return dataclasses.replace(defaults, **{"recognise": lambda: vendor() == name, **fields})
