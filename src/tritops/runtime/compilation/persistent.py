"""Runs any number of a kernel's programs on a smaller grid.

A kernel whose first parameter is `pid` allows this. It gets None when the hardware numbers its programs, and otherwise
the id of the program that it stands for. Any other kernel must keep within `Device.grid` by itself.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritops.runtime.triton_private import Specialisation


def _name(specialisation: Specialisation) -> str:
    return f"tritops_{specialisation.constants['KERNEL'].__name__}_persistent"


@triton.jit(repr=_name)
def persistent(arguments: tl.tuple, programs: tl.tensor, KERNEL: tl.constexpr) -> None:
    for iteration in range(tl.cdiv(programs - tl.program_id(0), tl.num_programs(0))):
        KERNEL(tl.program_id(0) + iteration * tl.num_programs(0), *arguments)
