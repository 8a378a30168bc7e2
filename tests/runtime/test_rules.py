"""Hand-back rules that are measured on the device, and the cautious default without them."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tritops
from tests.support import BACKEND, randn
from tritops import backends, cli
from tritops.dispatch import coverage, selection, switch
from tritops.harness import environment, tuner
from tritops.harness.benchmarks import timing
from tritops.harness.cases.from_schema import Case
from tritops.harness.conformance import oracle
from tritops.ops import hand_back_rules
from tritops.runtime.compilation import tuning
from tritops.runtime.errors import CompileError, TritopsWarning
from tritops.runtime.execution.platform import Interpreter
from tritops.runtime.planning.rules import LARGE, LOSES, SMALL, TIES, WINS, WRONG, Measurement, current_stack, rule_from
from tritops.runtime.planning.target import Target
from tritops.runtime.process.storage import FileError

SLOWER = "PyTorch is faster: as timed on this device"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITOPS_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def acme(monkeypatch):
    """The device at hand, as an unmeasured vendor's."""
    record = dataclasses.replace(backends.choose(BACKEND), name="acme", everything=False, measured_on="")
    monkeypatch.setitem(backends.available(), "acme", record)


def rehearsal(*ops, everything=False):
    return switch.resolve(ops, None, "amd", everything, True)


def measured(op, elements, outcome, *reasons, **changes):
    device = environment.current_device(rehearsal("neg")).name
    found = Measurement("amd", device, current_stack(), op, f"float32 {elements}", elements, outcome, list(reasons))
    return found._replace(**changes)


def test_an_op_that_has_not_been_timed_waits_to_be_named_or_tuned(monkeypatch):
    lacking = hand_back_rules.OFF_UNLESS_NAMED - {op.name for op in selection.aten_ops()}
    assert not any(hasattr(torch.ops.aten, name) for name in lacking)
    monkeypatch.setattr(coverage, "OFF_UNLESS_NAMED", {"flip", "tril"})
    platform = Interpreter(backends.choose("nvidia"))

    def off(**options):
        return coverage.coverage(platform, tuning.load(), **options).off & {"flip", "tril", "add"}

    assert off() == {"flip", "tril"} and not off(named=True) and not off(everything=True)
    monkeypatch.setattr(tuning.Tuning, "ops_that_win", lambda self, backend: {"flip"})
    assert off() == {"tril"}


def outcome_of(name, *arguments, everything=False):
    """None if the op is off, "served", or the reason for handing it back."""
    function = getattr(torch, name)
    tritops.reset_stats()
    with switch.applied(rehearsal(name, everything=everything)):
        result = function(*arguments)
    record = tritops.stats().get(name)
    torch.testing.assert_close(result, function(*arguments))
    return record and ("served" if record.served else next(iter(record.reasons)))


@given(st.lists(st.tuples(st.integers(0, 10**9), st.sampled_from([WINS, TIES, LOSES])), min_size=1), st.booleans())
def test_a_rule_serves_a_measured_size_only_if_all_its_calls_did_well(points, needs_proof):
    rule = rule_from([Measurement("", "", "", "", "", *point, []) for point in points], needs_proof)
    good = (WINS,) if needs_proof else (WINS, TIES)
    for size, _ in points:
        assert rule.serves([size]) == all(outcome in good for other, outcome in points if other == size)
    smallest, largest = min(points)[0], max(points)[0]
    assert rule.serves([0]) == (rule.serves([smallest]) and (smallest <= SMALL or not needs_proof))
    assert rule.serves([2**62]) == (rule.serves([largest]) and (largest >= LARGE or not needs_proof))


def test_between_two_sizes_the_nearer_decides_unless_the_op_needs_proof():
    points = [measured("neg", 10, LOSES), measured("neg", 1000, WINS), measured("neg", 100_000, LOSES)]
    assert str(rule_from(points, needs_proof=False)) == "101 to 10,000 elements"
    assert str(rule_from(points, needs_proof=True)) == "1,000 elements"


def test_a_built_in_rule_is_lifted_only_if_all_its_calls_win_and_one_is_large():
    points = [measured("mm", LARGE, WINS, "a", "b"), measured("mm", 2, LOSES, "b"), measured("mm", 3, WINS)]
    points.append(measured("mm", 4, WINS, "only small"))
    rule = rule_from(points, needs_proof=True)
    assert rule.lifted == {"a"} and str(rule) == "up to 3 elements"


