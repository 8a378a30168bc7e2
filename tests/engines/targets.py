"""The GPUs for which tests compile kernels ahead of time."""

import dataclasses

from tests.support import plan_for
from tritops import backends
from tritops.runtime.execution import cuda
from tritops.runtime.triton_private import GPUTarget, compile_variant

NVIDIA, AMD = backends.choose("nvidia"), backends.choose("amd")


def nvidia(capability, kilobytes):
    float8_dots = NVIDIA.typical.float8_dots if capability >= 90 else frozenset()
    device = dataclasses.replace(NVIDIA.typical, shared_bytes=kilobytes << 10, float8_dots=float8_dots)
    return GPUTarget("cuda", capability, 32), NVIDIA, device


def amd(name, kilobytes):
    return (
        GPUTarget("hip", name, 64),
        AMD,
        dataclasses.replace(AMD.typical, shared_bytes=kilobytes << 10, architecture=name),
    )


TARGETS = {"sm_80": nvidia(80, 163), "sm_90": nvidia(90, 227), "sm_100": nvidia(100, 227)}
TARGETS |= {"gfx90a": amd("gfx90a", 64), "gfx942": amd("gfx942", 64), "gfx950": amd("gfx950", 160)}


def variants_for(target, overload, /, *args, **kwargs):
    return [launch.variant for launch in plan_for(*TARGETS[target][1:], overload, *args, **kwargs).launches]


def build(variant, target):
    architecture, backend, device = TARGETS[target]
    compiled = compile_variant(variant, architecture, backend.math)
    assert compiled.metadata.shared <= device.shared_bytes
    if backend is NVIDIA:
        assert cuda.verified_abi(variant, compiled).threads == 32 * variant.warps
        assert not cuda.is_miscompiled(compiled.asm["ptx"])
    return compiled
