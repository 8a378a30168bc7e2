"""A whole port, for an imaginary chip."""

import dataclasses

import torch

from tritops.backends import Backend, Device
from tritops.engines import pointwise
from tritops.runtime.builder import Builder
from tritops.runtime.errors import require
from tritops.runtime.registry import Planner
from tritops.runtime.specs import Tensor

TYPICAL = Device(cores=8, lanes=64, max_warps=4, shared_bytes=64 << 10, persistent=True, pointer_tables=False)


def describe(index: int) -> Device:
    properties = torch.get_device_module("acme").get_device_properties(index)
    return dataclasses.replace(TYPICAL, cores=properties.cores, name=properties.name)


def long_tanh(generic: Planner, plan: Builder, x: Tensor) -> Tensor:
    require(x.numel > 50_000, "short")  # Declines the call to the generic planner.
    plan.prefer(pointwise.FLAT, vectors=4)
    return generic(plan, x)


BACKEND = Backend(
    "acme",
    device_type="acme",
    dispatch_key="PrivateUse1",
    typical=TYPICAL,
    describe=describe,
    plugin="torch_acme",
    left_to_vendor=("mm", "addmm"),
    specialised={"tanh": [long_tanh]},
)
