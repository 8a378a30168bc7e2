"""Finds the trace that holds for a call, or makes one."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.fusion import traces
from tritops.fusion.arguments import Arguments, Call, without_values
from tritops.fusion.programs.autograd import Bound
from tritops.fusion.programs.program import NOTHING_TO_FUSE, Program
from tritops.fusion.programs.replay import Replays
from tritops.fusion.programs.rerun import Rerun, random_state, set_random_state
from tritops.fusion.refusal import Refusal
from tritops.fusion.state.guards import Guards
from tritops.fusion.traces import Key
from tritops.fusion.tracing.inputs import is_plain
from tritops.fusion.tracing.modes import Modes
from tritops.runtime import counters, torch_private
from tritops.runtime.errors import TritopsWarning
from tritops.runtime.process.signals import off_this_thread, raise_if_from_handler

MAX_RETRACES = 12  # For calls that are alike in all but their values, which then seem never to settle.
MAX_KEYS = 64  # Of one function or module.
MAX_CLOSURES = 4  # Of those keys. An argument that is a closure may be new at each call, and hold tensors.
MAX_CASES = 64  # For one key.

# Reasons that say nothing about the function.
_PASSING = IN_A_MODE, NO_BACKEND, EMPTY = (
    "a mode must see its ops",
    "its device has no backend",
    "it is given an empty tensor",
)

Retraces: TypeAlias = collections.Counter[Key]  # How often each kind of call has been traced.


class Case(NamedTuple):
    trace: traces.Trace
    guards: Guards
    callables: list[Any]  # Their ids are in the key, so they must stay alive.


class Choice(NamedTuple):
    """How a call runs."""

    bound: Bound
    case: Case


class Calls:
    """Those of one function or module, which `tritops.explain` reports on."""

    def __init__(self, retraces: Retraces | None = None, replays: Replays | None = None) -> None:
        self.replays = replays
        self.retraces = collections.Counter() if retraces is None else retraces  # The layers of a model share them.
        self.fused: collections.Counter[Program] = collections.Counter()
        self.unfused: collections.Counter[str] = collections.Counter()  # By the reason.
        self._cases: dict[Key, list[Case]] = {}
        self._unsettled: set[Key] = set()
        self._trivial: set[Modes] = set()  # In which there was nothing to fuse, so that calls skip the guards.
        self._last_reason = NOTHING_TO_FUSE
        self._warned = {NOTHING_TO_FUSE, *_PASSING}

    def warn(self, name: str) -> None:
        """Once for each reason. It is for after the unfused call, so that the function's own error comes first."""
        if (reason := self._last_reason) not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"tritops.fuse runs {name} unfused: {reason}", TritopsWarning, stacklevel=3)

    def decline(self, reason: str) -> Any:
        self.unfused[reason] += 1
        self._last_reason = reason
        return NotImplemented

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], owner: Any = None
    ) -> Any:
        """The function's result, or NotImplemented if it must run unfused. An `owner` is its first argument."""
        own = {} if owner is None else vars(owner)
        choice: Choice | str
        try:
            arguments = Arguments.of(args, kwargs)
            device = _device_of(arguments.tensors)
            call = Call(function, arguments, Modes.current(device))
            choice = self._choose(call, owner, own)
        except Refusal as refusal:
            choice = str(refusal)
        if isinstance(choice := torch_private.as_in_forward(self, choice), str):
            return self.decline(choice)
        bound, (trace, guards, _) = choice
        program, tensors = bound.program, arguments.tensors + guards.tensors(own)
        random = random_state(device) if program.is_random else None
        rerun = Rerun(program, call, tensors, guards, own, trace.attention, random) if program.stages else None
        try:
            results = bound.forward(tensors, self.replays)
        except Exception as error:  # The function may have a handler for it.
            raise_if_from_handler(error)
            if isinstance(error, torch.OutOfMemoryError | TritopsWarning):
                raise
            if random is not None:
                set_random_state(random, device)  # Nothing else has changed.
            return self.decline(f"an op raised {type(error).__name__}")
        self.fused[program] += 1
        outputs = bound.record(tensors, results, rerun, self.replays) if rerun else results.tensors
        return program.results(bound.symbols, tensors, outputs)

    def _choose(self, call: Call, owner: Any, own: dict[str, object]) -> Choice | str:
        if call.modes in self._trivial:
            return NOTHING_TO_FUSE
        if torch_private.functions_are_intercepted() or torch_private.ops_are_intercepted():
            return IN_A_MODE
        if not custom_ops.serves(call.modes.device.type):
            return NO_BACKEND
        arguments = call.arguments
        key = arguments.structure, call.modes, type(owner), *map(id, arguments.callables)
        cases = self._cases.get(key, ())
        case: Case | None
        for case in cases:
            if case.guards.hold(own) and (choice := _bind(case, arguments, own)):
                return choice
        if not all(map(is_plain, arguments.tensors)):
            return "it is given a tensor that is no plain one"
        if not all(x.numel() for x in arguments.tensors):
            return EMPTY
        if (alike := _alike(call, owner)) not in self._unsettled:
            with counters.planning():
                case = off_this_thread(functools.partial(self._find, call, owner, alike))
            if case:
                if case.trace.reason == NOTHING_TO_FUSE and owner is not None and not self.fused:
                    self._trivial.add(call.modes)
                self._make_room()
                self._cases[key] = [*(each for each in cases if each.guards.hold(own)), case][-MAX_CASES:]
                return (case.guards.hold(own) and _bind(case, arguments, own)) or "it changes what it reads"
            self._unsettled.add(alike)
        return f"it has been traced {MAX_RETRACES} times, for values that keep changing"

    def _make_room(self) -> None:
        keys = list(self._cases.items())
        closures = [key for key, cases in keys if any(getattr(each, "__closure__", 0) for each in cases[0].callables)]
        for key in (*closures[: 1 - MAX_CLOSURES], *(key for key, _ in keys[: 1 - MAX_KEYS])):
            self._cases.pop(key, None)

    def _find(self, call: Call, owner: Any, alike: Key) -> Case | None:
        """A new thread has none of the caller's modes, hooks or debugger."""
        if (device := call.modes.device).type != "cpu":
            torch.get_device_module(device).set_device(device)
        kept = [each for each in call.arguments.callables if each is not owner]
        with traces.lock:
            for trace in traces.stored:
                if guards := trace.guards_for(call, owner):
                    return Case(trace, guards, kept)
            if self.retraces[alike] >= MAX_RETRACES:
                return None
            self.retraces[alike] += 1
            traces.stored.append(trace := traces.Trace(call, owner))
            return Case(trace, trace.snapshot(call, owner).guards(), kept)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    for x in tensors:
        if not x.is_cpu:
            return x.device
    if not tensors:
        raise Refusal("it is given no tensor")
    return tensors[0].device


def _bind(case: Case, arguments: Arguments, own: dict[str, object]) -> Choice | str | None:
    bound = case.trace.bind(arguments.tensors + case.guards.tensors(own))
    return Choice(bound, case) if isinstance(bound, Bound) else bound


def _alike(call: Call, owner: Any) -> Key:
    """What calls share if only the values of numbers and attributes, and sizes above 1, tell them apart."""
    layouts = [
        (traces.kind_of(x), *[min(size, 2) for size in x.shape], *sorted(range(x.ndim), key=x.stride().__getitem__))
        for x in call.arguments.tensors
    ]
    return call.code, type(owner), without_values(call.arguments.structure), call.modes, *layouts
