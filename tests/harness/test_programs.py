"""The whole programs of `tritops bench`, and its sweep of random shapes."""

import collections
import json
import math
import os
import subprocess
import sys
import types

import pytest
import torch

from tests.support import BACKEND, DEVICE, finish, setting, start
from tritops.harness.benchmarks import benchmark, catalog, peers, timing
from tritops.harness.programs import suite, worker
from tritops.harness.programs.catalog import PROGRAMS, WARM_UP
from tritops.harness.programs.program import Trial
from tritops.harness.suites import random_shapes
from tritops.reports import results
from tritops.reports.comparison import Comparison
from tritops.reports.document import as_text
from tritops.reports.results import Results, Row
from tritops.reports.summary import summarise
from tritops.runtime.torch_private import TorchDispatchMode, pytree


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add((op, *(x.shape for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor))))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_meets_new_shapes_at_every_step_and_a_seed_repeats_it(name):
    def run(seed):
        program, steps = PROGRAMS[name].build(Trial("cpu", 4, seed)), []
        for index in range(4):
            with Shapes() as shapes:
                steps.append((program.step(index).tolist(), shapes.seen))
        return steps

    steps = run(1)
    assert steps == run(1) and steps != run(2)
    assert all(shapes.difference(*(seen for _, seen in steps[:k])) for k, (_, shapes) in enumerate(steps))


def test_sizes_repeat_only_when_all_are_used():
    sizes = Trial("cpu", 6, 0).random_sizes(10, 20, each=2)
    assert len(sizes) == 12 and sorted(sizes[:10]) == list(range(10, 20))


def test_a_worker_runs_alone_and_leaves_no_cache(tmp_path):
    arguments = "-m", "tritops.harness.programs", "recommender", "tritops", "--steps=7", f"--backend={BACKEND}"
    output = finish(start(*arguments, TMPDIR=tmp_path, TRITON_CACHE_DIR=tmp_path / "users"))
    [record] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    first, *_, sixth, seventh = seconds = record["step_seconds"]
    assert len(seconds) == 7 and record["served"] > 100 and math.isfinite(record["last_loss"])
    assert (record["total_seconds"], record["first_seconds"]) == (sixth + seventh, first)
    assert record["slowest_seconds"] == max(sixth, seventh)
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(("users", "tritops-kernels"))]


@pytest.mark.parametrize(
    "line, message",
    [
        ("grapes pytorch", "invalid choice: 'grapes'"),
        ("graphs pytorch --steps 5", "--steps must be more than 5"),
        ("graphs pytorch --seed -1", "--seed must be from 0"),
        ("graphs flaggems", "needs the package flag_gems"),
        ("graphs tritops --backend mthreads", "needs the package torch_musa"),
    ],
)
def test_a_worker_explains_misuse(monkeypatch, capsys, line, message):
    monkeypatch.setattr(sys, "argv", ["worker", *line.split()]), monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit) as ending:
        worker.main()
    assert ending.value.code == 2 and message in capsys.readouterr().err


def test_the_suite_gives_every_side_the_same_trial_and_outlives_a_failure(monkeypatch, tmp_path):
    trials, caches = collections.defaultdict(set), []

    def run(command, **_):
        name, side, cache, *options = command[3:]
        trials[name].add(tuple(options)), caches.append(cache)
        if side == "compile" or (name, side) == ("bert", "tritops"):
            said = "Traceback (most recent call last):\n  File x\nRuntimeError: no memory\nSee the manual.\n"
            return subprocess.CompletedProcess(command, 1, "", said)
        seconds = {"pytorch": 3, "tritops": 2, "liger": 4}[side]
        record = {"program": name, "served": 9, "handed_back": 1, "total_seconds": seconds}
        record |= dict.fromkeys(suite.SINGLE_STEPS.values(), 1 / seconds)
        record |= {"skipped": "liger has nothing for this model"} if (name, side) == ("graphs", "liger") else {}
        return subprocess.CompletedProcess(command, 0, f"a library's chatter\n{json.dumps(record)}\n", "")

    bench = timing.Bench(setting(), seed=7, peers=["compile", "liger"], switch_options=["--everything"])
    monkeypatch.setattr(subprocess, "run", run)
    Results({}, list(catalog.run(bench, "programs")), complete=True).save(tmp_path / "a.json")
    found = results.load(tmp_path / "a.json")
    totals = {row.op: row for row in found.rows if row.suite == "programs"}
    assert all(len(sides) == 1 and {"--seed=7", "--everything"} < set(*sides) for sides in trials.values())
    assert len(set(caches)) == len(caches) and list(totals) == list(PROGRAMS)
    assert totals["bert"].error == "tritops failed with status 1: RuntimeError: no memory"
    assert (totals["llama"].stock, totals["llama"].ours, totals["llama"].peers) == (3e6, 2e6, {"liger": 4e6})
    assert "compile failed" in totals["graphs"].note and "liger has nothing" in totals["graphs"].note
    text = as_text(summarise(found))
    assert "Suite programs: 1.5 times as fast" in text and "slowest step" in text and f"steps {WARM_UP + 1} to" in text
    assert len(Comparison(found, found).matches) == len(PROGRAMS) - 1


