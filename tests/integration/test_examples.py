"""The examples, run as a user runs them, and what the docs quote or name."""

import multiprocessing
import os
import re
import runpy
import socket
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers.models.gpt2.modeling_gpt2  # Once, for every forked process.

from tests.support import ON_GPU, TIME_LIMIT, finish, start

EXAMPLES = Path(__file__).parents[2] / "examples"
DOCS, NAMED = EXAMPLES.parent / "docs", (".github", "docs", "examples", "src", "tests", "tools")
ENVIRONMENT = {"COLUMNS": "120", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def as_main(arguments, variables):
    os.chdir(EXAMPLES), os.environ.update(ENVIRONMENT | variables), warnings.resetwarnings(), torch.set_num_threads(1)
    sys.argv = list(map(str, arguments))
    runpy.run_path(sys.argv[0], run_name="__main__")


def rank_variables(ranks):
    """What torchrun would set."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


@pytest.fixture
def run(capfd):
    """Without a GPU an example's processes are forked from this one, which spares them seconds of imports."""

    def run(*arguments, status=0, distributed=False):
        if ON_GPU:
            torchrun = ["-m", "torch.distributed.run", *RENDEZVOUS, "--nproc-per-node=1"] * distributed
            return finish(start(*torchrun, *arguments, cwd=EXAMPLES, **ENVIRONMENT), status)
        fork, groups = multiprocessing.get_context("fork"), rank_variables(2) if distributed else [{}]
        processes = [fork.Process(target=as_main, args=(arguments, variables)) for variables in groups]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIME_LIMIT / len(processes)), process.kill(), process.join()
        output = "".join(capfd.readouterr())
        assert {process.exitcode for process in processes} == {status}, output
        return output

    return run


def test_train_prints_curves_that_agree(run, tmp_path, monkeypatch):
    config = transformers.GPT2Config  # The interpreter's time goes with the number of layers and of tokens.
    monkeypatch.setattr("transformers.GPT2Config", lambda **sizes: config(**sizes | {"n_layer": 1, "n_positions": 16}))
    text = tmp_path / "text.txt"
    text.write_bytes("\ufeffA line of [bold]text[/].\r\n\r\n".encode() * 60)
    output = run("train.py", "--text", text, "--steps", "6")
    assert float(re.search(r"between the curves: (\S+)", output)[1]) < 0.01
    assert re.search(r"overflow: PyTorch (\[1.*\]), tritops \1", output)
    assert ON_GPU or not re.search(r"tritops \[.*5", output), "no update came before the last loss"
    assert re.search(r"_fused_adamw_ +│ 6 +│ +│", output) and ON_GPU != ("mean nothing" in output)


@pytest.mark.parametrize("content, cause", [("text".encode("utf-16"), "as UTF-8"), (b"\n\n", "too little text")])
def test_train_names_what_is_wrong_with_a_file(run, content, cause, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    assert cause in run("train.py", "--text", tmp_path / "text.txt", status=2)


@pytest.mark.parametrize("options", [[], ["--shard"]])
def test_distributed(run, options):
    output = run("distributed.py", *options, distributed=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 5


def test_trainer(run):
    assert float(re.search(r"mean loss (\S+)", run("trainer.py"))[1]) < 4.5  # It starts at log(256) = 5.5.


def test_continuous_batching_gives_the_tokens_of_generate(run):
    output = run("continuous_batching.py")
    assert re.search(r"generate: +(\[\[\d.*)\ncontinuous batching: \1\n", output)
    assert len(re.findall(r"(reshape_and_cache\w+|varlen_attention) OpStats\(served=\d\d, reasons={}\)", output)) == 2


def test_new_ops():
    assert finish(start(EXAMPLES / "new_ops.py")).count("OpStats(served=1, reasons={})") == 3


@pytest.mark.parametrize("page", ["adding-an-op.md", "walkthrough.md"])
def test_the_code_that_the_docs_quote_exists(page):
    code = "".join(path.read_text() for path in (EXAMPLES / "new_ops.py", *(EXAMPLES.parent / "src").rglob("*.py")))
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert blocks and not [block for block in blocks if block not in code and not block.startswith("tritops.enable")]


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_the_files_and_sections_that_the_docs_name_exist(page):
    text, files = page.read_text("utf-8"), [str(path) for part in NAMED for path in (DOCS.parent / part).rglob("*.*")]
    for name in re.findall(r"`([\w/]+/\w+\.(?:py|cpp|h|csv))`", text):
        assert any(file.endswith(f"/{name}") for file in files), name
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], section


def test_the_table_of_ops_is_current():
    """Its counts hold only for the release of torch that they name."""
    pages = runpy.run_path(str(DOCS / "generate.py"))["op_table"](), (DOCS / "ops.md").read_text("utf-8")
    if f"for torch {'.'.join(torch.__version__.split('.')[:2])}. " not in pages[1]:
        pages = [re.sub(r"The counts are .*", "", page) for page in pages]
    assert pages[0] == pages[1]
