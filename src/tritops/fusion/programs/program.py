"""A joint graph, made ready to run in either direction."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from tritops.fusion import one_row
from tritops.fusion.programs import gradients
from tritops.fusion.programs.steps import Steps
from tritops.fusion.refusal import Refusal
from tritops.fusion.tracing.graph import CAST, CLONE, Kind, Node, ancestors, aten
from tritops.fusion.tracing.joint import Joint, Output
from tritops.fusion.tracing.modes import Modes
from tritops.fusion.tracing.sizes import Symbols, evaluator
from tritops.runtime.torch_private import pytree, unflattener

NOTHING_TO_FUSE = "it has nothing to fuse"
_ANY_STRIDES = aten.mm.default, aten.bmm.default, aten.addmm.default


def _copy(node: Node, strides: Sequence[Any]) -> Node:
    kind = Kind.FUSIBLE if node.root.kind is Kind.FUSIBLE else Kind.OPAQUE
    return Node(kind, CLONE, (node, None), replace(node.meta, strides=tuple(strides)))


class Stage(NamedTuple):
    """A node in autograd's graph. An output that others are computed from has its own, so that a hook sees all of its
    gradient."""

    outputs: tuple[int, ...]
    earlier: tuple[int, ...]  # The outputs that it takes as further inputs.


def _stages(outputs: Sequence[Output]) -> list[Stage]:
    feeding = sorted((k for k, output in enumerate(outputs) if output.total), key=lambda k: outputs[k].node.order)
    others = tuple(k for k, output in enumerate(outputs) if output.tangent and not output.total)
    stages = [Stage((k,), tuple(feeding[:place])) for place, k in enumerate(feeding)]
    return stages + [Stage(others, tuple(feeding))] * bool(others)


class Program:
    """The forward steps take the tensors at `positions`, and give the outputs and then the other saved tensors."""

    def __init__(self, joint: Joint, arguments: int, modes: Modes) -> None:
        one_row.rewrite(joint, modes.device)
        self._joint, self.is_random, self.outputs = joint, joint.is_random, len(joint.outputs)
        self.stages, self.device = _stages(joint.outputs), modes.device
        self._state = {node for k, node in joint.inputs.items() if k >= arguments}
        ends, grads = [*(output.node for output in joint.outputs), *joint.effects], list(joint.grads.values())
        grads += [output.total for output in joint.outputs if output.total]
        used = ancestors([*ends, *grads])
        self.positions = [k for k, node in joint.inputs.items() if node in used or k in joint.grads]
        inputs = [joint.inputs[position] for position in self.positions]
        buffers = {node for k, node in joint.inputs.items() if k >= arguments and k not in joint.grads}
        saved = gradients.to_save(ends, inputs, buffers, grads, joint.last_forward) if grads else []
        bases = {node.base for node in saved}
        made = [node for node in saved if node.kind is not Kind.INPUT]
        results = [*self._separate_outputs(inputs, saved), *made]
        self.forward = Steps(inputs, results, joint.effects, state=self._state, saved=len(made))
        # A second derivative needs every argument. The parameters and buffers outlive the graph anyway.
        self.saved_inputs = [k for k, node in enumerate(inputs) if node in bases or self.positions[k] < arguments]
        self._given, self._made = [inputs[k] for k in self.saved_inputs], made
        self.unused = [k for k in range(arguments) if k not in self.positions]
        self._values, self._unflatten = evaluator(joint.values), unflattener(joint.structure)
        self._is_one_result = joint.structure.is_leaf()
        self._backward: dict[tuple[Stage, tuple[bool, ...]], Steps] = {}
        uses_our_layers = any(getattr(node.op, "namespace", "") == "tritops" for node in used)
        if not (uses_our_layers or any(segment.saves_a_pass for segment in self.forward.segments)):
            raise Refusal(NOTHING_TO_FUSE)
        weights = [node for k, node in joint.inputs.items() if k >= arguments and len(node.meta.shape) > 1]
        if modes.autocast and not modes.grad and any(node.op is CAST and node.inputs[0] in weights for node in used):
            raise Refusal("it would cast its weights at every call, where autocast keeps them")

    @property
    def summary(self) -> list[str]:
        """The ops that each plan of the forward pass fuses, and the layers of `tritops.fused` that it calls."""
        groups = [segment.work for segment in self.forward.segments]
        nodes = ancestors(output.node for output in self._joint.outputs)
        groups += [[node] for node in nodes if getattr(node.op, "namespace", "") == "tritops"]
        counted = [collections.Counter(node.op.overloadpacket.__name__.strip("_") for node in each) for each in groups]
        return [", ".join(name + f" x{count}" * (count > 1) for name, count in each.items()) for each in counted]

    def _separate_outputs(self, inputs: Sequence[Node], saved: Sequence[Node]) -> list[Node]:
        """Autograd notices a write to an output that is saved, but not to one that only views what is saved."""
        taken, outputs = {*inputs, *(node.base for node in saved if node.base is not node)}, []
        for node, strides, is_private, *_ in self._joint.outputs:
            root = node.base
            if is_private:
                outputs.append(Node(Kind.OPAQUE, aten.alias.default, (node,), node.meta))
            else:
                is_shared = root in taken or root.kind is Kind.CONSTANT or (root in saved and root is not node)
                outputs.append(_copy(node, strides) if is_shared else node)
                taken.add(root)
        return outputs

    def backward(self, stage: Stage, present: tuple[bool, ...]) -> Steps:
        """They take the saved inputs, the gradients of the stage's outputs, of which some are present, and then the
        other saved tensors."""
        if (stage, present) not in self._backward:
            self._backward[stage, present] = self._new_backward(stage, present)
        return self._backward[stage, present]

    def _new_backward(self, stage: Stage, present: tuple[bool, ...]) -> Steps:
        outputs = self._joint.outputs
        every = [output.tangent for output in outputs if output.tangent]
        tangents = [tangent for k in stage.outputs if (tangent := outputs[k].tangent)]
        missing = {*every} - {tangent for tangent, is_present in zip(tangents, present) if is_present}
        grads = [self._joint.grads.get(position) for position in self.positions]
        if missing:
            grads = gradients.without(
                grads, missing, every, [total for k in stage.earlier if (total := outputs[k].total)]
            )
        # Autograd copies a tensor that is the gradient of two parameters, but not two views of one.
        distinct = list(dict.fromkeys(filter(None, grads)))
        roots = [node.base for node in distinct]
        copies = {x: Node(Kind.OPAQUE, CLONE, (x, None), x.meta) for k, x in enumerate(distinct) if x.base in roots[:k]}
        saved = {*self._given, *self._made}
        ops = [node for node in ancestors(distinct, saved.__contains__) if node.kind is Kind.OPAQUE]
        as_traced = {each.root for node in ops if node.op not in _ANY_STRIDES for each in node.inputs} & {*tangents}
        results = [node and copies.get(node, node) for node in grads]
        return Steps([*self._given, *tangents, *self._made], results, as_traced=as_traced, state=self._state)

    def outputs_among(self, returned: Any) -> list[Tensor]:
        """From what the function itself returns."""
        pairs = zip(self._joint.results, pytree.tree_leaves(returned))
        found = {position: leaf for (source, position), leaf in pairs if source == "outputs"}
        return [found[position] for position in range(self.outputs)]

    def results(self, symbols: Symbols, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        joint = self._joint
        if outputs and self._is_one_result:
            return outputs[0]
        sources = {"inputs": inputs, "outputs": outputs, "values": self._values(symbols)}
        return self._unflatten(iter([sources[source][position] for source, position in joint.results]))
