"""Which calls of the rarer ops are served by default on NVIDIA."""

import pytest
import torch

from tests.support import DEVICE, plan_for
from tritops.backends import nvidia

aten = torch.ops.aten


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def longs(*shape):
    return empty(*shape, dtype=torch.int64)


def convolution(channels, groups, side):
    return empty(2, channels, side, side), empty(channels, channels // groups, 3, 3), [3, 3], None, [1, 1], [1, 1]


def warp(channels):
    return *[empty(16, channels, 96, 96)] * 2, empty(16, 96, 96, 2), 0, 0, False, [True, True]


# An overload, its arguments for some size, a size that is served, and those that are handed back.
RULES = [
    (aten.aminmax.default, lambda n: (empty(1024, n), 1), 8192, [8191]),
    (aten.median.dim, lambda n: (empty(4096, n), 1), 1024, [16, 600, 2048]),
    (aten.kthvalue.default, lambda n: (empty(n, 1024), 7), 4096, [32]),
    (aten.mode.default, lambda n: (empty(2, n),), 1 << 19, [128, 1 << 21]),
    (aten.equal.default, lambda n: (empty(n), empty(n)), 1 << 22, [4096]),
    (aten.bincount.default, lambda n: (longs(1 << 22), None, n), 1 << 18, [0, 1 << 22]),
    (aten.linalg_cross.default, lambda n: (empty(n, 3), empty(n, 3)), 1024, [1 << 20]),
    (aten._pdist_forward.default, lambda n: (empty(n, n),), 512, [32, 2048]),
    (aten.unique_dim.default, lambda n: (longs(1000, n), 0), 2, [8]),
    (aten.nonzero_static.default, lambda n: (empty(n), 16), 4096, [1 << 23]),
    (aten.embedding_renorm_.default, lambda n: (empty(8, 1024), longs(n), 1.5, 2.0), 4096, [8192]),
    (aten._embedding_bag.default, lambda n: (empty(100, 64), longs(4096), longs(n)), 512, [2]),
    (aten.channel_shuffle.default, lambda n: (empty(2, 6, 4, 4), n), 2, [1, 6]),
    (aten.grid_sampler_2d_backward.default, warp, 3, [64]),
    (aten._thnn_fused_gru_cell.default, lambda n: (*[empty(999, 3 * n)] * 2, empty(999, n)), 1024, [1023]),
    (aten._embedding_bag.default, lambda n: (empty(9, n).bfloat16(), longs(1 << 15), longs(4096)), 136, [134]),
    (aten.put_.default, lambda n: (empty(n), longs(n), empty(n)), 4096, [1 << 22]),
    (aten.max_unpool2d.default, lambda n: (empty(n, 8, 8), longs(n, 8, 8), [2048 // n, 4096]), 256, [8]),
    (aten.slow_conv_dilated2d.default, lambda n: convolution(64, 1, n), 16, [64]),
    (aten._conv_depthwise2d.default, lambda n: (*convolution(64, 64, n), [1, 1]), 16, [128]),
]


@pytest.mark.parametrize("overload, arguments, served, handed_back", RULES, ids=[str(rule[0]) for rule in RULES])
def test_a_rule_hands_back_only_by_default(overload, arguments, served, handed_back):
    def is_served(size, everything):
        return bool(plan_for(nvidia.BACKEND, nvidia.H100, overload, *arguments(size), everything=everything).launches)

    assert is_served(served, False)
    assert all(is_served(size, True) and not is_served(size, False) for size in handed_back)
