"""The `tritops` command from end to end: an installed wheel, run outside the checkout."""

import json
import re
import shutil
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest
from support import BACKEND, DEVICE, ON_GPU, finish, install, start

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = install(ROOT, tmp_path_factory.mktemp("wheel"))
    shutil.copy(Path(__file__).with_name("planted.py"), site)
    (site / "planted-1.dist-info").mkdir()
    (site / "planted-1.dist-info/METADATA").write_text("Name: planted\nVersion: 1\n")
    (site / "planted-1.dist-info/entry_points.txt").write_text("[tritops.backends]\nplanted = planted:PLANTED\n")
    return site


class Command:
    def __init__(self, site, folder):
        self.site, self.folder = site, folder
        self.environment = {"PYTHONPATH": f"{site}:{folder}", "TRITOPS_TUNING": folder / "tuning.json"}
        self.environment |= {"TRITOPS_BACKEND": BACKEND, "GLOO_SOCKET_IFNAME": "lo"}

    def start(self, line, launcher=None, **environment):
        launcher = launcher or [self.site / "bin/tritops"]
        return start(*launcher, *line.split(), cwd=self.folder, **self.environment | environment)

    def __call__(self, line, status=0, **options):
        return finish(self.start(line, **options), status)

    def json(self, line, status=0, **options):
        output = self(f"{line} --json", status, **options)
        return json.loads(output[re.search(r"^[\[{]$", output, re.MULTILINE).start() :])

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text).replace("DEVICE", repr(DEVICE)))

    def read(self, name):
        return json.loads((self.folder / name).read_text())


@pytest.fixture
def tritops(site, tmp_path):
    return Command(site, tmp_path)


def test_info(tritops):
    facts = tritops.json("info")
    assert (facts["backend"], facts["problems"]) == (BACKEND, []) and {"device", "triton", "kernel cache"} <= set(facts)
    tritops.write("tuning.json", "{")
    output = tritops("info", 1, CXX="absent", TRITOPS_CACHE=tritops.folder, TRITOPS_NATIVE=1)
    assert "no C++ compiler named absent" in output and "tuning.json is not whole JSON" in output


def test_ops(tritops):
    found = {entry["op"]: entry for entry in tritops.json("ops threshold mm abs --backend cambricon")}
    assert [found[name]["kernel"] for name in ("threshold", "mm", "abs")] == ["specialised", "off", "generic"]
    assert set(found["mm"]["forms"]) == {"default", "out"}
    [product] = tritops.json("ops mm --backend nvidia")
    assert product["kernel"] == "generic" and "unaligned" in product["off_for"] and not found["abs"]["off_for"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("test treshold", "did you mean threshold"),
        ("test add --devices 0,99", "--devices takes"),
        ("bench add --backend mthreads", "needs the package torch_musa"),
        ("bench --suite modles", "did you mean models"),
        ("bench add --out absent/results.json", "absent/results.json cannot be written"),
        ("bench add --peer liger", "needs the package liger_kernel"),
        ("tune add --shapes absent.yaml", "absent.yaml cannot be read"),
        ("run absent.py", "absent.py does not exist"),
        ("report absent.json", "absent.json cannot be read"),
        ("check add", "inside a git checkout"),
    ],
)
def test_misuse_is_one_line(tritops, line, message):
    [said] = [
        line
        for line in tritops(line, 2).splitlines()
        if "building the native" not in line and line.startswith(("error", "Trace"))
    ]
    assert message in said


# ---- run

PROGRAM = """
    import sys, torch, tritops
    print(sys.argv[1:], __name__, tritops.__file__)
    x = torch.linspace(0, 1, 12, device=DEVICE).view(3, 4).t().requires_grad_()
    torch.native_dropout(x[0].tanh() * 2, 0.5, True)[0].sum().backward()
    x.detach().cfloat() * 2
    y = x.tanh()
    sys.exit(3)
"""


