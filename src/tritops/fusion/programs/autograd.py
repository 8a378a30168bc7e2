"""Runs a program, and gives its outputs their place in autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tritops.fused.rules import Context, Gradients
from tritops.fusion.programs.graph import Packing
from tritops.fusion.programs.program import Program, Stage
from tritops.fusion.programs.replay import Replays, Results
from tritops.fusion.programs.rerun import Rerun
from tritops.fusion.programs.steps import Steps
from tritops.fusion.tracing.sizes import Symbols
from tritops.runtime import torch_private

Outputs: TypeAlias = tuple[Tensor, ...]


class Bound:
    """A program with its sizes."""

    def __init__(self, program: Program, symbols: Symbols) -> None:
        self.program, self.symbols = program, symbols
        self._constants: dict[Steps, list[Any]] = {}
        self._sizes = tuple(symbols.values())

    def run(self, steps: Steps, inputs: list[Any], replays: Replays | None, packing: Packing | None = None) -> Results:
        """With `packing`, the last input is a pack of the saved tensors."""
        if (constants := self._constants.get(steps)) is None:
            constants = self._constants[steps] = steps.constants(self.symbols)
        if replays:
            return replays.run(steps, constants, self._sizes, inputs, packing, self.program.device)
        return Results(steps.run(constants, inputs))

    def forward(self, tensors: Sequence[Tensor], replays: Replays | None) -> Results:
        """The outputs, and then the other tensors that the backward pass needs. Autograd knows nothing of them yet."""
        return self.run(self.program.forward, [tensors[position] for position in self.program.positions], replays)

    def record(
        self, tensors: Sequence[Tensor], results: Results, rerun: Rerun, replays: Replays | None
    ) -> list[Tensor]:
        """The outputs, with their gradients."""
        program = self.program
        inputs = [tensors[position] for position in program.positions]
        outputs, made = list(results.tensors[: program.outputs]), results.tensors[program.outputs :]
        if len(program.stages) > 1:  # A node must not hold an output of a later one, which holds it in turn.
            made = [x.detach() for x in made]
        saved = [*[inputs[k] for k in program.saved_inputs], *made]
        for stage in program.stages:
            node = _Node(self, stage, rerun, replays, results.packing)
            own = tuple([outputs[k] for k in stage.outputs])
            recorded = torch_private.apply(Fused, ((node, saved, own), *inputs, *[outputs[k] for k in stage.earlier]))
            for k, output in zip(stage.outputs, recorded):
                outputs[k] = output
        return outputs


class _Node(NamedTuple):
    bound: Bound
    stage: Stage
    rerun: Rerun
    replays: Replays | None
    packing: Packing | None


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: tuple[_Node, list[Tensor], Outputs], *inputs: Tensor) -> Outputs:
        ctx.node, saved, outputs = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        bound, stage, rerun, replays, packing = ctx.node
        if not any(present := tuple([grad is not None for grad in grads])):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or any(grad is not None and torch_private.is_batched(grad) for grad in grads):
            given = {k: grad for k, grad in zip(stage.outputs, grads) if grad is not None}
            found = rerun.gradients(bound.program, ctx.saved_tensors, given, ctx.needs_input_grad[1:])
            return None, *found, *[None] * len(stage.earlier)
        inputs: list[Tensor | None] = [*ctx.saved_tensors]
        ctx.maybe_clear_saved_tensors()
        first = len(bound.program.saved_inputs)
        inputs[first:first] = grads
        return None, *bound.run(bound.program.backward(stage, present), inputs, replays, packing).tensors