def test_calls_follow_the_rule_at_sizes_that_come_from_a_generic_plan():
    tuning.save([], [measured("neg", 10, LOSES), measured("neg", 1000, WINS), measured("neg", 10, WINS, device="x")])
    sizes = 90, 91, 99, 100, 101, 102, 5000, 97
    assert [outcome_of("neg", randn(size)) for size in sizes] == ["served" if n > 100 else SLOWER for n in sizes]
    assert outcome_of("neg", randn(5), everything=True) == outcome_of("abs", randn(5)) == "served"


def test_a_wrong_result_turns_the_op_off():
    tuning.save([], [measured("neg", 10, WINS), measured("neg", 1000, WRONG)])
    assert outcome_of("neg", randn(10)) == "the tuner found a wrong result on this device"


def test_an_op_that_is_left_to_the_vendor_needs_a_win_on_this_very_device(file):
    x = randn(2, 16, 16)
    assert outcome_of("bmm", x, x) is None
    tuning.save([], [measured("bmm", 1024, WINS, device="another")])
    with pytest.warns(TritopsWarning, match="timed on another device"):
        assert outcome_of("bmm", x, x) == "it has not been timed on this device"
    found = tuner.Tuner(rehearsal("bmm", everything=True)).measure(Case("bmm", torch.float32, (2, 16, 16, 16)))
    assert found.elements == 1024
    tuning.save([], [found._replace(outcome=WINS), found._replace(outcome=WINS, call="large", elements=LARGE)])
    assert outcome_of("bmm", x, x) == "served"


@pytest.mark.parametrize("ours, noise, outcome", [(9, 0, WINS), (9.9, 0, TIES), (9, 0.1, TIES), (11, 0, LOSES)])
def test_the_tuner_counts_a_difference_within_the_noise_as_none(monkeypatch, ours, noise, outcome):
    monkeypatch.setattr(timing, "race", lambda *_: [timing.Timing(10, noise, 0, 0), timing.Timing(ours, noise, 1, 0)])
    found = tuner.Tuner(rehearsal("add", everything=True)).measure(Case("add", torch.float32, (3, 5)))
    assert found == measured("add", 30, outcome, call="float32 3x5")


def test_the_tuner_records_a_wrong_result(monkeypatch):
    def disagree(*arguments, **options):
        raise AssertionError("it differs")

    monkeypatch.setattr(oracle, "check", disagree)
    assert tuner.Tuner(rehearsal("neg", everything=True)).measure(Case("neg", torch.float32, (3, 5))).outcome == WRONG


@pytest.mark.parametrize("error", [NotImplementedError, torch.OutOfMemoryError, CompileError])
def test_other_troubles_are_no_wrong_result(monkeypatch, error):
    """The vendor's kernel is missing or runs out of memory, or ours does not compile."""

    def fail(*arguments):
        raise error("of a test")

    measure = functools.partial(
        tuner.Tuner(rehearsal("neg", everything=True)).measure, Case("neg", torch.float32, (3, 5))
    )
    if error is CompileError:
        monkeypatch.setattr(Target, "_plan", fail)
        with pytest.warns(TritopsWarning, match="of a test"):
            assert measure() is None
        return
    attempts = iter([(None, error("of a test"))])
    monkeypatch.setattr(oracle, "attempt", lambda *call, real=oracle.attempt: next(attempts, None) or real(*call))
    if error is NotImplementedError:
        assert measure().outcome == WINS
    else:
        with pytest.raises(error):
            measure()


