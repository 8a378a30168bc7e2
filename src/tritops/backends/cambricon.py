"""Cambricon MLUs."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from tritops.backends.defaults import LEFT_TO_VENDOR
from tritops.engines.elementwise.pointwise import Functor, IterationSpace, Operand
from tritops.runtime import triton_private
from tritops.runtime.backend import Backend
from tritops.runtime.compilation.variants import Variant
from tritops.runtime.device import Device
from tritops.runtime.driver import Driver, Handle
from tritops.runtime.dtypes import ALL
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import Planner

# One that the on-chip memory cannot hold does not compile, and the next is tried.
BLOCKS = (131072, 65536, 16384, 4096)

TYPICAL = Device(
    cores=48,  # Assumed. A real device gives its own count.
    lanes=256,  # There are no warps. This gives tiles of 2,048 to 8,192 elements.
    max_warps=1,  # The only other value is 4, which takes four cores.
    shared_bytes=64 << 10,  # Unknown, so cautious.
    max_programs=65535,
    max_block=BLOCKS[0],
    persistent=True,
    dtypes=ALL - {torch.float64},  # A tensor that is labelled float64 holds float32 data.
)


def describe(index: int) -> Device:
    properties = torch.get_device_module("mlu").get_device_properties(index)
    dtypes = TYPICAL.dtypes if properties.major >= 5 else TYPICAL.dtypes - {torch.bfloat16}
    return dataclasses.replace(TYPICAL, cores=properties.multi_processor_count, dtypes=dtypes, name=properties.name)


def configure(variant: Variant, compiled: triton_private.CompiledKernel, index: int) -> Handle:
    """Programs of one core run as whole clusters, if they all fit at once or use the cluster's shared memory."""
    metadata, properties = compiled.metadata, triton_private.device_properties(index)
    if metadata.num_warps > 1:
        return Handle(threads=metadata.num_warps)
    cores = properties["core_num_per_cluster"]
    programs = TYPICAL.max_programs if metadata.promote_shared else cores * properties["cluster_num"]
    return Handle(threads=1, cluster_cores=cores, cluster_programs=programs)


# As in FlagTree's third_party/cambricon/backend/driver.py at commit 0bb47ea.
DRIVER = Driver(
    "libcndrv.so",
    invoke="cnInvokeKernel",
    get_context="cnCtxGetCurrent",
    set_context="cnCtxSetCurrent",
    configure=configure,
)


def in_blocks_of(block: int, generic: Planner, plan: Builder, *arguments: object) -> Tensor:
    """A pointwise op on flat memory, if every core gets a whole block or there is no smaller one."""

    def apply(plan: Builder, functor: Functor, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
        require(outputs[0].numel >= (1 if block == BLOCKS[-1] else block * plan.device.cores), "too small")
        space = IterationSpace(functor, outputs, inputs)
        require(len(space.sizes) == 1, "not flat")
        space.launch_flat(plan, block, warps=1, wide=True)

    return generic(plan, *arguments, apply=apply)


BY_SIZE = [functools.partial(in_blocks_of, block) for block in BLOCKS]

BACKEND = Backend(
    "cambricon",
    "mlu",
    "PrivateUse1",
    TYPICAL,
    describe,
    plugin="torch_mlu",
    driver=DRIVER,
    math=("mlu",),
    left_to_vendor=LEFT_TO_VENDOR,
    specialised=dict.fromkeys(("threshold", "threshold_", "threshold_backward"), BY_SIZE),
)
