"""How a GEMM is cut into tiles. The rules that choose a `Config` are beside each kernel."""

from __future__ import annotations

from typing import NamedTuple

from tritops.engines.layout import ceil_div
from tritops.runtime.device import Device
from tritops.runtime.planning.specs import Shape

MIN_DOT_SIDE = 16  # `tl.dot` takes no tile with a shorter side.

BATCH, ROWS, COLUMNS = range(3)  # The dimensions of an operand, which is always a batch of matrices.


class GemmShape(NamedTuple):
    """`batch` products of an m x k matrix and a k x n one: a whole problem, a block of it, or a count of blocks."""

    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(result_shape: Shape, a_shape: Shape) -> GemmShape:
        batch, m, n = result_shape
        return GemmShape(batch, m, n, a_shape[COLUMNS])

    @property
    def sides(self) -> list[int]:
        return [self.m, self.n, self.k]

    def output_tiles(self, block: GemmShape) -> int:
        return ceil_div(self.batch, block.batch) * ceil_div(self.m, block.m) * ceil_div(self.n, block.n)

    def halve_m_or_n(self) -> GemmShape:
        """Whichever is longer."""
        return self._replace(n=self.n // 2) if self.n > self.m else self._replace(m=self.m // 2)

    def halve_longest_side(self) -> GemmShape:
        sides = self.sides
        sides[sides.index(max(sides))] //= 2
        return GemmShape(self.batch, *sides)


class Config(NamedTuple):
    block: GemmShape  # What a program multiplies in one step along K. In a kernel its fields are constants.
    warps: int
    stages: int
    splits: int  # The programs that share an output tile's sum along K.


def stage_bytes(block: GemmShape, itemsize: int) -> int:
    """The shared memory for one stage of the software pipeline, which holds a tile of each operand."""
    return (block.m + block.n) * block.k * itemsize


def stages_that_fit(wanted: int, device: Device, block: GemmShape, itemsize: int) -> int:
    return min(wanted, device.shared_bytes // stage_bytes(block, itemsize))
