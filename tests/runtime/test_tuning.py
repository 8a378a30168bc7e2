"""The tuner's search, the tuning file, and that every candidate is right for any shape."""

import dataclasses
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.test_properties import shapes, views
from tests.support import DEVICE, ON_GPU, gathered, randn, run_python, setting
from tritops.dispatch import switch
from tritops.engines.elementwise import pointwise
from tritops.harness import environment, tuner
from tritops.harness.benchmarks import timing
from tritops.harness.cases.from_schema import Case
from tritops.harness.conformance import oracle
from tritops.runtime.compilation import tuning
from tritops.runtime.compilation.tuning import TUNABLES, Winner
from tritops.runtime.errors import CompileError, TritopsWarning
from tritops.runtime.process.storage import NewerFileError

aten = torch.ops.aten
CONFIG = {"warps": 2, "vectors": 4}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITOPS_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def winner(**changes):
    device = environment.current_device(setting()).name
    return Winner(device, triton.__version__, "flat", pointwise.FLAT.hash, "neg float32 4^8", CONFIG, 1.5)._replace(
        **changes
    )


def warps_of(launches, numel):
    x = randn(numel)
    with switch.applied(setting("neg")):
        result = x.neg()
    assert torch.equal(result, -x)
    return launches[-1].variant.warps


def test_a_winner_serves_its_size_class_on_its_device(launches):
    tuning.save([winner(), winner(device="another", size_class="neg float32 4^9")])
    assert [warps_of(launches, numel) for numel in (40_000, 65_536, 65_537)] == [2, 2, 4]


def test_calls_never_look_at_the_file(monkeypatch):
    tuning.save([winner()])
    x = randn(40_001)
    with switch.applied(setting("neg")):
        x.neg()
        monkeypatch.setattr(tuning.Tuning, "find", None)
        assert torch.equal(x.neg(), 0 - x)
    assert tuning.load() is tuning.load()


def rewrite(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"hash": "', '"hash": "0', "stale"),
        ('"triton": "', '"triton": "0', "stale"),
        ('"warps": 2', '"warps": 3', "stale"),
        ('"kernel": "', '"kernel": "old ', "stale"),
        ("]", "", "not whole JSON"),
        ('"gain"', '"profit"', "damaged"),
        ('"version": 2', '"version": 3', "has version 3"),
    ],
)
def test_a_stale_or_damaged_file_is_ignored_with_one_warning(file, launches, old, new, message):
    tuning.save([winner()])
    rewrite(file, old, new)
    with pytest.warns(TritopsWarning, match=message) as caught:
        assert [warps_of(launches, 50_001 + len(old) + len(new) + extra) for extra in (0, 100)] == [4, 4]
    assert len(caught) == 1


def test_saving_renews_what_is_stale_and_keeps_the_rest(file):
    others = [winner(device="another", hash="old"), winner(triton="1.0"), winner(size_class="abs float32 4^8")]
    tuning.save([*others, winner(hash="old")])
    tuning.save([winner()])
    assert sorted(tuning.read(file), key=str) == sorted([*others, winner()], key=str)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(tuning.load().usable(winner().device)) == 2


def test_saving_never_destroys_a_file_that_it_cannot_read(file):
    found = winner()
    file.write_text("precious")
    tuning.save([found])
    assert Path(f"{file}.damaged").read_text() == "precious"
    rewrite(file, '"version": 2', '"version": 3')
    with pytest.raises(NewerFileError):
        tuning.save([found._replace(gain=9.0)])
    assert json.loads(file.read_text())["winners"][0]["gain"] == 1.5


def test_concurrent_tuners_lose_nothing(file):
    program = """
        import multiprocessing, os
        from tritops.runtime.compilation import tuning

        def tune():
            for k in range(40):
                tuning.save([tuning.Winner(f"{os.getpid()} {k}", "3", "flat", "0", "any", {}, 1.0)])
                tuning.read(tuning.path())

        tuners = [multiprocessing.get_context("fork").Process(target=tune) for _ in range(3)]
        [tuner.start() for tuner in tuners], [tuner.join() for tuner in tuners]
        assert not any(tuner.exitcode for tuner in tuners)
    """
    run_python(program)
    assert len(tuning.read(file)) == 120 and sorted(os.listdir(file.parent))[0] == "tuning.json"


