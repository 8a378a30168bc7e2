"""Which Triton is installed. Importing this module refuses one that cannot compile our kernels."""

import re

import triton

from tritops.runtime.errors import UnsupportedTriton

OLDEST = (3, 4)  # Before it, the front end cannot branch on the constants inside a tuple, as every kernel does.
RELEASE = tuple(int(part) for part in re.findall(r"\d+", triton.__version__)[:2])

if RELEASE < OLDEST:
    raise UnsupportedTriton(f"tritops needs Triton {OLDEST[0]}.{OLDEST[1]} or later, and this is {triton.__version__}")
