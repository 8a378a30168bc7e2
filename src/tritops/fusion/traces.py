"""A trace, the calls for which it holds, and the store in which other functions and modules find it."""

from __future__ import annotations

import collections
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from tritops.fusion.arguments import Call
from tritops.fusion.programs.autograd import Bound
from tritops.fusion.programs.program import Program
from tritops.fusion.refusal import Refusal, reason_for
from tritops.fusion.state.guards import Guards
from tritops.fusion.state.snapshot import Snapshot
from tritops.fusion.state.watch import Watch
from tritops.fusion.tracing.joint import Tracer
from tritops.fusion.tracing.modes import AttentionSettings
from tritops.fusion.tracing.sizes import Layout, SizeGuards
from tritops.runtime import torch_private
from tritops.runtime.process.locks import fork_safe_lock

MAX_TRACES = 512
MAX_SHAPES = 1024  # For which one trace keeps its evaluated sizes.

Key: TypeAlias = tuple[Any, ...]

log = logging.getLogger("tritops")
stored: collections.deque[Trace] = collections.deque(maxlen=MAX_TRACES)
lock = fork_safe_lock()
kind_of = operator.attrgetter("__class__", "dtype", "device", "requires_grad", "layout")


class _Signature(NamedTuple):
    """Each field has an entry for each tensor."""

    kinds: Key
    first_places: Key  # Tensors that are one and the same have the same.
    shapes: Key
    strides: Key


def _signature(tensors: Sequence[Tensor]) -> _Signature:
    ids = [*map(id, tensors)]
    shapes, strides = tuple(map(Tensor.size, tensors)), tuple(map(Tensor.stride, tensors))
    return _Signature(tuple(map(kind_of, tensors)), tuple(map(ids.index, ids)), shapes, strides)


def _key(call: Call, owner: nn.Module | None) -> Key:
    return call.code, type(owner), call.arguments.structure, call.modes


class _Recent(NamedTuple):
    """For a signature that has come twice in a row, as it does from layer to layer. The check is ten times as quick."""

    check: Callable[..., bool]
    bound: Bound | str


class Trace:
    """A program, or the reason that there is none."""

    def __init__(self, call: Call, owner: nn.Module | None) -> None:
        self.key, self.program, self.reason = _key(call, owner), None, ""
        watch, arguments = Watch(call.roots, owner), call.arguments
        tracer = Tracer(watch, arguments, call.modes)
        try:
            self.program = Program(tracer.trace(call.function), len(arguments.tensors), call.modes)
        except Refusal as refusal:
            self.reason = str(watch.refusal or refusal)
        except Exception as error:  # If it is the function's own, the unfused call raises it again.
            log.debug("tracing %s failed", call.function, exc_info=True)
            self.reason = str(watch.refusal or reason_for(error))
        self._reads, self._names = watch.reads, frozenset(watch.reads.names)
        found = self.snapshot(call, owner)
        self._description = found.description
        self._traced = _signature([*arguments.tensors, *found.tensors])
        layouts = [Layout(x.shape, x.stride()) for x in (*tracer.inputs.arguments, *found.tensors)]
        self._sizes = SizeGuards(layouts, tracer.recording.shapes.guards())
        self.attention = AttentionSettings.current() if tracer.inputs.attends else None
        self._bound: dict[Key, Bound | str | None] = {}
        self._last: Key = ()
        self._recent: _Recent | None = None

    def snapshot(self, call: Call, owner: nn.Module | None) -> Snapshot:
        return Snapshot(call.roots, self._reads, owner, strict=False)

    def guards_for(self, call: Call, owner: nn.Module | None) -> Guards | None:
        """If the trace holds for a call that may be of another function or module."""
        if self.key != _key(call, owner) or (found := self.snapshot(call, owner)).description != self._description:
            return None
        return found.guards() if self.bind([*call.arguments.tensors, *found.tensors]) else None

    def bind(self, tensors: Sequence[Tensor]) -> Bound | str | None:
        """The program for these tensors, or the reason that they run unfused, or None if the trace is not for them."""
        if self.attention and self.attention != AttentionSettings.current():
            return None
        recent = self._recent
        bound = recent.bound if recent and recent.check(*tensors) else self._look_up(tensors)
        if bound and not all(map(self._names.isdisjoint, filter(None, map(vars, tensors)))):
            return "it reads an attribute that has been set on a tensor"
        return bound

    def _look_up(self, tensors: Sequence[Tensor]) -> Bound | str | None:
        try:
            signature = _signature(tensors)
        except (TypeError, RuntimeError):  # One is no tensor now, or has no strides.
            return None
        if (bound := self._bound.get(signature, self)) is self:
            alike = signature.kinds == self._traced.kinds and signature.first_places == self._traced.first_places
            symbols = self._sizes.bind([*map(Layout, signature.shapes, signature.strides)]) if alike else None
            if len(self._bound) > MAX_SHAPES:
                self._bound.clear()
            bound = None if symbols is None else Bound(self.program, symbols) if self.program else self.reason
            self._bound[signature] = bound
        if bound and signature == self._last and len({*map(id, tensors)}) == len(tensors):
            self._recent = _Recent(torch_private.layout_check(tensors), bound)  # type: ignore[arg-type]
        self._last = signature
        return bound  # type: ignore[return-value]
