"""The native executor on other vendors' devices, against stand-ins for their plugins and drivers."""

from pathlib import Path

import pytest
import torch

import tritops
from tests.support import BACKEND, DEVICE, finish, start
from tritops.dispatch import routes, switch

on_a_stand_in = pytest.mark.skipif(
    DEVICE != "cpu" or not hasattr(torch._C, "_acc"), reason="it needs a CPU build that can define a device in Python"
)
SCENARIOS = {
    "same_bytes": "nvidia amd mthreads cambricon acme",
    "contexts": "nvidia mthreads cambricon",
    "clusters": "cambricon",
    "captured_tables": "nvidia",
    "unbuilt_launcher": "nvidia",
    "late_probe": "nvidia mthreads",
    **dict.fromkeys("hand_backs generator wrong_driver failing_driver missing_driver wrong_triton".split(), "mthreads"),
}


@on_a_stand_in
@pytest.mark.parametrize(
    "scenario, vendor", [(name, vendor) for name in SCENARIOS for vendor in SCENARIOS[name].split()]
)
def test_on_a_stand_in(scenario, vendor, tmp_path):
    program = start(
        "-m", "tests.backends.stand_in.scenarios", scenario, vendor, tmp_path, cwd=Path(__file__).parents[2]
    )
    assert "passed" in finish(program)


@pytest.mark.parametrize("name, description", [("triton", "Triton's launcher"), (" Python ", "Python")])
def test_a_launcher_can_be_chosen(monkeypatch, name, description):
    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    monkeypatch.setenv("TRITOPS_LAUNCH", name)
    x, setting = torch.arange(5.0, device=DEVICE), switch.resolve(["mul", "_foreach_add"], None, BACKEND, True, False)
    tritops.reset_stats()
    with switch.applied(setting):
        product, [total] = x * 0.5, torch._foreach_add([x], -3)
    assert product.tolist() == [0, 0.5, 1, 1.5, 2] and total.tolist() == [-3, -2, -1, 0, 1]
    assert tritops.stats() == {"_foreach_add": tritops.OpStats(1), "mul": tritops.OpStats(1)}
    assert routes.describe_launcher(setting, 0) == description


def test_an_unknown_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("TRITOPS_LAUNCH", "fast")
    with pytest.raises(ValueError, match="TRITOPS_LAUNCH is 'fast', and must be one of driver, triton, python"):
        tritops.enable(backend=BACKEND)
