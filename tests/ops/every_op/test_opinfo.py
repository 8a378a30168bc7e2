"""Every op against PyTorch's own tables of samples: forward, backward, in place, out= and error inputs."""

import collections
import csv
import itertools
from pathlib import Path

import pytest
import torch

import tritops
from tests.oracle import watching
from tests.support import DEVICE, ON_GPU, gathered, setting
from tritops.dispatch import switch
from tritops.harness.conformance import checks
from tritops.harness.conformance.agreement import replicate
from tritops.harness.conformance.opinfo import QUICK_DTYPES, entries_for, errors_of, examine, samples_of
from tritops.harness.conformance.oracle import Oracle, assert_same_error, attempt
from tritops.runtime.dtypes import ALL
from tritops.runtime.execution.executor import Executor

# No table has these, so the named file tests them.
ELSEWHERE = {
    "_amp_foreach_non_finite_check_and_unscale_": "engines/test_lists.py",
    "_amp_update_scale_": "engines/test_lists.py",
    "_fused_adam_": "optim/test_optimizers.py",
    "_fused_adamw_": "optim/test_optimizers.py",
    "_fused_sgd_": "optim/test_optimizers.py",
    "copy_": "engines/test_properties.py",
    "native_dropout": "ops/test_dropout.py",
}
ELSEWHERE |= {name: file for family in gathered("ELSEWHERE") for name, file in family.items()}
# On the CPU, PyTorch has no kernel of this name to compare with, or never calls it.
GPU_ONLY = {"cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"}
GPU_ONLY = GPU_ONLY.union(*gathered("GPU_ONLY"))


def label(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


NAMES = [name for name in tritops.list_ops() if name not in ELSEWHERE and (ON_GPU or name not in GPU_ONLY)]
ENTRIES, COVERS = {}, collections.defaultdict(list)
for _name in NAMES:
    for _entry in entries_for(_name):
        ENTRIES[label(_entry)] = _entry
        COVERS[_entry.name].append(_name)


def families():
    """Ops that share an entry, directly or not, are tested together, so that no sample is run twice."""
    found = []
    for names in map(set, COVERS.values()):
        found = [other for other in found if not other & names] + [names.union(*(x for x in found if x & names))]
    return {min(names): sorted(names) for names in found}


FAMILIES = families()
OTHER_SAMPLES = ON_GPU or not torch.__version__.startswith("2.13.")
with Path(__file__).with_name("served.csv").open(encoding="utf-8", newline="") as _file:
    STATED = {row["op"]: row for row in csv.DictReader(_file)}


def assert_enough_served(oracle, names, column, outcome="served"):
    """served.csv has the counts on the CPU. An op that it does not list may hand nothing back.

    A GPU or another release of torch has other samples, and sends some to other ops. There half will do, or half of
    those that reach the op.
    """
    short = []
    for name in names:
        outcomes = oracle.by_op[name]
        stated = int(STATED.get(name, {}).get(column) or outcomes.total())
        least = min(stated, outcomes.total()) / 2 if OTHER_SAMPLES else stated * 0.9
        if outcomes[outcome] < max(least, 1):
            short.append(f"{name} must serve {stated} {column} by served.csv, and has {dict(outcomes)}")
    assert not short, "\n".join(short)


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        dtypes = sorted(ALL, key=str) if metafunc.config.getoption("--full") else []
        cases = [
            (name, dtype) for name, e in ENTRIES.items() for dtype in dtypes if dtype in e.supported_dtypes(DEVICE)
        ]
        metafunc.parametrize(
            "name, dtype", cases or [pytest.param("", "", marks=pytest.mark.skip("needs --full"))], ids=str
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_samples(family, record_property):
    oracle = watching(FAMILIES[family])
    entries = [entry for entry in ENTRIES.values() if COVERS[entry.name][0] in oracle.names]
    for entry, dtype in itertools.product(entries, QUICK_DTYPES):
        for sample in samples_of(entry, DEVICE, dtype, full=False):
            examine(oracle, entry, sample)
    oracle.verify()
    record_property("outcomes", dict(oracle.outcomes))
    assert_enough_served(oracle, FAMILIES[family], "samples")


def test_every_sample(name, dtype):
    entry = ENTRIES[name]
    oracle = watching(COVERS[entry.name])
    for sample in samples_of(entry, DEVICE, dtype, full=True):
        examine(oracle, entry, sample)
    oracle.verify()


def test_every_op_has_samples_and_no_other_has_a_count():
    assert {name for names in FAMILIES.values() for name in names} == set(NAMES)
    assert set(STATED) <= set(tritops.list_ops())


@pytest.mark.parametrize("name", tritops.list_ops())
def test_cases(name, request):
    oracle = watching([name])
    checks.check_cases(name, DEVICE, oracle, request.config.getoption("--full"))
    oracle.verify()
    has_reference = ON_GPU or name not in GPU_ONLY - {"_fused_rms_norm"}
    assert_enough_served(oracle, [name], "cases", "served" if has_reference else "no reference")


@pytest.mark.parametrize("share", [0, 0.25])
def test_an_op_that_hands_most_calls_back_fails(share):
    stated = int(STATED["add"]["samples"])
    outcomes = ("served" if call < share * stated else "unsupported dtype" for call in range(stated))
    with Oracle(["add"], lambda *call: next(outcomes)) as oracle:
        for _ in range(stated):
            torch.ones(2) + torch.ones(2)
    with pytest.raises(AssertionError, match=f"add must serve {stated} samples"):
        assert_enough_served(oracle, ["add"], "samples")


def test_the_executors_take_turns(monkeypatch):
    in_python, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *arguments: in_python.append(1) or run(*arguments))
    monkeypatch.delenv("TRITOPS_NATIVE", raising=False)
    with watching(["neg"]) as oracle:
        for _ in range(6):
            torch.ones(2, device=DEVICE).neg()
    assert oracle.outcomes == {"served": 6} and len(in_python) == 3


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.error_inputs_func])
def test_error_inputs(name):
    entry, oracle = ENTRIES[name], watching(tritops.list_ops())
    ours = setting(COVERS[entry.name])
    for arguments in errors_of(entry, DEVICE):
        copies = replicate(arguments)  # Unwatched: the interpreter would take a minute to copy the largest.
        with oracle:
            attempt(entry.op, copies)
        expected, copies = attempt(entry.op, replicate(arguments))[1], replicate(arguments)
        with switch.applied(ours):
            assert_same_error(attempt(entry.op, copies)[1], expected)
    oracle.verify()


@pytest.mark.parametrize("name, file", sorted(ELSEWHERE.items()))
def test_op_without_a_table_is_tested_elsewhere(name, file, request):
    assert name in (request.path.parents[2] / file).read_text()
