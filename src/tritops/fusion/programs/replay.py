"""Replays either direction of a traced function as a device graph.

Its steps are a function of tensors alone, and autograd sees only what they return. So the trace's guards cover all of
Python's state, and a graph's signature adds only what is frozen in the kernels' arguments.
"""

from __future__ import annotations

import collections
import contextlib
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tritops.dispatch import custom_ops, switch
from tritops.dispatch.setting import Setting
from tritops.fusion.programs.graph import Graph, OutOfMemoryAfterLaunch, Packing, bytes_to_copy
from tritops.fusion.programs.steps import Steps
from tritops.fusion.tracing.graph import Kind
from tritops.runtime import torch_private
from tritops.runtime.graphs.policy import TOO_LARGE, Entry, Policy
from tritops.runtime.graphs.pool import CaptureError, Pool, graph_class
from tritops.runtime.graphs.trial import Trial

MIN_LAUNCHES = 6  # A replay itself takes three or four, with its copies.
ALIGNMENT = 16  # Kernels are chosen by it, and a copy always has it.

CAPTURED = "it was captured for later calls"
NO_GRAPHS = "its device has no graphs"
IN_A_CAPTURE = "it is part of another graph"
OBSERVED = "each of its ops is being checked or recorded"
OUT_OF_MEMORY = "the device ran out of memory"
OVER_BUDGET = "its graph would exceed the memory budget"
ON_ANOTHER_DEVICE = "it has a tensor on another device"


class HoldsGraphs(Protocol):
    def stop(self, reason: str) -> None: ...


_everyone: weakref.WeakSet[HoldsGraphs] = weakref.WeakSet()
register = _everyone.add  # For `drop_all_graphs`.
# All of a device's graphs read the generator's offset from one tensor, so those of two streams would race.
_random_streams: dict[torch.device, object] = {}


class _Library(NamedTuple):
    setting: Setting | None
    selection: Hashable  # Equal for settings under which the same kernels run.
    is_observed: bool


_library = _Library(None, None, False)


def library() -> _Library:
    global _library
    if (setting := switch.current()) is not (known := _library).setting:
        selection = setting and (setting.target.everything, frozenset(op.qualified_name for op in setting.ops))
        known = _library = _Library(setting, selection, bool(setting and setting.observer))
    return known


def obstacle(device: torch.device) -> str | None:
    """Why no graph can be captured or replayed on this device just now."""
    if graph_class(device) is None:
        return NO_GRAPHS
    if torch.get_device_module(device.type).is_current_stream_capturing():
        return IN_A_CAPTURE
    return OBSERVED if library().is_observed else None


def _launches(steps: Steps) -> int:
    ops = [node for node in steps.nodes if node.base is node and hasattr(node.op, "namespace")]
    return len(steps.segments) + len(ops)


def _refusal(steps: Steps, device: torch.device) -> str | None:
    """Why no call of these steps can be a graph."""
    copied = {steps.inputs[k] for k in steps.arguments if steps.inputs[k].kind is Kind.INPUT}
    if any(steps.inputs[k].meta.device != device for k in steps.state):  # Its value would be a kernel's argument.
        return ON_ANOTHER_DEVICE
    for node in steps.nodes:
        if node.meta and node.meta.device != device:
            return ON_ANOTHER_DEVICE
        if node.has_effect and torch.Tag.nondeterministic_seeded not in node.op.tags:
            return f"it calls {node.op}, which may have a side effect"
        if "batch_norm" in str(node.op) and any(len(x.meta.shape) == 1 and x.root in copied for x in node.inputs):
            return "a batch norm may update a tensor that it is given"  # No schema says so.
    return "it launches too few kernels to gain" if _launches(steps) < MIN_LAUNCHES else None


