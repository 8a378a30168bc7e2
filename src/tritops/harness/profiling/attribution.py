"""Attributes device time to the ops that launched the work."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

from tritops.harness.profiling.profiler_private import Call, Launch, Trace, has_device_kernel
from tritops.reports.calls import DeviceTimes, Unserved
from tritops.runtime import torch_private
from tritops.runtime.registry import OPS

# These have a CPU kernel, which computes nothing.
BOOKKEEPING = "aten::empty", "aten::resize_", "aten::set_", "aten::_local_scalar_dense"


def _nested(calls: list[Call]) -> Iterator[tuple[Call, ...]]:
    """Each call, as the last of the calls that were running on its thread."""
    running: tuple[Call, ...] = ()
    for call in sorted(calls, key=lambda call: (call.thread, call.start, -call.end, call.id)):
        while running and (running[-1].thread != call.thread or running[-1].end <= call.start):
            running = running[:-1]
        yield (running := (*running, call))


@functools.cache
def _computes(name: str) -> bool:
    if not name.startswith(("aten::", "tritops")) or name.startswith(BOOKKEEPING):
        return False
    aliases = [result.alias_info for schema in torch_private.schemas(name) for result in schema.returns]
    return not any(alias and not alias.is_write for alias in aliases)  # A view's result is such an alias.


def _self_times(stacks: dict[int, tuple[Call, ...]]) -> list[Launch]:
    """The CPU launches nothing, so there an op's work is its time outside the ops that it calls."""
    times: collections.Counter[int] = collections.Counter()
    for *outer, call in stacks.values():
        times[call.id] += call.end - call.start
        if outer:
            times[outer[-1].id] -= call.end - call.start
    return [Launch(key, max(time, 0)) for key, time in times.items() if _computes(stacks[key][-1].name)]


def add(times: DeviceTimes, trace: Trace, dispatch_key: str) -> None:
    """Work goes to the innermost op that has a kernel here, so a hand-back keeps what PyTorch launches for it.
    Failing that, it goes to the innermost ATen op that has a kernel for the device."""
    ours = {op.schema.name: op.name for op in OPS.values() if op.counted_as}
    stacks, counted = {stack[-1].id: stack for stack in _nested(trace.calls)}, set()

    def is_leaf(call: Call) -> bool:
        return call.name.startswith("aten::") and has_device_kernel(call.name, dispatch_key)

    for launch in _self_times(stacks) if dispatch_key == "CPU" else trace.launches:
        outwards, seconds = stacks.get(launch.call, ())[::-1], launch.nanoseconds / 1e9
        if name := next((ours[call.name] for call in outwards if call.name in ours), None):
            times.ops[name] = times.ops.get(name, 0) + seconds
        elif leaf := next(filter(is_leaf, outwards), None):
            record = times.without_kernel.setdefault(leaf.name.removeprefix("aten::"), Unserved())
            record.calls += leaf.id not in counted
            record.device_seconds += seconds
            counted.add(leaf.id)
        else:
            times.other_seconds += seconds