@pytest.mark.parametrize("target", ["folder/program.py", "-m folder.program"])
def test_run_keeps_arguments_and_status_and_counts_calls(tritops, target):
    tritops.write("folder/program.py", PROGRAM)
    output = tritops(f"run --verify --json calls.json {target} --help -m", 3)
    assert f"['--help', '-m'] __main__ {tritops.site}" in output and re.search(r"\d+ calls agree", output)
    assert re.search(r"mul +2 +1 +unsupported dtype \(1\)", output)
    assert tritops.read("calls.json")["calls"]["tanh"] == {"served": 2, "reasons": {}}


def test_run_shows_the_programs_own_error(tritops):
    tritops.write("program.py", "import torch\ntorch.ones(2, device=DEVICE) + torch.ones(3, device=DEVICE)")
    output = tritops("run --include add program.py", 1)
    assert re.search(r'Traceback.*\n  File "\S*program.py", line 2', output) and "invalid arguments (1)" in output


def test_verify_names_a_planted_wrong_kernel(tritops):
    tritops.write("program.py", PROGRAM)
    output = tritops("run --verify --backend planted program.py", 1)
    assert "aten::tanh disagrees with PyTorch" in output and "program.py:7: y = x.tanh()" in output
    assert "float32[4, 3] strides [1, 4]" in output and "Mismatched elements: 1 / 12" in output


def test_run_under_torchrun(tritops):
    tritops.write(
        "program.py",
        "import os, torch\nfor _ in range(1 + int(os.environ['RANK'])): torch.ones(2, device=DEVICE).neg()",
    )
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", "-m", "tritops"
    assert tritops("run --json calls.json program.py", launcher=torchrun).count("tritops served") == 1
    assert [tritops.read(f"calls.{rank}.json")["calls"]["neg"]["served"] for rank in range(2)] == [1, 2]


# ---- test


def test_a_wrong_result_a_crash_and_a_hang_are_each_one_ops_result(tritops):
    line = f"test cos sin tanh zero_ --backend planted --quick --jobs 2 --timeout {60 if ON_GPU else 20} --out out.json"
    output = tritops(line, 1)
    statuses = {verdict["op"]: verdict["status"] for verdict in tritops.read("out.json")["verdicts"]}
    faulty = {"cos": "crashed", "sin": "timed out", "tanh": "failed"}
    assert statuses == faulty | dict.fromkeys(("cos_", "sin_", "tanh_", "zero_"), "passed")
    assert "SIGABRT" in output and "Tensor-likes are not close" in tritops("report out.json")


def test_a_rehearsal_against_the_cpu(tritops):
    results = tritops.json("test threshold_backward --backend cambricon --rehearse --quick --reference cpu")
    [verdict] = results["verdicts"]
    assert verdict["status"] == "passed" and verdict["served"] > 10 and "rehearsed" in results["environment"]["device"]


# ---- bench, compare and tune


