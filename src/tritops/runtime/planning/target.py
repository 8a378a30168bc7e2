"""From a signature to a Plan whose kernels are ready to launch."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritops.runtime.compilation import limits
from tritops.runtime.compilation.tuning import UNTUNED, Tuning
from tritops.runtime.counters import counter_for
from tritops.runtime.errors import CompileError, HandBack, NeedsRewrite, require, warn_once
from tritops.runtime.execution.platform import Platform
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.signature import Decoder, Flags
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.process.signals import raise_if_from_handler
from tritops.runtime.registry import FLOAT8_PLANNERS, Op, Planner

CACHE_WORDS = 1 << 21  # Each of a plan cache's two generations holds this many words: about 15,000 small plans.

log = logging.getLogger("tritops")


def _sizes(arguments: Sequence[object]) -> Iterator[int]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _sizes(argument)
        elif isinstance(argument, Tensor) and argument.shape:  # A scalar may have come as a number instead.
            yield argument.numel


@dataclass(frozen=True)
class Target:
    """Where plans run, whether calls that PyTorch runs faster are served too, and which tiles were tuned."""

    platform: Platform
    everything: bool = False
    tuning: Tuning = UNTUNED
    allows_other_streams: bool = True  # Whether a call may draw other random numbers than PyTorch's.
    launcher: str | None = None  # The fastest that the native executor may use, if the user has named one.
    needs_proof: frozenset[str] = frozenset()  # Ops that are served only where the tuner saw them win.

    def plan(self, op: Op, signature: Sequence[int]) -> Plan:
        """Whatever goes wrong here has written nothing, so PyTorch can still answer. Only a rehearsal raises."""
        try:
            plan = self._first_plan(op, signature)
        except HandBack as refusal:
            plan = self._refused(op, refusal)
            log.debug("%s: %s, %s", op.qualified_name, "rewritten" if plan.rewrites else "handed back", refusal.args[0])
            return plan
        except Exception as error:
            raise_if_from_handler(error)
            if self.platform.rehearsing and isinstance(error, limits.LimitError):
                raise
            warn_once(f"tritops leaves some calls of {op.name} to PyTorch: {type(error).__name__}: {error}")
            return Plan(counter_for(op.counted_as, "planning failed"))
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s", self.describe(op, plan))
        return plan

    def plan_or_raise(self, op: Op, signature: Sequence[int]) -> Plan:
        """As `plan`, for a call that no user made: nothing is reported, and a planner's fault is the caller's."""
        try:
            return self._first_plan(op, signature)
        except HandBack as refusal:
            return self._refused(op, refusal)

    def _refused(self, op: Op, refusal: HandBack) -> Plan:
        if self.everything and isinstance(refusal, NeedsRewrite):
            return Plan(counter_for(""), rewrites=True)
        return Plan(counter_for(op.counted_as, refusal.args[0]))

    def describe(self, op: Op, plan: Plan) -> str:
        kernels = ", ".join(dict.fromkeys(launch.variant.name for launch in plan.launches)) or "no launch"
        return f"{op.qualified_name}: served on {self.platform.backend.name} by the {plan.origin} kernel ({kernels})"

    def _first_plan(self, op: Op, signature: Sequence[int]) -> Plan:
        """A specialist also declines if its kernel does not compile, as when its block is too big for the chip."""
        decoded, backend = Decoder(op, signature[2:]), self.platform.backend
        has_float8 = decoded.has_float8
        require(
            not has_float8 or (op.qualified_name in FLOAT8_PLANNERS and not decoded.is_complex), "unsupported dtype"
        )
        if not self.everything:
            self._require_speed(op, decoded, signature[1])
        if has_float8:
            return self._plan(op, FLOAT8_PLANNERS[op.qualified_name], decoded, signature)
        if decoded.is_complex:
            assert op.complex_planner
            return self._plan(op, op.complex_planner, decoded, signature)
        if backend.specialised or backend.architectures:
            for origin, specialist in backend.specialists(self.platform.describe(signature[1]), op.name):
                try:
                    planner = functools.partial(specialist, op.planner)
                    return self._plan(op, planner, decoded, signature)._replace(origin=origin)
                except (HandBack, CompileError) as refusal:
                    log.debug("%s: declined by %s, %s", op.qualified_name, origin, refusal)
        return self._plan(op, op.planner, decoded, signature)

    def _require_speed(self, op: Op, decoded: Decoder, index: int) -> None:
        device, needs_proof = self.platform.describe(index), op.name in self.needs_proof
        if (rule := self.tuning.rule(device, op.name, needs_proof)) is None:
            if needs_proof and not self.tuning.measured(device.name):
                warn_once(f"tritops has been timed on another device than the {device.name}; run `tritops tune` here")
            return require(not needs_proof, "it has not been timed on this device")
        require(not rule.is_wrong, "the tuner found a wrong result on this device")
        require(rule.serves(_sizes(decoded.arguments[: op.inputs])), "PyTorch is faster: as timed on this device")

    def _plan(self, op: Op, planner: Planner, decoded: Decoder, signature: Sequence[int]) -> Plan:
        inputs, outs, index = decoded.arguments[: op.inputs], decoded.arguments[op.inputs :], signature[1]
        device, flags = self.platform.describe(index), Flags.decode(signature[0])
        # A continuation gets one list, and takes the outs itself.
        outs, returns = ([], 1) if op.continuation else (outs, op.returns)
        builder = Builder(op.name, device, flags, len(decoded.tensors), outs, self.everything, self.tuning)
        results = planner(builder, *inputs)
        plan = builder.finish(counter_for(op.counted_as), [results] if returns == 1 else results if returns else [])
        may_draw = self.allows_other_streams or op.name in self.platform.matched_streams
        require(may_draw or not plan.random, "the random numbers would not be PyTorch's")
        for launch in plan.launches:
            if self.platform.rehearsing or launch.programs > device.grid:
                limits.check(launch, device)
        self.platform.prepare_all([launch.variant for launch in plan.launches], index)
        return plan
