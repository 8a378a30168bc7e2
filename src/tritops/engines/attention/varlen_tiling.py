"""The tiles and the splits of attention over packed sequences and paged caches."""

from __future__ import annotations

from typing import NamedTuple

from tritops.engines.attention.decode import MAX_STREAMED, PROGRAMS_PER_CORE, UNSPLIT
from tritops.engines.attention.flash import Tiling
from tritops.engines.gemm.tiling import MIN_DOT_SIDE
from tritops.engines.layout import ceil_div, power_of_two
from tritops.runtime.device import Device
from tritops.runtime.errors import require
from tritops.runtime.planning.sizes import greatest, least

MAX_SPLITS = 256  # Enough for one head of one sequence to fill the device.
FEW_ROWS = 32  # Up to so many rows, a program waits for memory rather than for its products.
TILE_BYTES = 8 << 10  # Of keys in one step of such a program. A core then holds enough of them to avoid a last wave.
SMALL_TILING = Tiling(warps=4, stages=1, held=MIN_DOT_SIDE, streamed=MIN_DOT_SIDE)


class Heads(NamedTuple):
    """What decides how much room a row takes. The widths are padded to powers of two."""

    key_width: int
    value_width: int
    itemsize: int

    @property
    def width(self) -> int:
        return max(self.key_width, self.value_width)


def _fitted(device: Device, heads: Heads, tiling: Tiling, held_copies: int = 1) -> Tiling:
    """With fewer stages and then shorter tiles until it fits the device."""
    warps, stages, held, streamed = tiling
    if heads.itemsize > 2:  # The operands of an fp32 product pass through registers.
        warps, held, streamed = (8, MIN_DOT_SIDE, 32) if heads.width > 64 else (4, min(held, 32), 32)

    def lacks_memory() -> bool:
        rows = held_copies * held + stages * streamed
        return rows * (heads.key_width + heads.value_width) * heads.itemsize > device.shared_bytes

    while lacks_memory() or max(held, streamed) * max(heads.width, min(held, streamed)) > device.max_block:
        if stages > 1 and lacks_memory():
            stages -= 1
        else:
            require(max(held, streamed) > MIN_DOT_SIDE, "the heads are too wide")
            held, streamed = (held, streamed // 2) if streamed >= held else (held // 2, streamed)
    return Tiling(warps, stages, held, streamed)


def for_forward(device: Device, heads: Heads, rows: int) -> Tiling:
    """`rows` is the most that a sequence has. Prompts get the tiles of `flash`, and tokens short ones."""
    most_held = 32 if heads.width > 256 else 128 if heads.width > 64 else 64
    held = int(least(greatest(power_of_two(rows), MIN_DOT_SIDE), most_held))
    if held == MIN_DOT_SIDE and heads.width > 256:  # Two programs with short pipelines then share a core.
        return _fitted(device, heads, Tiling(4, 2, held, 32))
    if held <= FEW_ROWS:
        streamed = min(max(TILE_BYTES // (heads.width * heads.itemsize), 32), MAX_STREAMED)
    else:
        streamed = 64 if heads.width <= 128 else 32
    needs_registers = held * heads.value_width > 8192 or heads.width > 256  # Four warps would spill on sm_90.
    return _fitted(device, heads, Tiling(8 if needs_registers else 4, 3, held, streamed))


def for_backward(device: Device, heads: Heads, holds_keys: bool) -> Tiling:
    """A tile of keys has two sums, and so fewer registers to spare."""
    if heads.width <= 64:
        return _fitted(device, heads, Tiling(4, 3, 64, 32 if holds_keys else 64))
    if heads.width <= 128:
        return _fitted(device, heads, Tiling(8, 3, 128, 32 if holds_keys else 64))
    return _fitted(device, heads, Tiling(8, 3, 32, 32), held_copies=2)


def split_count(device: Device, tiling: Tiling, programs: int, reach: int) -> int:
    """As many as fill the device without a second wave, if `programs` share each and `reach` keys may be seen."""
    if reach <= UNSPLIT:
        return 1
    shortest = max(tiling.streamed, 4 * tiling.held)  # A split then reads more than its partial sums take.
    resident = device.cores * (PROGRAMS_PER_CORE if tiling.warps == 4 else 1)
    return greatest(least(resident // programs, ceil_div(reach, shortest)), 1)
