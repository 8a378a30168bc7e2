"""MetaX GPUs, on their own build of torch."""

from tritops.backends import cuda_like
from tritops.runtime.device import Device

TYPICAL = Device(
    cores=64,  # Assumed. A real device gives its own count, and its shared memory.
    lanes=64,
    max_warps=8,  # The compiler allows 16, but the C550 is reported to stop at 512 threads.
    shared_bytes=32 << 10,
    max_programs=65535,  # Unknown, so cautious.
    pointer_tables=False,  # Unknown, so cautious.
)

BACKEND = cuda_like.backend("metax", TYPICAL, math=("cuda",))
