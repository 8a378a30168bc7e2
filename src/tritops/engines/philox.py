"""Random bits from the state that `Builder.random_state` draws."""

from __future__ import annotations

import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tile, Tuple


@triton.jit
def random_bits(state: Tuple, block: Scalar, BLOCK: tl.constexpr) -> Tile:
    """BLOCK uint32 values that no other block or call gets. `block` has 64 bits.

    Philox's counter is laid out as cuRAND's: the generator's offset, then a subsequence for every four values.
    """
    seed, offset, drawn = state
    seed += tl.load(drawn.to(tl.pointer_type(tl.int64)), drawn != 0, other=0)
    sequence = block * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    offset = tl.broadcast_to(offset // 4, sequence.shape)
    low, high = offset.to(tl.uint32), (offset >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, low, high, sequence.to(tl.uint32), (sequence >> 32).to(tl.uint32))
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
