"""T-Head PPUs, on their own build of torch."""

from tritops.backends import cuda_like
from tritops.runtime.device import Device

TYPICAL = Device(
    cores=64,  # Assumed. A real device gives its own count, and its shared memory.
    lanes=32,
    max_warps=8,  # Unknown, so cautious.
    shared_bytes=32 << 10,
    max_programs=65535,  # Unknown, so cautious.
    pointer_tables=False,  # Unknown, so cautious.
)

BACKEND = cuda_like.backend("thead", TYPICAL, math=("ppu", "cuda"))
