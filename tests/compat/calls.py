"""A call of each of the drop-ins' further ops, for the tests that cover every op or kernel."""

import torch
import triton

from tests.support import DEVICE
from tritops.compat import flag_gems

own = torch.ops.tritops


@flag_gems.pointwise_dynamic(is_tensor=[True, True, False], promotion_methods=[(0, 1, "DEFAULT")])
@triton.jit
def axpy(x, y, alpha):
    return x + y * alpha


def filled(*shape, dtype):
    return (torch.rand(shape, device=DEVICE) + 0.5).to(dtype)


def large_calls(empty):
    def lists(count, dtype=torch.float32):
        return [[empty(5000, dtype=dtype), empty(9, dtype=dtype)] for _ in range(count)]

    def single(dtype=torch.float32):
        return empty(1, dtype=dtype).fill_(0 if dtype is torch.int32 else 2)

    flag, count, patience = (single(torch.int32) for _ in range(3))

    def vector():
        return empty(2, dtype=torch.float32).fill_(1)

    adam, halves = (0.1, 1.0, 0.9, 0.99, 1e-8, 0.1), lists(2, torch.half)
    singles, codes = [[single(), single()] for _ in range(3)], lists(1, torch.uint8)
    on_device = single(), single(torch.int32).fill_(1), single(), single()
    lamb = 0.1, 1.0, 1.0, 0.9, 0.99, 1e-6, 0.1
    return [
        (own.apex_adam_fp8_.default, flag, *halves[:1], *codes, *lists(3), *singles, *adam, True, True, False),
        (own.apex_adagrad_.default, flag, *lists(3), 0.1, 1e-10, 0.1, True),
        (own.apex_novograd_.default, flag, *lists(3), vector(), *adam, True, True, True, True),
        (
            own.apex_lamb_.default,
            flag,
            *lists(4),
            [],
            single(),
            *[None] * 4,
            *lamb[:-1],
            0.0,
            False,
            False,
            False,
            False,
        ),
        (own.apex_lamb_.default, flag, halves[0], *lists(3), halves[1], single(), *on_device, *lamb, *[True] * 4),
        (own.apex_lamb_stage1_.default, flag, *lists(5), vector(), single(), 1.0, 0.9, 0.99, 1e-6, 1.0),
        (own.apex_lamb_stage2_.default, flag, *lists(2), vector(), vector(), 0.1, True),
        (own.apex_axpby_.default, flag, *lists(2, torch.half), *lists(1), 0.3, 2.0, True, True),
        (own.apex_l2norm_scale_.default, flag, *lists(2), 0.3, True),
        (own.apex_update_scale_.default, single(), count, patience, single(), 2.0, 0.5, 100, 2),
        (own.apex_fp8_scales_.default, flag, *lists(3), 448.0, 0.0, True),
        (own.apex_e8m0_scales_.default, *lists(1, torch.bfloat16), *lists(1, torch.uint8)),
        (own.user_pointwise.default, axpy._name, [single(), halves[0][0]], [0.5], lists(1)[0][:1], [0]),
    ]
