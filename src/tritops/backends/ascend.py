"""Huawei Ascend NPUs."""

import dataclasses
import sys

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL

TYPICAL = Device(
    cores=40,  # Assumed. A real device gives its own count of vector cores.
    lanes=128,  # There are no warps. This gives tiles of 1,024 to 4,096 elements.
    max_warps=1,  # Unknown, so cautious.
    shared_bytes=96 << 10,  # Half of the A2's buffer, since it is doubled by default.
    max_programs=65535,
    max_block=4096,  # Six such tiles of fp32 fill that half.
    persistent=True,
    dtypes=ALL - {torch.float64},
)


def describe(index: int) -> Device:
    properties = torch.get_device_module("npu").get_device_properties(index)
    return dataclasses.replace(TYPICAL, cores=properties.vector_core_num, name=properties.name)


def stream(index: int) -> int:
    """Unlike the call that Triton's driver prefers, this one drains the plugin's queue, so work stays in order."""
    return sys.modules["torch_npu"]._C._npu_getCurrentRawStream(index)


BACKEND = Backend(
    "ascend",
    "npu",
    "PrivateUse1",
    TYPICAL,
    describe,
    plugin="torch_npu",
    stream=stream,
    queues_work=True,
    math=("cann", "ascend"),
    left_to_vendor=LEFT_TO_VENDOR,
)
