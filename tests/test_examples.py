"""The examples, run as a user runs them."""

import re
import runpy
from pathlib import Path

import pytest
from support import ON_GPU, finish, start

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments, status=0):
    environment = {"COLUMNS": "120", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return finish(start(*arguments, cwd=EXAMPLES, **environment), status)


def test_train_prints_curves_that_agree(tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes("\ufeffA line of [bold]text[/].\r\n\r\n".encode() * 60)
    output = run("train.py", "--text", text, "--steps", "5")
    assert float(re.search(r"between the curves: (\S+)", output)[1]) < 0.01
    assert re.search(r"overflow: PyTorch (\[1.*\]), tritops \1", output)
    assert re.search(r"_fused_adamw_ +│ 5 +│ +│", output) and ON_GPU != ("mean nothing" in output)


@pytest.mark.parametrize("content, cause", [("text".encode("utf-16"), "as UTF-8"), (b"\n\n", "too little text")])
def test_train_names_what_is_wrong_with_a_file(content, cause, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    assert cause in run("train.py", "--text", tmp_path / "text.txt", status=2)


@pytest.mark.parametrize("options", [[], ["--shard"]])
def test_torchrun(options):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    output = run(
        "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={2 - ON_GPU}", "distributed.py", *options
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 5


def test_trainer():
    assert float(re.search(r"mean loss (\S+)", run("trainer.py"))[1]) < 4.5  # It starts at log(256) = 5.5.


def test_the_table_of_ops_is_current():
    docs = EXAMPLES.parent / "docs"
    assert runpy.run_path(str(docs / "generate.py"))["op_table"]() == (docs / "ops.md").read_text("utf-8")
