"""Triton's interpreter on CPU tensors, for tests and demonstrations."""

from tritops.runtime.backend import Backend
from tritops.runtime.device import Device

# A program costs a millisecond whatever its size, so this device has few cores and very wide warps.
DEVICE = Device(cores=2, lanes=256, max_warps=32, shared_bytes=1 << 30, name="the interpreter", is_cpu=True)

BACKEND = Backend("interpreter", "cpu", "CPU", DEVICE, lambda _: DEVICE, native=True, automatic=False, everything=True)