def test_liger_patches_only_the_families_that_it_knows(monkeypatch):
    patched = []
    liger = types.SimpleNamespace(apply_liger_kernel_to_llama=lambda model: patched.append(model))
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    models = {name: PROGRAMS[name].build(Trial("cpu", 1, 0)).model for name in ("llama", "bert", "graphs")}
    assert [name for name, model in models.items() if peers.PEERS["liger"].model(model)] == ["llama"]
    assert patched == [models["llama"]]


# ---- The sweep


def described(seed, **options):
    return [(call.name, call.dtype, call.label) for call in random_shapes.calls(seed, **options)]


def test_a_seed_decides_the_calls():
    assert described(1) == described(1) and len(set(described(1)) & set(described(2))) < 5
    assert set(described(1, each=4)) < set(described(1))


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_are_large_and_awkward_on_every_axis(seed):
    calls = list(random_shapes.calls(seed))
    assert len(calls) == 168 and all(4e6 <= math.prod(call.shape) <= 9e7 for call in calls)
    assert {(len(call.shape), call.dtype) for call in calls} == {
        (r, d) for r in (2, 3, 4) for d in random_shapes.DTYPES
    }
    for axis in 0, 1, -2, -1:
        extents = {call.shape[axis] for call in calls}
        assert set(random_shapes.TINY) <= extents and max(extents) > 100_000 and any(n % 2 and n > 100 for n in extents)


@pytest.mark.parametrize("seed", range(3))
def test_every_random_call_is_valid_and_does_work(seed):
    for case in random_shapes.calls(seed, random_shapes.INTERPRETED):
        call = case.make()
        result, first = (pytree.tree_leaves(tensors)[0] for tensors in (call(), call.args))
        assert result.device.type == DEVICE and result.numel() and result.data_ptr() != first.data_ptr(), case.label


@pytest.mark.parametrize("slow_call", [math.inf, 0])
def test_the_sweep_has_floors_and_peers_and_outlives_a_failure(monkeypatch, slow_call):
    broken = random_shapes.Kind(lambda *_: random_shapes.Form("wrong", lambda x: x.view(0)))
    monkeypatch.setattr(random_shapes, "KINDS", {"broken": broken, "sum": random_shapes.KINDS["sum"]})
    monkeypatch.setattr(random_shapes, "EACH", 3), monkeypatch.setattr(benchmark, "SLOW_CALL", slow_call)
    monkeypatch.setitem(peers.PEERS, "same", peers.PEERS["compile"]._replace(call=timing.Side))
    failed, row = catalog.run(timing.Bench(setting(), quick=True, seed=5, peers=["same"]), "sweep")
    assert "invalid" in failed.error and (row.suite, row.op, row.dtype) == ("sweep, seed 5", "sum", "bfloat16")
    assert row.floor and row.served == 1 and list(row.peers) == ["same"] and ("once" in row.note) == (not slow_call)


def test_the_summary_gives_the_floor_and_the_worst_row():
    rows = [Row("sum", 8, 4, "float32", "3x5", "sweep", floor=1), Row("var", 1, 2, "float32", "7x2", "sweep", floor=2)]
    [_, headline] = summarise(Results({}, rows, complete=True)).paragraphs
    assert "2 times the floor" in headline and "0.5 of PyTorch's speed: var float32 7x2" in headline
