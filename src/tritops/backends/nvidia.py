"""NVIDIA GPUs."""

import functools
from typing import Any

import torch

from tritops.backends.record import Backend
from tritops.runtime.cuda import Cuda
from tritops.runtime.device import Device

H100 = Device(cores=132, lanes=32, max_warps=32, shared_bytes=227 << 10)


def is_present() -> bool:
    """Triton compiles for Ampere and later."""
    return bool(torch.version.cuda) and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


@functools.cache
def describe(index: int) -> Device:
    properties: Any = torch.cuda.get_device_properties(index)
    return Device(properties.multi_processor_count, 32, 32, properties.shared_memory_per_block_optin)


BACKEND = Backend("nvidia", is_present, lambda: Cuda(describe), H100)
