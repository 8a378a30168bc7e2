"""The two ways in which a serving op can run, each of which must agree with a test's own reference."""

import contextlib
import dataclasses

import pytest
import torch

import tritops
from tests.support import ON_GPU, fused_by_us, setting
from tritops import backends
from tritops.dispatch import custom_ops, switch

HALF, BRAIN, SINGLE = DTYPES = torch.float16, torch.bfloat16, torch.float32


def kernels(*names):
    return fused_by_us(*names, real_tiles=True)


@contextlib.contextmanager
def on_three_cores(*names):
    """The kernels, planned for a device so small that a program takes several tiles of a modest call."""
    usual = setting([], real_tiles=True)
    backend = usual.target.platform.backend
    few = dataclasses.replace(backend.typical, cores=3)
    platform = backends.connect(dataclasses.replace(backend, typical=few, describe=lambda _: few), not ON_GPU)
    tritops.reset_stats()
    with switch.applied(dataclasses.replace(usual, target=dataclasses.replace(usual.target, platform=platform))):
        yield
    assert all(tritops.stats()[name].served and not tritops.stats()[name].handed_back for name in names)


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
