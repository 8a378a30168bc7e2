"""Moore Threads GPUs."""

import dataclasses

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.backends.mthreads import pooling, unscale
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.driver import Driver
from tritops.runtime.dtypes import ALL

MAX_THREADS = 512  # Unknown, so cautious: kernels with 16 warps of 32 are known to run.

TYPICAL = Device(
    cores=64,  # Assumed. A real device gives its own count.
    lanes=32,
    max_warps=MAX_THREADS // 32,
    shared_bytes=32 << 10,  # Unknown, so cautious.
    dtypes=ALL - {torch.float64},  # It is a build option, and may be computed as float32.
    architecture="31",
)


def describe(index: int) -> Device:
    properties = torch.get_device_module("musa").get_device_properties(index)
    capability = 10 * properties.major + properties.minor
    lanes = 32 if capability >= 30 else 128
    return dataclasses.replace(
        TYPICAL,
        cores=properties.multi_processor_count,
        lanes=lanes,
        max_warps=MAX_THREADS // lanes,
        dtypes=TYPICAL.dtypes if capability >= 22 else TYPICAL.dtypes - {torch.bfloat16},
        architecture=str(capability),
        name=properties.name,
    )


# As in FlagTree's third_party/mthreads/backend/driver.py at commit 0bb47ea.
DRIVER = Driver("libmusa.so", launch="muLaunchKernel", get_context="muCtxGetCurrent", set_context="muCtxSetCurrent")

BACKEND = Backend(
    "mthreads",
    "musa",
    "PrivateUse1",
    TYPICAL,
    describe,
    plugin="torch_musa",
    driver=DRIVER,
    math=("musa",),
    left_to_vendor=LEFT_TO_VENDOR,
    specialised={
        "_amp_foreach_non_finite_check_and_unscale_": [unscale.specialist],
        "adaptive_max_pool3d_backward": [pooling.specialist],
    },
)
