"""Each kind of file that the release wrote opens whole. tools/record_release.py says how they were made."""

import dataclasses
import hashlib
import io
import json
import re
from pathlib import Path

import pytest
import torch

import tritops
from tests.optim.optim_support import kernels
from tests.optim.test_optim_state import KINDS, exact
from tests.released import STORED
from tests.support import DEVICE, finish, plan_for, randn, start
from tritops import backends
from tritops.reports import calls, results
from tritops.runtime.compilation import tuning
from tritops.runtime.planning.builder import Builder
from tritops.runtime.process import storage

aten = torch.ops.aten
PROGRAM = Path(__file__).with_name("program.py")


def test_the_stored_files_are_as_the_release_wrote_them():
    """A renaming across the repository would otherwise change the evidence along with the code."""
    for digest, name in map(str.split, (STORED / "SHA256SUMS").read_text().splitlines()):
        assert hashlib.sha256((STORED / name).read_bytes()).hexdigest() == digest, name


def plain(value):
    return value.tolist() if torch.is_tensor(value) else value


def state_like(optimizer, saved):
    params = optimizer.param_groups[0]["params"]
    return {index: {key: optimizer.state[params[index]][key] for key in state} for index, state in saved.items()}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("form", ["checkpoint", "pickle"])
def test_a_stored_checkpoint_of_format_1_resumes(name, form):
    """Each was saved after two steps on the CPU, with the third step's gradients and results."""
    stored = torch.load(STORED / "optimizers-1.pt")[name]
    if form == "checkpoint":
        optimizer = KINDS[name]([param.to(DEVICE) for param in stored["params"]], lr=0.5, **stored["options"])
        optimizer.load_state_dict(stored["checkpoint"])
    else:
        optimizer = torch.load(io.BytesIO(stored["pickle"]), DEVICE, weights_only=False)
    [group], [saved_group] = optimizer.param_groups, stored["checkpoint"]["param_groups"]
    assert all(plain(group[key]) == plain(value) for key, value in saved_group.items() if key != "params")
    exact(state_like(optimizer, stored["checkpoint"]["state"]), stored["checkpoint"]["state"])
    for param, grad in zip(group["params"], stored["grads"]):
        param.grad = grad.to(DEVICE)
    with kernels():
        optimizer.step()
    expected = stored["next state"]
    torch.testing.assert_close(group["params"], stored["next params"], check_device=False)
    if name != "TE remainders" or DEVICE == "cpu":  # A remainder shows a GPU's last bit.
        torch.testing.assert_close(state_like(optimizer, expected), expected, check_device=False)


def test_a_result_file_of_version_1_opens_whole(tmp_path):
    stored = STORED / "results-1.json"
    loaded = results.load(stored)
    assert loaded.content() == json.loads(stored.read_text()) and loaded.rows and loaded.verdicts
    (tmp_path / "saved").write_bytes(stored.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert results.load(tmp_path / "saved") == loaded


@pytest.mark.parametrize("name", ["tuning-1.json", "tuning-1-with-settings.json"])
def test_a_tuning_file_of_version_1_opens_whole(name):
    stored = STORED / name
    assert [found._asdict() for found in tuning.read(stored)] == json.loads(stored.read_text())["winners"] != []


def test_the_same_calls_fall_in_the_stored_size_classes(monkeypatch):
    """A winner goes stale when its kernel's source changes, but its size class must keep its meaning."""
    asked, choose = set(), Builder.choose

    def recording(plan, tunable, *traits):
        asked.add((tunable.name, tuning.size_class(plan._name, *traits)))
        return choose(plan, tunable, *traits)

    monkeypatch.setattr(Builder, "choose", recording)
    backend, x = backends.choose("interpreter"), randn(72, 512, dtype=torch.bfloat16)
    for call in (aten.add.Tensor, x, x), (aten.add_.Tensor, x, x.clone()), (aten.sum.dim_IntList, x, [1]):
        plan_for(backend, backend.typical, *call)
    assert {(winner.kernel, winner.size_class) for winner in tuning.read(STORED / "tuning-1.json")} <= asked


def test_recorded_calls_of_version_1_open_whole():
    content = storage.read(STORED / "calls-1.json", calls.FORMAT, calls.VERSION)
    counts = {name: tritops.OpStats(**record) for name, record in content["calls"].items()}
    assert {name: dataclasses.asdict(record) for name, record in counts.items()} == content["calls"]
    assert (counts["add"].served, counts["neg"].handed_back) == (2, 1)


def test_the_same_program_is_recorded_with_the_same_fields(tmp_path):
    """Only users' own scripts read these files, so a new one must hold all that a released one does."""
    command = "-m", "tritops", "run", "--backend", "interpreter", "--json", tmp_path / "calls.json", PROGRAM
    finish(start(*command))
    stored, written = (json.loads(file.read_text()) for file in (STORED / "calls-1.json", tmp_path / "calls.json"))
    assert {key: written[key] for key in stored} == stored


def test_the_same_program_gives_the_same_flag_gems_log(tmp_path):
    """The kernels' names, which close each line in brackets, are free to change."""
    finish(start(PROGRAM, tmp_path / "log", TRITOPS_BACKEND="interpreter"))
    stored, written = (re.sub(r"\(.+\)", "()", file.read_text()) for file in (STORED / "oplist.log", tmp_path / "log"))
    assert written == stored
