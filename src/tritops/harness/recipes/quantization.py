"""Fake quantization, to a grid that about a tenth of the values overshoot. A channel is a row."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, add, recipe

LEVELS = {"quant_min": -128, "quant_max": 127}


def grid(make: Inputs) -> NamedArguments:
    count = make.shape[0] if "channel" in make.name else 1
    zero_point = make.uniform(-9, 9, count)
    return {
        "self": make.terms(*make.shape),
        "scale": make.uniform(0.015, 0.025, count),
        "zero_point": zero_point if "learnable" in make.name else zero_point.int(),
        "fake_quant_enabled": make.single(1, torch.int64),
        "axis": 0,
        "grad_factor": 0.5,
        **LEVELS,
    }


add("*fake_quantize_*", fit=grid)
add("_fake_quantize_learnable_*_backward", fit=grid, dtypes=(torch.float32,))
add("fake_quantize_per_tensor_affine_cachemask", fit=lambda make: grid(make) | {"scale": 0.02, "zero_point": 3})


@recipe("_fused_moving_avg_obs_fq_helper", dtypes=(torch.float32,))
def observer(make: Inputs) -> NamedArguments:
    """With a rate of one half the averages round alike whether or not a product and a sum are fused."""
    on = {name: make.single(1, torch.int64) for name in ("observer_on", "fake_quant_on")}
    averages = {"running_min": make.uniform(-3, -2, 1), "running_max": make.uniform(1, 2, 1), "averaging_const": 0.5}
    return {**grid(make), **on, **averages, "ch_axis": 0}
