"""Enflame GCUs."""

import dataclasses

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL

TYPICAL = Device(
    cores=12,  # The gcu300's programs. How to ask a later chip for its 48 is unknown, so this is cautious.
    lanes=256,  # Its `warp_size` is no warp. This gives tiles of 2,048 to 8,192 elements.
    max_warps=1,  # The gcu400 allows 4 and the gcu300 is unknown, so cautious.
    shared_bytes=32 << 10,  # Unknown, so cautious.
    max_programs=65535,
    max_block=65536,
    persistent=True,
    dtypes=ALL - {torch.float64, torch.int64},
    pointer_tables=False,  # An address is an int64.
)


def describe(index: int) -> Device:
    return dataclasses.replace(TYPICAL, name=torch.get_device_module("gcu").get_device_name(index))


BACKEND = Backend(
    "enflame", "gcu", "PrivateUse1", TYPICAL, describe, plugin="torch_gcu", math=("gcu",), left_to_vendor=LEFT_TO_VENDOR
)
