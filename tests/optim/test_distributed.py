"""DDP, FSDP2 and DTensor in real processes: two on gloo through the interpreter, and one on NCCL."""

from pathlib import Path

import pytest

from tests.support import run_python

CASES = Path(__file__).with_name("distributed_cases.py")


@pytest.mark.parametrize(
    "device, backend, world", [("cpu", "interpreter", 2), pytest.param("cuda", "nvidia", 1, marks=pytest.mark.gpu)]
)
def test_ranks_agree_with_one_process(device, backend, world, tmp_path):
    arguments = [str(CASES), device, str(world), str(tmp_path / "store")]
    code = f"import runpy, sys; sys.argv = {arguments!r}; runpy.run_path(sys.argv[0])"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    assert run_python(code, TRITOPS_BACKEND=backend, **loopback, **hidden).count("all cases agree") == world
