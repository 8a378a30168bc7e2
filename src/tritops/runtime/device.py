"""The limits that tiling rules read, so that no engine tests a vendor's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    cores: int  # Multiprocessors that run programs side by side.
    lanes: int  # Threads in a warp. Tiles are sized in elements a thread, so they scale with it.
    max_warps: int
    shared_bytes: int  # On-chip memory that one program may use.
    max_programs: int = 2**31 - 1
    is_cpu: bool = False  # ATen's CPU kernels give a few saved statistics other shapes and dtypes than its GPU ones.
