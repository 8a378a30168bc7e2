"""Between fp32 and the bytes of fp8, by integer arithmetic, so that every device rounds as PyTorch does."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import Tile

# Triton's types describe the formats. Those with a larger bias have no -0, and that code is their only NaN.
FORMATS = {
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.float8_e5m2fnuz: tl.float8e5b16,
}
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def encode(x: Tile, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr, LARGEST: tl.constexpr) -> Tile:
    """The byte of the nearest fp8 value, with ties to even. As in CUDA's casts, what is too large saturates."""
    DROPPED: tl.constexpr = 23 - MANTISSA_BITS
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 127 + LEAST_EXPONENT)
    # The last place of this power of two is the fp8 value's, so adding it rounds and leaves the digits in the low bits.
    power = (exponent + DROPPED) << 23
    digits = (magnitude + power.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - power
    code = ((exponent - (127 + LEAST_EXPONENT)) << MANTISSA_BITS) + digits
    return tl.where(x == x, code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80), 0x7F)


@triton.jit
def to_float8(x: Tile, FORMAT: tl.constexpr, LIMIT: tl.constexpr) -> Tile:
    """Larger magnitudes become LIMIT. If that is one step past the largest value, its code is infinity's or NaN's."""
    code = encode(x, FORMAT.fp_mantissa_width, 1 - FORMAT.exponent_bias, LIMIT)
    if FORMAT == tl.float8e4b8 or FORMAT == tl.float8e5b16:
        code = tl.where(x == x, tl.where((code == 0x80) & (tl.abs(x) < 1), 0, code), 0x80)
    else:
        code |= x.to(tl.int32, bitcast=True) >> 24 & 0x80  # NaN keeps its sign too.
    return code


@triton.jit
def from_float8(byte: Tile, FORMAT: tl.constexpr) -> Tile:
    DIGITS: tl.constexpr = FORMAT.fp_mantissa_width
    code = byte.to(tl.int32)
    if FORMAT == tl.float8e5:
        x = (code << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        magnitude = code & 0x7F
        normal = (magnitude << (23 - DIGITS)) + ((127 - FORMAT.exponent_bias) << 23)
        subnormal = magnitude.to(tl.float32) * 2.0 ** (1 - FORMAT.exponent_bias - DIGITS)
        bits = tl.where(magnitude >> DIGITS == 0, subnormal.to(tl.int32, bitcast=True), normal) | code >> 7 << 31
        if FORMAT == tl.float8e4nv:
            bits = tl.where(magnitude == 0x7F, bits | _NAN_BITS, bits)
        else:
            bits = tl.where(code == 0x80, _NAN_BITS, bits)
        x = bits.to(tl.float32, bitcast=True)
    return x
