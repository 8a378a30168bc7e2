"""From a signature to a Plan whose kernels are ready to launch."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritops.runtime.builder import Builder
from tritops.runtime.counters import counter_for
from tritops.runtime.errors import HandBack, warn_once
from tritops.runtime.plan import Plan
from tritops.runtime.platform import Platform
from tritops.runtime.registry import Op
from tritops.runtime.signature import Decoder, Flags

CACHE_WORDS = 1 << 21  # Each of a plan cache's two generations holds this many words: about 15,000 small plans.


@dataclass(frozen=True)
class Target:
    """Where plans run, and whether calls that PyTorch runs faster are served too."""

    platform: Platform
    everything: bool = False

    def plan(self, op: Op, signature: Sequence[int]) -> Plan:
        """Never raises: whatever goes wrong here has written nothing, so PyTorch can still answer."""
        try:
            return self._plan(op, signature)
        except HandBack as refusal:
            return Plan(counter_for(op.name, refusal.args[0]))
        except Exception as error:
            self._report(op, error)
            return Plan(counter_for(op.name, "planning failed"))

    def _plan(self, op: Op, signature: Sequence[int]) -> Plan:
        decoded, index = Decoder(op, signature[2:]), signature[1]
        inputs, outs = decoded.arguments[: op.inputs], decoded.arguments[op.inputs :]
        device = self.platform.describe(index)
        builder = Builder(device, Flags.decode(signature[0]), len(decoded.tensors), outs, self.everything)
        results = op.planner(builder, *inputs)
        returns = op.returns
        plan = builder.finish(counter_for(op.name), [results] if returns == 1 else results if returns else [])
        for launch in plan.launches:
            self.platform.prepare(launch.variant, index)
        return plan

    @staticmethod
    def _report(op: Op, error: Exception) -> None:
        warn_once(f"tritops leaves some calls of {op.name} to PyTorch: {type(error).__name__}: {error}")
