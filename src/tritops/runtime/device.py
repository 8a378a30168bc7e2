"""The limits that tiling rules read, so that no engine tests a vendor's name."""

import functools
from dataclasses import dataclass

import torch

from tritops.runtime.dtypes import ALL


@dataclass(frozen=True)
class Device:
    cores: int  # Multiprocessors that run programs side by side.
    lanes: int  # Threads in a warp. A chip without warps gives the width at which its vector unit is kept busy.
    max_warps: int
    shared_bytes: int  # On-chip memory that one program may use.
    max_programs: int = 2**31 - 1
    max_block: int = 1 << 20  # Elements in one tile. Triton itself allows no more than this.
    persistent: bool = False  # A launch has at most one program for each core, and the programs loop.
    dtypes: frozenset[torch.dtype] = ALL
    pointer_tables: bool = True  # A kernel may follow an address that it has loaded.
    architecture: str = ""  # Selects among a backend's specialised kernels.
    name: str = ""  # Tuning results are kept under it.
    is_cpu: bool = False  # ATen's CPU kernels give a few saved statistics other shapes and dtypes than its GPU ones.

    float8_dots: frozenset[torch.dtype] = frozenset()  # Matrix units multiply these. Other fp8 is widened first.

    # The most threads that PyTorch's random kernels launch, which decides each element's number. With 0 we draw others.
    philox_threads: int = 0

    def __post_init__(self) -> None:
        for field, least in (("lanes", 32), ("max_warps", 1), ("max_block", 1024)):
            if (value := getattr(self, field)) < least or value & value - 1:
                raise ValueError(f"{field} must be a power of two and at least {least}, not {value}")
        if min(self.cores, self.max_programs) < 1:
            raise ValueError("a device needs at least one core and one program")

    @functools.cached_property
    def grid(self) -> int:
        """The most programs in one launch."""
        return min(self.cores, self.max_programs) if self.persistent else self.max_programs

    def block(self, warps: int, per_thread: int) -> int:
        """The tile in which each thread holds `per_thread` elements, with as many of `warps` as the device allows."""
        return min(self.lanes * min(warps, self.max_warps) * per_thread, self.max_block)
