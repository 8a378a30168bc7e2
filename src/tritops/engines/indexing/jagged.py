"""Copies between sequences that lie end to end, as offsets mark them, and a batch of them padded to one length."""

from __future__ import annotations

import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, MatrixShape, locate, operand
from tritops.engines.indexing.gather import assert_in_bounds
from tritops.engines.language import Pointer, Scalar, convert, kernel, program_id, unravel
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two
from tritops.runtime.planning.builder import Argument, Builder, constant_fields, pointer
from tritops.runtime.planning.specs import Tensor

MAX_COLUMNS = 256  # Of a tile. Longer runs of memory are no faster, and each width is a variant.


@kernel
def copy_sequences(
    pid: Scalar,
    offsets: Pointer,
    sequences: Scalar,
    padding: Scalar,
    padded: Matrices,
    jagged: Matrices,
    block: MatrixShape,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one tile of the padded rows, whichever sequences they are of, and reads each element once.

    With a `padding` it writes them, and without one it reads them.
    """
    across, down = unravel(program_id(pid, WIDE), (tl.cdiv(padded.shape.columns, block.columns),))
    columns = across * block.columns + tl.arange(0, block.columns)
    position, sequence = unravel(down * block.rows + tl.arange(0, block.rows), (padded.shape.rows,))
    exists = sequence < sequences
    start, end = tl.load(offsets + sequence, exists, other=0), tl.load(offsets + sequence + 1, exists, other=0)
    in_bounds = (start >= 0) & (start <= end) & (end <= jagged.shape.rows)
    assert_in_bounds(in_bounds, exists)
    row = tl.where(in_bounds & (position < end - start), start.to(position.dtype) + position, jagged.shape.rows)
    in_padded, padded_mask = locate(padded, sequence[:, None], position, columns)
    in_jagged, jagged_mask = locate(jagged, 0, row, columns)
    if padding is None:
        tl.store(in_jagged, tl.load(in_padded, jagged_mask), jagged_mask)
    else:
        tile = tl.load(in_jagged, jagged_mask, other=convert(padding, jagged.data.dtype.element_ty))
        tl.store(in_padded, tile, padded_mask & exists[:, None])


def copy(plan: Builder, padded: Tensor, jagged: Tensor, offsets: Tensor, padding: Argument | None) -> None:
    """To the padded batch if there is a `padding`, and else from it. What lies past its length is left out."""
    (sequences, length, width), small = padded.shape, max(padded.numel, jagged.numel) <= SMALL
    columns = 16 if small else min(power_of_two(width), MAX_COLUMNS)
    block = MatrixShape(plan.device.block(4, 16) // columns, columns)
    plan.launch(
        copy_sequences,
        ceil_div(sequences * length, block.rows) * ceil_div(width, block.columns),
        pointer(offsets, 1),
        sequences,
        padding,
        *(operand(x, small) for x in (padded, jagged.unsqueeze(0))),
        constant_fields(block),
        WIDE=needs_wide(padded, jagged),
    )
