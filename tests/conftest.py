import collections
import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import tritops
from tritops import backends
from tritops.ops.hand_back_rules import slower_calls
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.generic import Family
from tritops.runtime.planning.target import Target

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("full", settings.get_profile("seeded"), max_examples=90)
settings.load_profile("seeded")

os.environ["TRITOPS_TUNING"] = os.path.join(os.devnull, "absent")  # The user's own tuning must not change the plans.

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["TRITOPS_COMPILE_WORKERS"] = "0"  # The tests keep every core busy as it is.
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="the long sweeps: all samples, dtypes and compile targets")
    parser.addoption("--pretrained", action="store_true", help="also the tests that download models")


def pytest_collectstart(collector):
    """Before each file, since importing PyTorch's tables of samples loads a profile of theirs."""
    settings.load_profile("full" if collector.config.getoption("--full") else "seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("pretrained") and not item.config.getoption("--pretrained"):
        pytest.skip("needs --pretrained")


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    def slower_if(builder, condition, reason, original=Builder.slower_if):
        assert not condition or slower_calls(builder._name), f"ops/hand_back_rules.py lacks {builder._name}: {reason}"
        original(builder, condition, reason)

    monkeypatch.setattr(Builder, "slower_if", slower_if)
    torch.manual_seed(0)
    tritops.reset_stats()
    yield
    tritops.disable()


def pytest_runtest_logfinish():
    """The other workers share the device. By now whatever a test put in place of `torch.cuda` has gone."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    outcomes = collections.Counter()
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        outcomes.update(dict(report.user_properties).get("outcomes", {}))
    if outcomes:
        share = outcomes["served"] / outcomes.total()
        terminalreporter.write_line(f"OpInfo: {share:.1%} of {outcomes.total()} calls served; {dict(outcomes)}")


@pytest.fixture
def launches(monkeypatch):
    """The launches of every plan that is made during the test, which starts with none and makes no generic ones."""
    monkeypatch.setattr(backends, "_platform", functools.cache(backends._platform.__wrapped__))
    monkeypatch.setattr(Family, "can_grow", lambda *_: False)
    recorded, plan = [], Target.plan

    def recording(*arguments):
        made = plan(*arguments)
        recorded.extend(made.launches)
        return made

    monkeypatch.setattr(Target, "plan", recording)
    return recorded


@pytest.fixture(params=["native", "python"])
def executor(request, monkeypatch):
    monkeypatch.setenv("TRITOPS_NATIVE", "1" if request.param == "native" else "0")
