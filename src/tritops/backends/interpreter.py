"""Triton's interpreter on CPU tensors, for tests and demonstrations."""

from tritops.backends.record import Backend
from tritops.runtime.device import Device
from tritops.runtime.platform import Interpreter

# A program costs a millisecond whatever its size, so this device has few cores and very wide warps.
DEVICE = Device(cores=2, lanes=256, max_warps=32, shared_bytes=1 << 30, is_cpu=True)

BACKEND = Backend(
    "interpreter", lambda: True, lambda: Interpreter(lambda _: DEVICE), DEVICE, automatic=False, everything=True
)
