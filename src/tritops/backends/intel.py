"""Intel GPUs, on torch's XPU build."""

import dataclasses
from typing import Any

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL

TYPICAL = Device(
    cores=64,  # Assumed. A real device gives its own count, its warps and whether it has fp64.
    lanes=32,
    max_warps=16,
    shared_bytes=32 << 10,  # Unknown, so cautious.
    max_programs=65535,  # Unknown, so cautious.
    dtypes=ALL - {torch.float64},
)


def describe(index: int) -> Device:
    properties: Any = torch.xpu.get_device_properties(index)
    return dataclasses.replace(
        TYPICAL,
        cores=properties.gpu_subslice_count,
        max_warps=min(properties.max_work_group_size // TYPICAL.lanes, 32),
        dtypes=ALL if properties.has_fp64 else TYPICAL.dtypes,
        name=properties.name,
    )


BACKEND = Backend("intel", "xpu", "XPU", TYPICAL, describe, math=("intel",), left_to_vendor=LEFT_TO_VENDOR)
