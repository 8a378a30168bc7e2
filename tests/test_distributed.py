"""DDP, FSDP2 and DTensor in real processes: two on gloo through the interpreter, and one on NCCL."""

from pathlib import Path

import pytest
from support import finish, start_python

CASES = Path(__file__).with_name("distributed_cases.py")


@pytest.mark.parametrize(
    "device, backend, world", [("cpu", "interpreter", 2), pytest.param("cuda", "nvidia", 1, marks=pytest.mark.gpu)]
)
def test_ranks_agree_with_one_process(device, backend, world, tmp_path):
    def start(rank):
        arguments = [str(CASES), device, str(rank), str(world), str(tmp_path / "store")]
        code = f"import runpy, sys; sys.argv = {arguments!r}; runpy.run_path(sys.argv[0])"
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        return start_python(code, TRITOPS_BACKEND=backend, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", **hidden)

    for process in [start(rank) for rank in range(world)]:
        assert "all cases agree" in finish(process)
