"""Whether a launch keeps within a device's limits."""

from __future__ import annotations

import functools
import math
import re

import torch

from tritops.runtime import triton_private
from tritops.runtime.compilation.variants import Variant, Word
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL, TRITON_NAMES
from tritops.runtime.planning.plan import Launch

_IN_IR = {torch.float64: "f64", torch.int64: "i64", torch.bfloat16: "bf16", torch.float16: "f16"}


class LimitError(Exception):
    """A plan asks for more than its device has. In a rehearsal it is raised to the caller."""


@functools.cache
def declared_dtypes(variant: Variant) -> frozenset[torch.dtype]:
    """The dtypes among a kernel's arguments and constants."""
    types = [
        triton_private.parse_type(leaf.type.strip("*")) if isinstance(leaf, Word) else leaf.value
        for _, leaf in variant.leaves()
    ]
    known = {triton_private.parse_type(name): dtype for dtype, name in TRITON_NAMES.items()}
    return frozenset(known[kind] for kind in types if isinstance(kind, triton_private.dtype) and kind in known)


@functools.cache
def _breach_in_code(variant: Variant, device: Device) -> str | None:
    """Only Triton's front end can tell what a kernel's body uses."""
    if device.dtypes == ALL and device.pointer_tables and device.max_block == Device.max_block:
        return None
    code = triton_private.front_end(variant)
    # Attributes, such as `tt.divisibility = 16 : i64`, and names are no arithmetic.
    arithmetic = re.sub(r"\{.*?\}|\".*?\"", "", code)
    for dtype in ALL - device.dtypes:
        if dtype in _IN_IR and re.search(rf"(?<![a-z0-9])(\d+x)*{_IN_IR[dtype]}\b", arithmetic):
            return f"computes in {dtype}"
    if not device.pointer_tables and "tt.int_to_ptr" in code:
        return "follows an address that it has loaded"
    tiles = [math.prod(map(int, shape.split("x")[:-1])) for shape in re.findall(r"tensor<((?:\d+x)+)", code)]
    if max(tiles, default=1) > device.max_block:
        return f"has a tile of {max(tiles)} elements, where {device.max_block} fit"
    return None


def check(launch: Launch, device: Device) -> None:
    variant = launch.variant
    if launch.programs > device.grid:
        breach: str | None = f"has {launch.programs} programs, where {device.grid} fit"
    elif variant.warps > device.max_warps:
        breach = f"has {variant.warps} warps, where {device.max_warps} fit"
    else:
        breach = _breach_in_code(variant, device)
    if breach:
        raise LimitError(f"the kernel {variant.name} {breach}, which breaks the limits of {device.name}")
