"""The two ways in which a serving op can run, each of which must agree with a test's own reference."""

import contextlib

import pytest
import torch

import tritops
from tests.support import fused_by_us
from tritops.dispatch import custom_ops

HALF, BRAIN, SINGLE = DTYPES = torch.float16, torch.bfloat16, torch.float32


def kernels(*names):
    return fused_by_us(*names, real_tiles=True)


@contextlib.contextmanager
def fallbacks(*names):
    """As on a device that has no backend."""
    tritops.reset_stats()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(custom_ops, "_default", lambda: None)
            custom_ops.forget()
            yield
    finally:
        custom_ops.forget()
    assert not set(names) & set(tritops.stats())


WAYS = kernels, fallbacks
each_way = pytest.mark.parametrize("way", WAYS)


def assert_rounded(actual, exact, roundings=1):
    """Within so many roundings to its own dtype, or a few to fp32, at the scale of the largest value."""
    scale = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
    unit = max(torch.finfo(actual.dtype).eps, 8 * torch.finfo(SINGLE).eps)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=0, atol=roundings * unit * scale, equal_nan=True)
