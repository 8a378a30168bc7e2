"""NVIDIA GPUs."""

import dataclasses

import torch

from tritops.backends import cuda_like, defaults
from tritops.runtime.backend import RANDOM_VALUES
from tritops.runtime.device import Device
from tritops.runtime.errors import HandBack, warn_once

# After this release PyTorch's dropout advances its generator by another rule, so its random ops are left to it.
LAST_MATCHED_TORCH = (2, 14)


def _philox_threads(cores: int, threads_per_core: int) -> int:
    """PyTorch fills each multiprocessor with blocks of 256 threads."""
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    return cores * (threads_per_core // 256 * 256) if release <= LAST_MATCHED_TORCH else 0


H100 = Device(
    cores=132,
    lanes=32,
    max_warps=32,
    shared_bytes=227 << 10,
    float8_dots=frozenset({torch.float8_e4m3fn, torch.float8_e5m2}),
    philox_threads=_philox_threads(132, 2048),
)
# cuBLAS loses some calls of these products, which hand back the others.
SLOWER = tuple(name for name in defaults.LEFT_TO_VENDOR if name not in ("mm", "addmm", "mv", "addmv"))
# PyTorch's kernels are faster on most calls of these, or on some that only the data tells apart.
SLOWER += ("_assert_async", "_logcumsumexp", "conv_depthwise3d", "gcd", "gcd_", "lcm", "lcm_", "repeat_interleave")
# Most programs call these only to make their weights, so compiling them would cost more than they save.
RARELY_REPEATED = tuple(RANDOM_VALUES - {"native_dropout"})


def describe(index: int) -> Device:
    """Asking for a device's properties initialises CUDA, so even its age is found out only at its first call."""
    properties = torch.cuda.get_device_properties(index)
    if properties.major < 8:
        warn_once(f"tritops leaves the {properties.name} to PyTorch, since Triton compiles for Ampere and later")
        raise HandBack("the device cannot run Triton")
    threads = _philox_threads(properties.multi_processor_count, properties.max_threads_per_multi_processor)
    float8_dots = H100.float8_dots if properties.major >= 9 else frozenset()
    return dataclasses.replace(cuda_like.describe(H100, index), float8_dots=float8_dots, philox_threads=threads)


BACKEND = cuda_like.backend(
    "nvidia", H100, describe=describe, left_to_vendor=SLOWER + RARELY_REPEATED, native=True, measured_on="an H100"
)
