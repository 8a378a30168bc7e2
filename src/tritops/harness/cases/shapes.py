"""Which cases to time: each op's default dtypes and shapes, or the user's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from tritops.dispatch import selection
from tritops.harness.cases import from_schema
from tritops.harness.cases.recipe import recipe_for
from tritops.runtime.device import Device
from tritops.runtime.dtypes import ALL, FLOAT8S, dtype_name
from tritops.runtime.planning.specs import Shape
from tritops.runtime.process import storage

MAX_ELEMENTS = 1 << 40
_DTYPES = {dtype_name(dtype): dtype for dtype in sorted(ALL, key=str)}
_DTYPES |= {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


def parse_dtype(name: str) -> torch.dtype:
    if (dtype := _DTYPES.get(name.lower().removeprefix("torch."))) is None:
        raise ValueError(f"no dtype is named {name!r}; the dtypes are {', '.join(_DTYPES)}")
    return dtype


def _is_shape(shape: object) -> bool:
    sizes = shape if isinstance(shape, list) else []
    return bool(sizes) and all(type(size) is int and size > 0 for size in sizes) and math.prod(sizes) <= MAX_ELEMENTS


def read(path: Path) -> dict[str, list[Shape]]:
    """A YAML or JSON mapping from names or globs to lists of shapes."""
    content = storage.read_yaml(path)
    if not isinstance(content, dict) or not content:
        raise storage.FileError(f"{path} must map op names to lists of shapes, as in `add: [[1024, 768]]`")
    found: dict[str, list[Shape]] = {}
    for pattern, shapes in content.items():
        if not isinstance(shapes, list) or not shapes or not all(map(_is_shape, shapes)):
            raise storage.FileError(
                f"{path}: {pattern!r} needs a list of shapes of 1 to 2^40 elements, as in [[1024, 768]]"
            )
        try:
            names = sorted({op.name for op in selection.select([str(pattern)], None)})
        except ValueError as error:
            raise storage.FileError(f"{path}: {error}") from None
        for name in names:
            found.setdefault(name, []).extend(map(tuple, shapes))
    return found


def choose(
    name: str, device: Device, dtypes: Sequence[torch.dtype], user_shapes: Mapping[str, Sequence[Shape]], quick: bool
) -> list[from_schema.Case]:
    """The interpreter takes the shapes that are meant for checking, since the others would take hours."""
    defaults = recipe_for(name).shapes.checked if device.is_cpu else recipe_for(name).shapes.timed
    shapes = dict.fromkeys(user_shapes.get(name) or (defaults[:2] if quick else defaults))
    usual = [dtype for dtype in recipe_for(name).dtypes if dtype in device.dtypes | FLOAT8S]  # fp8 needs only bytes.
    dtypes = dtypes or usual[: 1 if quick else None]
    return [from_schema.Case(name, dtype, shape) for dtype in dict.fromkeys(dtypes) for shape in shapes]
