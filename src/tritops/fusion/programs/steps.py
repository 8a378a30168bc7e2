"""One direction of a traced function, as a flat list of calls over numbered registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from tritops.fusion.programs.partition import Segment, partition
from tritops.fusion.tracing.graph import EXPAND, PERMUTE, RESHAPE, Kind, Node, aten, leaves, map_leaves
from tritops.fusion.tracing.sizes import Symbols, evaluator
from tritops.fusion.tracing.tracer_private import OpOverload, schema
from tritops.ops.fused import graph as fused
from tritops.runtime import torch_private

_EFFICIENT_ATTENTION = aten._scaled_dot_product_efficient_attention.default


def _efficient_attention(q: Any, k: Any, v: Any, bias: Any, for_backward: bool, dropout: float, *rest: Any) -> Any:
    """Its seed and offset are on the host, except under graph capture. Without dropout nothing reads them."""
    causal, scale = rest
    result, log_sum_exp, *seed = _EFFICIENT_ATTENTION(q, k, v, bias, for_backward, dropout, causal, scale=scale)
    return result, log_sum_exp, *(seed if dropout else [q.new_empty((), dtype=torch.int64)] * 2)


# Python's own bindings take half as long to call as `torch.ops` does.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    RESHAPE: torch.reshape,
    PERMUTE: torch.permute,
    EXPAND: lambda x, shape, implicit: x.expand(shape),
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: lambda bias, a, b, beta, alpha: torch.addmm(bias, a, b, beta=beta, alpha=alpha),
    _EFFICIENT_ATTENTION: _efficient_attention,
}


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]
    result: int | slice
    dead: list[int]  # The registers that no later step reads.


def _getter(registers: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """It gives a sequence even for one register or none."""
    if len(registers) > 1:
        return operator.itemgetter(*registers)
    return operator.itemgetter(slice(registers[0], registers[0] + 1) if registers else slice(0))


def _run_graph(name: str, sizes: list[int], numbers: list[float], *tensors: torch.Tensor) -> list[torch.Tensor]:
    return torch_private.positional("tritops::fused")(name, tensors, sizes, numbers)


def _as_list(*items: object) -> tuple[object, ...]:
    return items


class _Arguments(NamedTuple):
    """Of a call of the fused op."""

    tensors: list[Node]
    sizes: list[sympy.Basic]
    numbers: list[sympy.Basic]


def _graph_of(segment: Segment) -> tuple[fused.Graph, _Arguments]:
    outside = [each for node in segment.nodes for each in node.inputs if each not in segment.nodes]
    given = _Arguments(list(dict.fromkeys(outside)), [], [])
    positions = {node: position for position, node in enumerate((*given.tensors, *segment.nodes))}

    def reference(into: str, each: Any) -> Any:
        if isinstance(each, Node):
            return fused.Reference("tensors", positions[each])
        if not isinstance(each, sympy.Basic):
            return each
        if each not in (formulas := getattr(given, into)):
            formulas.append(each)
        return fused.Reference(into, formulas.index(each))

    def instruction(node: Node) -> fused.Instruction:
        kinds = ["sizes" if "int" in str(each.type) else "numbers" for each in schema(node.op).arguments]
        arguments = [map_leaves(functools.partial(reference, kind), x) for kind, x in zip(kinds, node.arguments)]
        return fused.Instruction(torch_private.qualified_name(schema(node.op)), tuple(arguments), node.meta.dtype)

    instructions, size = tuple(map(instruction, segment.nodes)), functools.partial(reference, "sizes")
    outputs = [fused.Output(size(node), map_leaves(size, node.meta.strides)) for node in segment.outputs]
    return fused.Graph(tuple(node.meta.dtype for node in given.tensors), instructions, tuple(outputs)), given


class Steps:
    """Computes `outputs` from `inputs`, and runs `effects` too. The inputs in `as_traced` get their traced strides.

    `state` has the parameters and buffers among the inputs, which seldom move. Only the backward pass reads the last
    `saved` outputs.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node | None],
        effects: Sequence[Node] = (),
        as_traced: Collection[Node] = (),
        state: Collection[Node] = (),
        saved: int = 0,
    ) -> None:
        self.inputs, self.saved = inputs, saved
        self.state = [k for k, node in enumerate(inputs) if node in state]
        self.arguments = [k for k, node in enumerate(inputs) if node not in state]
        self.nodes: list[Node] = []  # Those that run outside a segment.
        self._registers: dict[Node, int] = {node: register for register, node in enumerate(inputs)}
        self._initial: list[Any] = [None] * len(inputs)  # Each register's constant or formula.
        self._calls: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        self.segments: list[Segment] = []
        for node in as_traced:
            operands = [self._registers[node], self._new(node.meta.strides)]
            self._registers[node] = self._new()
            self._calls.append((fused.with_strides, operands, self._registers[node]))
        for each in partition([*filter(None, outputs), *effects], set(inputs)):
            if isinstance(each, Node):
                self._call(each)
            elif len(each.work) == 1 and each.work[0] not in {node.root for node in outputs if node}:
                self._call(*each.work)
            else:
                self._fuse(each)
        results = [*map(self._operand, outputs)]
        self._results, self._evaluators = _getter(results), [*map(evaluator, self._initial)]
        self._steps, live = list[Step](), {*results}
        for function, operands, result in reversed(self._calls):
            dead = [register for register in {*operands} - live if self._initial[register] is None]
            self._steps.insert(0, Step(function, _getter(operands), result, dead))
            live.update(operands)

    def _new(self, initial: Any = None) -> int:
        self._initial.append(initial)
        return len(self._initial) - 1

    def _operand(self, argument: Any) -> int:
        if isinstance(argument, Node):
            if argument.kind is Kind.CONSTANT:
                return self._new(*argument.arguments)
            return self._registers[argument] if argument in self._registers else self._call(argument)
        if not any(isinstance(each, Node) for each in leaves(argument)):
            return self._new(argument)
        self._calls.append((_as_list, [*map(self._operand, argument)], register := self._new()))
        return register

    def _call(self, node: Node) -> int:
        function = _BINDINGS.get(node.op, node.op)
        if isinstance(function, OpOverload):
            function = torch_private.positional(torch_private.qualified_name(schema(function)))
        operands = [*map(self._operand, node.arguments)]
        self._registers[node] = register = self._new()
        self.nodes.append(node)
        self._calls.append((function, operands, register))
        return register

    def _fuse(self, segment: Segment) -> None:
        graph, given = _graph_of(segment)
        operands = [*map(self._operand, (fused.name_of(graph), given.sizes, given.numbers, *given.tensors))]
        first = len(self._initial)
        self._registers.update((node, self._new()) for node in segment.outputs)
        self._calls.append((_run_graph, operands, slice(first, len(self._initial))))
        self.segments.append(segment)

    def constants(self, symbols: Symbols) -> list[Any]:
        """The registers before a run, for one set of sizes."""
        return [evaluate(symbols) for evaluate in self._evaluators]

    def run(self, constants: list[Any], inputs: list[Any]) -> Sequence[Any]:
        """It empties `inputs`, so that each tensor is freed after its last use."""
        registers = inputs + constants[len(inputs) :]
        inputs.clear()
        with torch_private.as_traced():
            for function, operands, result, dead in self._steps:
                registers[result] = function(*operands(registers))
                for register in dead:
                    registers[register] = None
        return self._results(registers)
