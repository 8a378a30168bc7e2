"""A kernel that writes back every kind of argument, by which a launcher is proven before it serves."""

from __future__ import annotations

import secrets
import struct
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritops.runtime.compilation.variants import Variant, const, variant_of, word
from tritops.runtime.execution.platform import Platform

BLOCK = 1024  # Every device takes a tile of this size.
GRIDS = (3, 8)  # Cambricon's driver is called in another way for a grid that fills whole clusters.
INTEGER, DOUBLE = -0x123456789ABCDEF, 1 / 3

Start = Callable[[int, bytes, int], None]  # Takes the number of programs, the words and the stream.


@triton.jit
def _store_halves(address: tl.tensor, value: tl.tensor) -> None:
    tl.store(address, value.to(tl.int32))
    tl.store(address + 1, (value >> 32).to(tl.int32))


@triton.jit(repr=lambda _: "tritops_launch_probe")
def launch_probe(
    out: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    nested: tl.tuple,
    integer: tl.tensor | None,
    pointer: tl.tensor,
    double: tl.tensor | None,
    ROW: tl.constexpr,
) -> None:
    """The sum needs every thread and the shared memory. `out` comes first, where a wrong layout harms it least."""
    real, inner = nested
    STEP, last = inner
    row = out + tl.program_id(0) * ROW
    tl.store(row, tl.sum(tl.arange(0, BLOCK) * STEP + first))
    tl.store(row + 1, tl.num_programs(0))
    tl.store(row + 2, real.to(tl.int32, bitcast=True))
    tl.store(row + 3, last)
    if integer is not None:
        _store_halves(row + 4, integer)
        _store_halves(row + 6, pointer.to(tl.int64))
        if double is not None:
            _store_halves(row + 8, double.to(tl.int64, bitcast=True))


class Probe:
    """The kernel as one device can take it, which may be without its 64-bit arguments."""

    def __init__(self, platform: Platform, index: int) -> None:
        self._platform, self._index, device = platform, index, platform.host.describe(index)
        self._grids = [min(programs, device.grid) for programs in GRIDS]
        self._wide = 0 if torch.int64 not in device.dtypes else 3 if torch.float64 in device.dtypes else 2
        self._row = 4 + 2 * self._wide
        wide = [word("i64", 1), word("*i32", 1), word("fp64", 1)][: self._wide] + [const(None)] * (3 - self._wide)
        nested = word("fp32", 1), (const(3), word("i32", 1))
        parameters = word("*i32", 1), word("i32", 1), const(BLOCK), nested, *wide, const(self._row)
        self.variant: Variant = variant_of(const(launch_probe), parameters, min(device.max_warps, 4), 1)

    def arrives_intact(self, start: Start) -> bool:
        return all(self._run(start, programs) for programs in self._grids)

    def _run(self, start: Start, programs: int) -> bool:
        platform, index = self._platform, self._index
        device = torch.device(platform.device_type, index)
        out = torch.empty_strided((programs * self._row,), (1,), dtype=torch.int32, device=device)
        first = -1 - secrets.randbits(16)  # The memory may still hold an earlier launch's answer.
        real, last = first / 7, first - 1
        wide = struct.pack("=qQd", INTEGER, out.data_ptr() + 4, DOUBLE)[: 8 * self._wide]
        start(programs, struct.pack("=Qqf4xq", out.data_ptr(), first, real, last) + wide, platform.stream(index))
        total = 3 * sum(range(BLOCK)) + BLOCK * first
        return platform.download(out) == (struct.pack("=iifi", total, programs, real, last) + wide) * programs