def test_the_search_rejects_what_is_wrong_or_does_not_compile(monkeypatch, launches):
    """The clock here says that fewer warps are faster, then more vectors."""
    launch_flat = pointwise.IterationSpace.launch_flat

    def sabotaged(space, plan, block, warps):
        vectors = block // space.block(plan.device, warps, 1)
        if (warps, vectors) == (2, 2):
            raise CompileError("planted")
        launch_flat(space, plan, block, warps)
        if (warps, vectors) == (2, 4):
            pointwise.fill(plan, space.outputs[0].view((1,)), 7)

    def race(sides, rounds):
        timings = []
        for side in sides:
            with side.setting():
                config = switch.current().target.tuning._config or {"warps": 4, "vectors": 2}
            timings.append(real_race([side], 1)[0]._replace(median=10 * config["warps"] - config["vectors"], noise=0))
        return timings

    real_race = timing.race
    monkeypatch.setattr(pointwise.IterationSpace, "launch_flat", sabotaged)
    monkeypatch.setattr(timing, "race", race)
    search = tuner.Tuner(setting())
    [(best, rejected)] = search.tune(Case("neg", torch.float32, (40_000,)))
    assert (best.config, best.gain, best.size_class) == ({"warps": 2, "vectors": 1}, 2, "neg float32 4^8")
    assert [(config["vectors"], why[:12]) for config, why in rejected] == [(2, "it does not "), (4, "wrong result")]
    assert not list(search.tune(Case("neg", torch.float32, (50_000,))))


class Everywhere(tuning.Tuning):
    def __init__(self, tunable, config):
        super().__init__()
        self.configs = {tunable: config}

    def find(self, device, tunable, traits):
        return self.configs.get(tunable)


CALLS = {
    "flat": lambda x, dim: (aten.mul.Tensor, x, x),
    "tiled": lambda x, dim: (aten.add.Tensor, x, x.mT.contiguous().mT),
    "lists": lambda x, dim: (aten._foreach_mul_.Scalar, [x, x.clone()], 3),
    "reading lists": lambda x, dim: (aten._foreach_norm.Scalar, [x, x[0]]),
    "reduce": lambda x, dim: (aten.max.dim, x, dim),
    "resident": lambda x, dim: (aten._log_softmax.default, x, dim, False),
    "cumsum": lambda x, dim: (aten.cumsum.default, x.long(), dim),
    "matmul": lambda x, dim: (aten.mm.default, randn(131, 70, dtype=torch.half), randn(70, 259, dtype=torch.half)),
}
CALLS |= {name: call for family in gathered("TUNED_CALLS") for name, call in family.items()}


@pytest.mark.parametrize("name", TUNABLES)
def test_any_candidate_is_right_for_any_shape(name, pytestconfig):
    large = shapes(min_rank=2, max_rank=3).filter(lambda shape: torch.Size(shape).numel() > 1000)

    @settings(max_examples=8 if ON_GPU or pytestconfig.getoption("--full") else 3)
    @given(st.data(), large)
    def examples(data, shape):
        check_a_candidate(name, data, shape)

    examples()


def check_a_candidate(name, data, shape):
    x, dim = (
        data.draw(views(shape, st.sampled_from([torch.float32, torch.bfloat16]))),
        data.draw(st.integers(0, len(shape) - 1)),
    )
    usual = setting(real_tiles=True)
    candidates = TUNABLES[name].candidates()[::-1]  # Hypothesis begins with the first, and other tests run the default.
    chosen = Everywhere(TUNABLES[name], data.draw(st.sampled_from(candidates)))
    tuned = dataclasses.replace(usual, target=dataclasses.replace(usual.target, tuning=chosen))
    overload, *args = CALLS[name](x, dim)
    assert oracle.check(tuned, overload, (tuple(args), {})) == "served" and x.device.type == DEVICE
