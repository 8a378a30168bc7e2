"""Anti-aliased interpolation of images with Lanczos's filter of three lobes, and its gradient."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tritops.engines.pooling import interpolation
from tritops.ops.nn.upsampling import SCALES
from tritops.ops.spatial import filtered_upsampling
from tritops.runtime import torch_private
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

FILTER = interpolation.Filter(3, lambda distance: np.sinc(distance) * np.sinc(distance / 3) * (distance < 3))
LANCZOS = functools.partial(interpolation.antialiased, FILTER)


def forward(plan: Builder, *arguments: Any) -> Tensor:
    return filtered_upsampling.forward(LANCZOS, plan, *arguments)


def backward(plan: Builder, *arguments: Any) -> Tensor:
    return filtered_upsampling.backward(LANCZOS, plan, *arguments)


if torch_private.schemas("_upsample_lanczos2d_aa"):  # Older releases lack it.
    op("_upsample_lanczos2d_aa", exact=SCALES)(forward)
    op("_upsample_lanczos2d_aa_backward", exact=SCALES)(backward)