def test_bench_with_own_shapes_and_peers_then_compare(tritops):
    tritops.write("shapes.yaml", "_softmax: [[4, 64], [2, 3, 8]]\nadaptive_max_pool3d: [[9]]")
    tritops.write("flag_gems.py", "from contextlib import nullcontext as use_gems")
    tritops.write("liger_kernel/transformers/functional.py", "def liger_softmax(x): raise OSError('no driver')")
    tritops("bench --shapes shapes.yaml --dtype FP16 --quick --peer flaggems --peer liger --out a.json", 1)
    results = tritops.read("a.json")
    first, second, pool = results["rows"]
    assert (results["version"], results["complete"], results["environment"]["backend"]) == (1, True, BACKEND)
    assert (first["op"], first["dtype"], first["shape"], second["shape"]) == ("_softmax", "float16", "4x64", "2x3x8")
    assert (first["moved"], first["served"], list(first["peers"])) == (2 * 2 * 256, 1, ["flaggems"]) and pool["error"]
    assert "liger failed: OSError: no driver" in first["note"] and bool(first["ours_device"]) == ON_GPU
    compared = tritops.json("compare a.json a.json --fail-below 1")
    assert compared["speed_up"] == 1 and [row["op"] for row in compared["left_out"]] == ["adaptive_max_pool3d"]
    tritops("report a.json --format html --out page.html")
    assert "µs" in tritops("report a.json --format csv", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert "<svg" in (tritops.folder / "page.html").read_text()


def test_a_suite(tritops):
    rows = tritops.json("bench --suite small --quick")["rows"]
    assert len(rows) > 20 and all(
        bool(row["served"]) != row["op"].startswith("hand-back") for row in rows if "mm" not in row["op"]
    )


@pytest.mark.parametrize("line, key, number", [("bench", "rows", signal.SIGINT), ("test", "verdicts", signal.SIGTERM)])
def test_an_interrupted_run_keeps_its_results(tritops, line, key, number):
    process = tritops.start(f"{line} --quick --out out.json")
    while not (tritops.folder / "out.json").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    assert "partial" in finish(process, 130)
    assert tritops.read("out.json")[key] and not tritops.read("out.json")["complete"]


def test_tune(tritops):
    output = tritops("tune neg_ --quick")
    [winner] = tritops.read("tuning.json")["winners"]
    assert winner["kernel"] == "flat" and winner["size_class"] in output and winner["gain"] >= 1
    assert tritops.json("info")["tuned classes"] == "1"


# ---- check


@pytest.fixture
def checkout(tritops):
    """A repository whose one commit is our source."""
    shutil.copytree(ROOT / "src", tritops.folder / "src", ignore=shutil.ignore_patterns("__pycache__"))

    def git(*arguments):
        identity = "-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"
        return subprocess.run(
            ["git", *identity, *arguments], cwd=tritops.folder, check=True, capture_output=True, timeout=60
        ).stdout

    git("init"), git("add", "src"), git("commit", "-m", "Base")
    return git


NEW_OP = """
    from __future__ import annotations

    import triton.language as tl

    from tritops.engines.formulas import formula
    from tritops.engines.language import Tile
    from tritops.runtime.dtypes import FLOATS


    @formula(dtypes=FLOATS)
    def deg2rad(x: Tile) -> Tile:
        return x * tl.full((), 0.017453292519943295, x.dtype)
"""
SLOWDOWN = """
    from tritops.runtime.builder import Builder

    launch = Builder.launch
    Builder.launch = lambda *arguments, **named: [launch(*arguments, **named) for _ in range(10)]
"""


def test_check_times_a_new_op_and_catches_a_wrong_result(tritops, checkout):
    tritops.write("src/tritops/ops/angles.py", NEW_OP)
    before = checkout("status", "--porcelain", "--ignored")
    report = tritops("check deg2rad_ --quick")
    assert r"# deg2rad\_: passed" in report and "The op is new" in report and "Before and after" not in report
    assert checkout("status", "--porcelain", "--ignored") == before
    tritops.write("src/tritops/ops/angles.py", NEW_OP.replace("0.0174", "0.0184"))
    report = tritops("check deg2rad_ --quick", 1)
    assert "does not give PyTorch's answers" in report and "Tensor-likes are not close" in report


def test_check_catches_a_slowdown(tritops, checkout):
    tritops.write("src/tritops/ops/slow.py", SLOWDOWN)
    tritops("check zero_ --quick --base HEAD --out report.md", 1)
    report = (tritops.folder / "report.md").read_text()
    assert "which is below 0.95" in report and "## Before and after" in report and "| slower |" in report


def test_check_names_what_it_cannot_run(tritops, checkout):
    assert "git knows no commit 'absent'" in tritops("check add --base absent", 2)
    assert "did you mean add?" in tritops("check addd", 2)
    tritops.write("src/tritops/ops/broken.py", "def (")
    assert "fails after the change: SyntaxError" in tritops("check add", 1)
