"""NVIDIA GPUs."""

import torch

from tritops.backends import cuda_like
from tritops.runtime.device import Device

H100 = Device(cores=132, lanes=32, max_warps=32, shared_bytes=227 << 10)


def recognise() -> bool:
    """Triton compiles for Ampere and later."""
    return cuda_like.vendor() == "nvidia" and torch.cuda.get_device_capability() >= (8, 0)


BACKEND = cuda_like.backend("nvidia", H100, recognise=recognise, left_to_vendor=(), native=True)
