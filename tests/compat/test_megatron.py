"""Megatron-Core trains examples/megatron_gpt.py on our stand-ins, with its own optimizer wrappers."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ON_GPU, finish, start

EXAMPLE = Path(__file__).parents[2] / "examples" / "megatron_gpt.py"
SAVED, STEPS = 6, 12
PRECISION_AWARE = "--precision-aware"  # Which the fallback lacks.


class Run(NamedTuple):
    optimizer: str
    losses: list[float]
    scales: list[float]
    norms: list[float]  # Of the steps that were not skipped.
    served: dict[str, int]


def train(steps, *options):
    stand_in = [] if ON_GPU else [Path(__file__).with_name("cpu_as_cuda.py")]
    output = finish(start(*stand_in, EXAMPLE, "--steps", steps, *options, TORCHDYNAMO_DISABLE=1))
    figures = [list(map(float, re.findall(rf"{name} ([\d.]+)", output))) for name in (": loss", ", scale", "t norm")]
    served = ast.literal_eval(re.search("tritops served: (.*)", output)[1])
    return Run(re.search(r"steps with (\S+)", output)[1], *figures, served)


@pytest.mark.parametrize(
    "provided, module, options",
    [
        (["apex", "amp_C", "transformer_engine"], "transformer_engine", ["--distributed-optimizer"]),
        (["apex", "amp_C", "transformer_engine"], "transformer_engine", []),
        (["transformer_engine", "apex"], "transformer_engine", ["--distributed-optimizer", PRECISION_AWARE]),
        (["apex", "amp_C"], "apex", ["--distributed-optimizer"]),
        (["apex", "amp_C"], "apex", []),
    ],
    ids=["all-distributed", "all", "precision-aware", "apex-distributed", "apex"],
)
def test_a_resumed_run_tracks_the_torch_fallback(provided, module, options, tmp_path, request):
    full = request.config.getoption("--full")
    if not full and request.node.callspec.id != "all-distributed":
        pytest.skip("needs --full")
    ours = *options, "--provide", *provided
    fallback = train(STEPS, *(option for option in options if option != PRECISION_AWARE), "--provide")
    before, after = (train(steps, "--checkpoint", tmp_path, *ours) for steps in (SAVED, STEPS))
    assert fallback.optimizer == "torch.optim.adamw.AdamW" and not fallback.served
    assert before.optimizer == f"tritops.compat.{module}.FusedAdam"
    for run in (before, after):
        assert all(run.served.get(name) for name in ("apex_adam_", "apex_l2norm", "apex_scale_", "norm_backward"))
    assert len(before.norms) < SAVED, "no step overflowed"
    assert max(before.norms) > 1, "no step was clipped"
    assert fallback.losses[-1] < fallback.losses[0] - 1
    assert before.scales + after.scales == fallback.scales
    assert before.losses + after.losses == pytest.approx(fallback.losses, rel=1e-3)
    assert before.norms + after.norms == pytest.approx(fallback.norms, rel=1e-2)
    if full and not ON_GPU:  # There the gradient of the embedding is summed in no fixed order.
        assert before.losses + after.losses == train(STEPS, *ours).losses