def test_the_command_keeps_rules_and_names_a_wrong_result(monkeypatch, acme):
    monkeypatch.setattr(tuner, "_against_vendor", lambda _, case, arguments: WRONG if case.name == "neg_" else WINS)
    result = CliRunner().invoke(cli.app, "tune neg --backend acme --no-tiles --quick --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and {name for name, *_ in report["errors"]} == {"neg_"}
    assert report["served"]["neg"].startswith("up to") and report["served"]["neg_"] == "none, since a result was wrong"
    listed = json.loads(CliRunner().invoke(cli.app, "ops neg abs --backend acme --json").stdout)
    assert [entry["op"] for entry in listed if not entry["off_for"].startswith("all calls")] == ["neg"]
    assert listed[-1]["off_for"] == "all calls: a result was wrong"
    assert "wrong results on this device in neg_" in environment.diagnose("acme")[1][0]


def test_a_folder_is_not_taken_for_a_damaged_file(file):
    file.mkdir()
    with pytest.raises(FileError, match="must be a plain file"):
        tuning.save([])
    assert list(file.parent.iterdir()) == [file]


def test_an_unmeasured_vendor_gets_tensor_lists_alone():
    amd, enflame, nvidia = (Interpreter(backends.choose(name)) for name in ("amd", "enflame", "nvidia"))
    ops = {"add", "mm", "_foreach_add_", "_fused_adamw_", "_fused_rms_norm"}
    assert ops - coverage.coverage(amd, tuning.UNTUNED).off == {"_foreach_add_", "_fused_adamw_"}
    assert ops - coverage.coverage(amd, tuning.UNTUNED, named=True).off == ops - {"mm"}
    assert ops - coverage.coverage(amd, tuning.UNTUNED, everything=True).off == ops
    assert ops - coverage.coverage(enflame, tuning.UNTUNED).off == set()
    assert ops - coverage.coverage(nvidia, tuning.UNTUNED).off == ops
    tuned = tuning.Tuning(measurements=[measured("add", 1, WINS), measured("mm", 1, TIES)])
    assert ops - coverage.coverage(amd, tuned).off == {"add", "_foreach_add_", "_fused_adamw_"}


def test_an_unmeasured_device_is_reported_and_tuning_turns_ops_on(acme):
    x = randn(7)
    with pytest.warns(TritopsWarning, match="has not been timed on this device"), tritops.enabled(backend="acme"):
        tritops.reset_stats()
        x.neg(), torch._foreach_neg([x])
    assert tritops.stats() == {"_foreach_neg": tritops.OpStats(1)}
    facts, problems = environment.diagnose("acme")
    assert "unmeasured" in facts["hand-back rules"] and not problems
    tuning.save([], [measured("neg", 7, WINS, backend="acme", device=facts["device"])])
    with tritops.enabled(backend="acme"):
        tritops.reset_stats()
        x.neg(), x.abs()
    assert tritops.stats() == {"neg": tritops.OpStats(1)}
    assert "measured on this device for 1 op" in environment.diagnose("acme")[0]["hand-back rules"]


def test_measurements_of_other_versions_are_ignored():
    tuning.save([], [measured("neg", 10, LOSES, stack="tritops 0, torch 1, Triton 2")])
    with pytest.warns(TritopsWarning, match="stale results"):
        assert outcome_of("neg", randn(10)) == "served"


@pytest.mark.parametrize("change", [{"elements": -1}, {"outcome": "fine"}, {"reasons": [[]]}, {"op": None}])
def test_a_damaged_measurement_is_named(file, change):
    tuning.save([], [measured("neg", 10, LOSES)._replace(**change)])
    with pytest.warns(TritopsWarning, match=f"damaged list of measurements: see {next(iter(change))!r} in number 1"):
        assert outcome_of("neg", randn(10)) == "served"


def test_a_file_of_version_1_keeps_its_winners_when_measurements_join_them(file):
    stored = shutil.copy(Path(__file__).parents[1] / "stored" / "tuning-1-with-settings.json", file)
    winners = tuning.read(stored)
    tuning.save([], [measured("neg", 10, LOSES)])
    tuning.save([], [measured("neg", 10, WINS), measured("neg", 20, TIES)])
    assert json.loads(file.read_text())["version"] == 2 and sorted(tuning.read(file)) == sorted(winners)
    assert [each.outcome for each in tuning.load().measurements] == [WINS, TIES]


def test_the_rarer_ops_are_on_unless_they_are_random_slower_or_untimed():
    off = coverage.coverage(Interpreter(backends.choose("nvidia")), tuning.load()).off
    assert off.isdisjoint({"index_copy", "index_copy_", "roll", "digamma", "polar"})
    assert off >= {"poisson", "cauchy_", "_fused_dropout", "gcd", "_foreach_clone"}
