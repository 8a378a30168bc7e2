"""NVIDIA GPUs."""

import torch

from tritops.backends import cuda_like, usual
from tritops.runtime.device import Device

H100 = Device(cores=132, lanes=32, max_warps=32, shared_bytes=227 << 10)
# cuBLAS loses some calls of mm and addmm, which hand back the others.
SLOWER = tuple(name for name in usual.LEFT_TO_VENDOR if name not in ("mm", "addmm"))


def recognise() -> bool:
    """Triton compiles for Ampere and later."""
    return cuda_like.vendor() == "nvidia" and torch.cuda.get_device_capability() >= (8, 0)


BACKEND = cuda_like.backend("nvidia", H100, recognise=recognise, left_to_vendor=SLOWER, native=True)
