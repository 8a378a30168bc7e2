"""Times one side of one program in this process, which must be a new one."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tritops
from tritops.dispatch import switch
from tritops.harness import environment
from tritops.harness.benchmarks import peers, timing
from tritops.harness.programs.catalog import PROGRAMS, WARM_UP
from tritops.harness.programs.program import Trial
from tritops.runtime.process import settings

STOCK, OURS = "pytorch", "tritops"
# Where Triton, torch.compile and CUDA keep what they compile. The native executor's build is elsewhere, and stays.
CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}

Record = dict[str, Any]  # The line of JSON that a worker prints.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}", description="Time one side of one program, and print a line of JSON."
    )
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("side", choices=[STOCK, OURS, *peers.PEERS])
    parser.add_argument("--seed", type=int, default=0, help="It decides the weights, the data and the shapes.")
    parser.add_argument("--steps", type=int, help=f"Instead of the program's own number. More than {WARM_UP}.")
    parser.add_argument(
        "--kernel-cache", type=settings.expanded, metavar="FOLDER", help="Use and keep this one, not an empty one."
    )
    parser.add_argument("--backend", help="Instead of the detected one.")
    parser.add_argument("--rehearse", action="store_true", help="Run the backend's plans on the device at hand.")
    parser.add_argument("--everything", action="store_true", help="Also serve the calls that PyTorch runs faster.")
    return parser


def _measure(name: str, side: str, trial: Trial, setting: switch.Setting | None) -> Record:
    """The device is awaited after each step, as by a program that logs its loss."""
    program, seconds = PROGRAMS[name].build(trial), []
    header = {"program": name, "side": side, "device": trial.device, "seed": trial.seed}
    context = peers.PEERS[side].model(program.model) if side in peers.PEERS else switch.applied(setting)
    if context is None:
        return {**header, "skipped": f"{side} has nothing for this model"}
    with context:
        timing.synchronize()
        for index in range(trial.steps):
            start = time.perf_counter()
            result = program.step(index)
            timing.synchronize()
            seconds.append(time.perf_counter() - start)
    if not result.isfinite().all():
        raise ArithmeticError(f"the last step's loss is {result.item()}")
    counted, records = seconds[WARM_UP:], tritops.stats().values()
    return {
        **header,
        "total_seconds": sum(counted),
        "first_seconds": seconds[0],
        "median_seconds": statistics.median(counted),
        "slowest_seconds": max(counted),
        "last_loss": result.item() if result.is_floating_point() else None,
        "served": sum(record.served for record in records),
        "handed_back": sum(record.handed_back for record in records),
        "step_seconds": seconds,
    }


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.steps is not None and options.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}, since the total leaves out that many")
    if not 0 <= options.seed < 1 << 63:
        parser.error("--seed must be from 0 to 2^63 - 1")
    with tempfile.TemporaryDirectory(prefix="tritops-kernels-", ignore_cleanup_errors=True) as empty:
        folder, setting = Path(options.kernel_cache or empty).absolute(), None
        os.environ.update({variable: str(folder / name) for variable, name in CACHES.items()})
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if options.side == OURS:
                setting = environment.resolve(options.backend, options.rehearse, options.everything)
                if setting.target.platform.device_type != timing.accelerator():
                    raise ValueError(f"the programs run on {timing.accelerator()} here, and this backend does not")
            elif options.side != STOCK:
                peers.require_installed(options.side)
        except (ValueError, RuntimeError, OSError) as error:
            parser.error(str(error))
        device = timing.accelerator()
        trial = Trial(device, options.steps or PROGRAMS[options.program].default_steps(device), options.seed)
        with contextlib.redirect_stdout(sys.stderr):
            record = _measure(options.program, options.side, trial, setting)
        print(json.dumps(record), flush=True)