class Timeline:
    """What has happened in one model's calls, whose layers mostly share their steps."""

    def __init__(self) -> None:
        self.previous: tuple[Entry, Any] | None = None  # With its stream.
        self.failures: weakref.WeakKeyDictionary[Steps, str] = weakref.WeakKeyDictionary()  # Of captures.
        self.has_packed = False

    def begin_call(self, device: torch.device) -> None:
        """The device has waited for the previous call if it is idle by now."""
        if (previous := self.previous) and obstacle(device) is not IN_A_CAPTURE:
            (entry, stream), self.previous = previous, None
            entry.is_host_bound = stream.query()

    def __deepcopy__(self, memo: dict[int, Any]) -> Timeline:
        return Timeline()


class Results(NamedTuple):
    tensors: Sequence[Any]
    packing: Packing | None = None  # If the last of them is a pack of the saved ones.


class _Direction(NamedTuple):
    """What a module knows of its forward or backward steps."""

    policy: Policy
    refusal: str | None


class Replays:
    """The graphs of one module, and counts of its passes for `explain`."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.replayed = timeline, 0
        self.not_replayed: collections.Counter[str] = collections.Counter()  # By the reason.
        self._directions: weakref.WeakKeyDictionary[Steps, _Direction] = weakref.WeakKeyDictionary()
        self._stopped: str | None = None
        register(self)

    @property
    def graphs(self) -> int:
        return sum(len(each.policy.graphs()) for each in list(self._directions.values()))

    def stop(self, reason: str) -> None:
        """Free its graphs, and capture no more."""
        self._stopped = reason
        for direction in list(self._directions.values()):
            direction.policy.clear()
        self.timeline.previous = None

    def run(
        self,
        steps: Steps,
        constants: list[Any],
        sizes: Hashable,
        inputs: list[Any],
        packing: Packing | None,
        device: torch.device,
    ) -> Results:
        """As `Steps.run`. `sizes` is equal for calls with the same shapes. With `packing`, the last input is a pack."""
        if (direction := self._directions.get(steps)) is None:
            direction = self._directions[steps] = _Direction(Policy(), _refusal(steps, device))
        self.timeline.begin_call(device)
        reason = self._stopped or direction.refusal or direction.policy.dismissal(sizes)
        if reason := reason or obstacle(device) or _cannot_be_copied(steps, inputs, device):
            self.not_replayed[reason] += 1
            return Results(_run(steps, constants, _unpack(inputs, packing)))
        entry = direction.policy.count(sizes, (sizes, _settings(device), *_places(steps, inputs, packing)))
        if (replayed := self._replay(entry, _arguments(steps, inputs))) is not None:
            return replayed
        objection, inputs = self._stopped or direction.policy.objection(entry), _unpack(inputs, packing)
        stream, began = torch.get_device_module(device.type).current_stream(device), time.perf_counter()
        results = _run(steps, constants, inputs if objection else [*inputs])
        entry.host_seconds = min(entry.host_seconds, time.perf_counter() - began)
        if not (objection or self._stopped):
            done = _Pass(steps, constants, inputs, results, device, stream, Pool.current(device))
            entry.refusal = self._capture(entry, done)
        self.not_replayed[self._stopped or objection or entry.refusal or CAPTURED] += 1
        self.timeline.previous = None if entry.graph or self._stopped else (entry, stream)
        return Results(results)

    def _replay(self, entry: Entry, arguments: list[Tensor]) -> Results | None:
        entry.end_trial()
        if (graph := entry.graph) is None:
            return None
        # A checkpoint must save the same tensors twice, whether or not it is replayed both times.
        packing = None if torch_private.saves_through_hooks() else graph.packing
        if packing and not self.timeline.has_packed:
            # No pack fits the blocks in which the allocator kept the saved tensors, and it would keep both.
            self.timeline.has_packed = True
            graph.pool.release_cached_memory()
        try:
            with trial.timing() if (trial := entry.trial) else contextlib.nullcontext():
                results = graph(arguments, packing is not None)
        except torch.OutOfMemoryError as error:
            drop_all_graphs()
            if isinstance(error, OutOfMemoryAfterLaunch):
                raise
            return None
        self.replayed += 1
        return Results(results, packing)

    def _capture(self, entry: Entry, done: _Pass) -> str | None:
        """Returns why there is no graph."""
        if reason := self.timeline.failures.get(done.steps) or done.objection(entry):
            return reason
        for is_last in False, True:
            try:
                entry.graph, entry.trial = done.capture(), Trial(done.device, done.stream)
                return None
            except CaptureError as error:
                return self.timeline.failures.setdefault(done.steps, str(error))
            except torch.OutOfMemoryError:
                if is_last:
                    drop_all_graphs()
            torch.get_device_module(done.device.type).empty_cache()  # The allocator does not, during a capture.
        return OUT_OF_MEMORY


class _Pass(NamedTuple):
    """One that has just run without a graph."""

    steps: Steps
    constants: list[Any]
    inputs: list[Any]
    results: Sequence[Any]
    device: torch.device
    stream: object
    pool: Pool

    @property
    def arguments(self) -> dict[int, Tensor]:
        return {k: self.inputs[k] for k in self.steps.arguments if self.inputs[k] is not None}

    def objection(self, entry: Entry) -> str | None:
        if any(x is not None and x.device != self.device for x in self.results):
            return ON_ANOTHER_DEVICE  # Memory-efficient attention keeps its dropout's seed on the host.
        if _may_be_random(self.steps) and _random_streams.setdefault(self.device, self.stream) != self.stream:
            return "graphs on another stream draw random numbers"
        size = bytes_to_copy([*self.arguments.values(), *self.results])
        if not entry.can_afford(size):
            return TOO_LARGE
        return None if self.pool.admits(size) else OVER_BUDGET

    def capture(self) -> Graph:
        def run(copies: list[Tensor]) -> Sequence[Any]:
            given = dict(zip(self.arguments, copies))
            return self.steps.run(self.constants, [given.get(k, x) for k, x in enumerate(self.inputs)])

        return Graph(self.pool, run, [*self.arguments.values()], self.steps.saved)


def _may_be_random(steps: Steps) -> bool:
    return any(node.has_effect for node in steps.nodes)


def _run(steps: Steps, constants: list[Any], inputs: list[Any]) -> Sequence[Any]:
    """Steps that may have drawn random numbers cannot run again, since a checkpoint would then draw others."""
    if not Pool.any_exists():
        return steps.run(constants, inputs)
    try:
        return steps.run(constants, [*inputs])
    except torch.OutOfMemoryError:
        drop_all_graphs()
        if _may_be_random(steps):
            raise
    return steps.run(constants, inputs)


def _arguments(steps: Steps, inputs: list[Any]) -> list[Tensor]:
    """The tensors that a graph copies in, of which the last may be a pack."""
    return [x for k in steps.arguments if k < len(inputs) and (x := inputs[k]) is not None]


def _unpack(inputs: list[Any], packing: Packing | None) -> list[Any]:
    if packing:
        inputs += packing.unpack(inputs.pop())
    return inputs


def _cannot_be_copied(steps: Steps, inputs: list[Any], device: torch.device) -> str | None:
    for x in _arguments(steps, inputs):
        if x.device != device:
            return ON_ANOTHER_DEVICE
        if not torch_private.is_its_memory(x):
            return "it is given a conjugate view, or a tensor that is no plain one"
        if x.data_ptr() % ALIGNMENT:
            return "it is given a misaligned tensor"
    return None


def _settings(device: torch.device) -> Hashable:
    """Those of the thread and the process that a graph freezes."""
    platform = custom_ops.platform()
    return platform and platform.stream(device.index), library().selection, torch_private.kernel_flags()


def _places(steps: Steps, inputs: list[Any], packing: Packing | None) -> tuple[Hashable, ...]:
    """Where the parameters and buffers are, and how every tensor is laid out, whether it is in a pack or not."""
    strides = [x.stride() for x in inputs if x is not None]
    if packing:
        strides[-1:] = packing.strides
    return tuple([inputs[k].data_ptr() for k in steps.state]), tuple(strides)


def drop_all_graphs() -> None:
    """When memory has run out. The allocator takes their pool back as soon as it needs it."""
    for replays in list(_everyone):
        replays.stop(OUT_OF_MEMORY)
