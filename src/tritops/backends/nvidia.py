"""NVIDIA GPUs."""

import functools

import torch

from tritops.backends import cuda_like
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device

H100 = Device(cores=132, lanes=32, max_warps=32, shared_bytes=227 << 10)


def recognise() -> bool:
    """Triton compiles for Ampere and later."""
    return cuda_like.vendor() == "nvidia" and torch.cuda.get_device_capability() >= (8, 0)


BACKEND = Backend(
    "nvidia", "cuda", "CUDA", H100, functools.partial(cuda_like.describe, H100), recognise=recognise, native=True
)
