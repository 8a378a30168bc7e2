"""Runs a function again as it was written, for a gradient that is itself differentiated, or is batched."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tritops.fusion.arguments import Arguments, Call
from tritops.fusion.programs.program import Program
from tritops.fusion.state.guards import Guards
from tritops.fusion.tracing.modes import AttentionSettings
from tritops.runtime import torch_private


def random_state(device: torch.device) -> Tensor | None:
    """It is None during a capture, which does not allow reading it."""
    if device.type == "cpu":
        return torch.get_rng_state()
    module = torch.get_device_module(device)
    return None if getattr(module, "is_current_stream_capturing", bool)() else module.get_rng_state(device)


def set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _new_start(x: Tensor, is_wanted: bool) -> Tensor:
    """Through a view, a path by way of another input does not count twice. `x` may have been frozen since."""
    if not is_wanted:
        return x.detach()
    required = x.requires_grad
    view = x.requires_grad_().view_as(x)
    if not required:
        x.requires_grad_(False)
    return view


class Rerun:
    """All that a call began with. It is made before the call, and does not hold the arguments that autograd saves."""

    def __init__(
        self,
        program: Program,
        call: Call,
        tensors: Sequence[Tensor],
        guards: Guards,
        own: dict[str, object],
        attention: AttentionSettings | None,
        random: Tensor | None,
    ) -> None:
        structure, arguments, callables = call.arguments
        self._arguments, self._guards, self._own, self._attention = len(arguments), guards, own, attention
        self._call = Call(call.function, Arguments(structure, [], callables), call.modes)
        self._context, self._random = contextvars.copy_context(), random
        self._held, self._ids = tensors[len(arguments) :], [*map(id, tensors)]
        self._unused = {k: (tensors[k].shape, tensors[k].dtype, tensors[k].device) for k in program.unused}
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [*map(torch_private.version, itertools.filterfalse(Tensor.is_inference, self._held))]

    @contextlib.contextmanager
    def _drawing_again(self) -> Iterator[None]:
        if self._random is None:
            raise RuntimeError(
                "a fused function that draws random numbers has no second derivative in a captured graph"
            )
        device = self._call.modes.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            set_random_state(self._random, device)
            yield

    def _outputs(self, program: Program, tensors: list[Tensor]) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._guards.holding(self._own, tensors[self._arguments :]))
            stack.enter_context(self._call.modes.applied())
            if self._attention:
                stack.enter_context(self._attention.applied())
            if program.is_random:
                stack.enter_context(self._drawing_again())
            args, kwargs = self._call.arguments.rebuilt(tensors[: self._arguments])
            return program.outputs_among(self._call.function(*args, **kwargs))

    def gradients(
        self, program: Program, saved: Sequence[Tensor], grads: Mapping[int, Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Of the program's inputs, given those of some of its outputs."""
        if self._versions != self._current_versions():
            raise RuntimeError("a tensor that a fused function has read has been modified by an inplace operation")
        tensors = {k: torch.zeros(shape, dtype=kind, device=where) for k, (shape, kind, where) in self._unused.items()}
        tensors |= dict(enumerate(self._held, self._arguments))
        tensors |= {program.positions[k]: x for k, x in zip(program.saved_inputs, saved)}
        firsts = [*map(self._ids.index, self._ids)]  # Where each tensor first appears.
        replaceable = [True] * self._arguments + self._guards.replaceable()
        fixed = {first for first, can_be in zip(firsts, replaceable) if not can_be}
        with torch.enable_grad():
            for position, is_wanted in zip(program.positions, wanted):
                if firsts[position] not in fixed:
                    tensors[position] = _new_start(tensors[position], is_wanted)
        inputs = [tensors[position] for position in program.positions]
        fresh = {firsts[position]: tensors[position] for position in reversed(program.positions)}
        given = [
            tensors[k] if k in program.positions else fresh.get(first, tensors[k]) for k, first in enumerate(firsts)
        ]
        outputs = self._context.copy().run(self._outputs, program, given)
        ends, starts = [outputs[k] for k in grads], [x for x, is_wanted in zip(inputs, wanted) if is_wanted]
        creates_graph = torch.is_grad_enabled()
        found = iter(
            torch.autograd.grad(ends, starts, [*grads.values()], create_graph=creates_graph, allow_unused=True)
        )
        return [next(found) if is_wanted else None for is_wanted in wanted[: len(inputs)]]
