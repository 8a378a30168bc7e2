"""The `tritops` command from end to end. Most runs share this process, since a new one takes seconds to start."""

import faulthandler
import json
import re
import shutil
import signal
import sys
import textwrap
import warnings
from pathlib import Path

import pytest

from tests.support import BACKEND, DEVICE, ON_GPU, finish, install, start
from tritops import backends, cli, reset_stats
from tritops.harness.benchmarks import benchmark
from tritops.harness.conformance import workers
from tritops.reports.results import Results, Row

ROOT = Path(__file__).parents[2]


class Command:
    """Runs in a folder that holds a package with the backend of planted.py."""

    def __init__(self, folder, capfd):
        self.folder, self._capfd = folder, capfd
        self.environment = {"PYTHONPATH": folder, "TRITOPS_TUNING": folder / "tuning.json"}
        self.environment |= {"TRITOPS_BACKEND": BACKEND, "GLOO_SOCKET_IFNAME": "lo"}
        shutil.copy(Path(__file__).with_name("planted.py"), folder)
        self.write("planted-1.dist-info/METADATA", "Name: planted\nVersion: 1\n")
        self.write("planted-1.dist-info/entry_points.txt", "[tritops.backends]\nplanted = planted:PLANTED\n")

    def start(self, line, launcher=("-m", "tritops"), **environment):
        return start(*launcher, *line.split(), cwd=self.folder, **self.environment | environment)

    def apart(self, line, status=0, **options):
        return finish(self.start(line, **options), status)

    def here(self, line, status=0):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), pytest.raises(SystemExit) as ending:
            for name, value in self.environment.items():
                patch.setenv(name, str(value)) if name != "PYTHONPATH" else patch.syspath_prepend(value)
            patch.chdir(self.folder), patch.setattr(sys, "argv", ["tritops", *line.split()])
            patch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
            warnings.resetwarnings(), backends.available.cache_clear(), reset_stats()
            cli.main()
        output = "".join(reversed(self._capfd.readouterr()))
        assert (ending.value.code or 0) == status, output
        return output

    def __call__(self, line, status=0):
        """On a GPU, a benchmark attaches the profiler and a fault spoils the device, so the run is kept apart."""
        return self.apart(line, status) if ON_GPU else self.here(line, status)

    def json(self, line, status=0):
        output = self(f"{line} --json", status)
        return json.loads(output[re.search(r"^[\[{]$", output, re.MULTILINE).start() :])

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text).replace("DEVICE", repr(DEVICE)))

    def read(self, name):
        return json.loads((self.folder / name).read_text())


@pytest.fixture
def tritops(tmp_path, capfd):
    yield Command(tmp_path, capfd)
    backends.available.cache_clear()
    for name, module in list(sys.modules.items()):
        if name in ("folder", "liger_kernel.transformers") or str(
            getattr(module, "__dict__", {}).get("__file__")
        ).startswith(str(tmp_path)):
            del sys.modules[name]


def test_an_installed_wheel_runs_outside_the_checkout(tritops):
    site = install(ROOT, tritops.folder)
    installed = {"launcher": [site / "bin/tritops"], "PYTHONPATH": site}
    [version] = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert tritops.apart("--version", **installed) == f"tritops {version}\n"
    tritops.write("program.py", PROGRAM)
    output = tritops.apart("run program.py", 3, **installed)
    assert f"__main__ {site}" in output and "tritops served" in output and "Python executor" not in output


def test_info(tritops):
    facts = tritops.json("info")
    assert (facts["backend"], facts["problems"]) == (BACKEND, []) and {"device", "triton", "kernel cache"} <= set(facts)
    tritops.write("tuning.json", "{")
    output = tritops.apart("info", 1, CXX="absent", TRITOPS_CACHE=tritops.folder, TRITOPS_NATIVE=1)
    assert "no C++ compiler named absent" in output and "tuning.json is not whole JSON" in output


def test_ops(tritops):
    found = {entry["op"]: entry for entry in tritops.json("ops threshold mm abs --backend cambricon")}
    assert [found[name]["kernel"] for name in ("threshold", "mm", "abs")] == ["specialised", "off", "generic"]
    assert set(found["mm"]["forms"]) == {"default", "out"}
    [product] = tritops.json("ops mm --backend nvidia")
    assert product["kernel"] == "generic" and "unaligned" in product["off_for"]
    assert "tritops tune" in found["abs"]["off_for"]
    assert tritops.json("ops exp --backend nvidia")[0]["off_for"] == "complex128"
    assert [entry["op"] for entry in tritops.json("ops softmax")] == ["_softmax", "_softmax_backward_data"]


def test_missing_ops(tritops):
    found = {entry["op"]: entry for entry in tritops.json("ops --missing")}
    assert "FFT" in found["_fft_r2c"]["out_of_scope"] and found["_fft_r2c"]["core"] and not found["geqrf"]["core"]
    assert found["_mixed_dtypes_linear"]["out_of_scope"] is None and not found.keys() & {"add", "softmax"}
    assert [entry["op"] for entry in tritops.json("ops --missing aten::_FFT_c*")] == ["_fft_c2c", "_fft_c2r"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("test treshold", "did you mean threshold"),
        ("test add --devices 0,99", "--devices takes"),
        ("bench add --backend mthreads", "needs the package torch_musa"),
        ("bench --suite modles", "did you mean models"),
        ("bench add --out absent/results.json", "absent/results.json cannot be written"),
        ("bench add --peer liger", "needs the package liger_kernel"),
        ("bench --suite programs --peer ligre", "the peers are compile, reduce-overhead, flaggems, liger"),
        ("bench --suite large --seed 1", "--seed needs one of the suites"),
        ("run --verify --profile planted.py", "--profile cannot go with --verify"),
        ("tune add --shapes absent.yaml", "absent.yaml cannot be read"),
        ("run absent.py", "absent.py does not exist"),
        ("report absent.json", "absent.json cannot be read"),
        ("check add", "inside a git checkout"),
        ("check add --keep absent", "absent is not a folder"),
        ("bench --shapes planted.py --out planted.py", "planted.py is an input"),
        ("run --json planted.py planted.py", "planted.py is an input"),
    ],
)
def test_misuse_is_one_line(tritops, line, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)  # As if it were not installed.
    [said] = [
        line
        for line in tritops.here(line, 2).splitlines()
        if "building the native" not in line and line.startswith(("error", "Trace"))
    ]
    assert message in said


@pytest.mark.parametrize("line", ["compare a a --fail-below nan", "check add --fail-below nan", "test --timeout nan"])
def test_nan_is_no_limit(tritops, line):
    assert "Invalid value" in tritops.here(line, 2)


def test_every_path_expands_the_home_folder(tritops, monkeypatch):
    tritops.write("home/shapes.yaml", "addd: [[3]]"), tritops.write("home/program.py", "print('ran')")
    tritops.here("info")  # The executor is loaded, so another home folder does not have it built again.
    monkeypatch.setenv("HOME", str(home := tritops.folder / "home"))
    Results({}, [Row("add", 2, 1)], complete=True).save(home / "a.json")
    assert f"{home}/shapes.yaml: tritops has no op" in tritops.here("bench --shapes=~/shapes.yaml", 2)
    assert f"{home}/absent/a cannot be written" in tritops.here("test neg --out=~/absent/a", 2)
    assert "git checkout" in tritops.here("check add --keep=~ --out=~/report.md", 2)
    assert "ran" in tritops.here("run --json=~/calls.json ~/program.py")
    tritops.here("report ~/a.json --out=~/report.txt"), tritops.here("compare ~/a.json ~/a.json --out=~/change.txt")
    assert {"calls.json", "report.txt", "change.txt"} <= {path.name for path in home.iterdir()}


# ---- run

PROGRAM = """
    import sys, torch, tritops
    print(sys.argv[1:], __name__, tritops.__file__)
    x = torch.linspace(0, 1, 12, device=DEVICE).view(3, 4).t().requires_grad_()
    (x[0].tanh() * 2).relu().sum().backward()
    x.detach().chalf() * 2
    y = x.tanh()
    sys.exit(3)
"""


@pytest.mark.parametrize("target", ["folder/program.py", "-m folder.program"])
def test_run_keeps_arguments_and_status_and_counts_calls(tritops, target):
    tritops.write("folder/program.py", PROGRAM)
    output = tritops(f"run --verify --json calls.json {target} --help -m", 3)
    assert "['--help', '-m'] __main__" in output and re.search(r"\d+ calls agree", output)
    assert re.search(r"mul +2 +1 +[\d.,]+ +unsupported dtype \(1\)", output)
    assert tritops.read("calls.json")["calls"]["tanh"] == {"served": 2, "reasons": {}}


def test_run_shows_where_time_goes(tritops):
    tritops.write("program.py", "import torch\ntorch.fft.rfft(torch.ones(5, 1237, device=DEVICE).neg().t())")
    output = tritops("run --json calls.json program.py")
    plain = tritops.read("calls.json")
    assert re.search(r"neg +1 +0 +[\d.]+\n", output) and "tritops run --profile adds" in output.splitlines()[-1]
    assert plain["version"] == 1 and plain["host_seconds"]["neg"] > 0 and plain["device_seconds"] is None
    assert f"making {plain['overhead']['plans']} plans" in output and plain["overhead"]["planning_seconds"] > 0
    output = tritops("run --profile --exclude fill_ --json calls.json program.py")
    profiled = tritops.read("calls.json")
    assert profiled["calls"]["neg"] == plain["calls"]["neg"] and profiled["device_seconds"]["neg"] > 0
    assert list(profiled["without_kernel"]) == ["_fft_r2c"] and profiled["profile_ended_early"] is None
    assert re.search(r"_fft_r2c +1 +[\d.]+", output) and re.search(r"fill_ +0 +0 +[\d.]+ +off", output)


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
    assert tritops.apart("run --json calls.json program.py", launcher=torchrun).count("tritops served") == 1
    assert [tritops.read(f"calls.{rank}.json")["calls"]["neg"]["served"] for rank in range(2)] == [1, 2]


# ---- test


def test_a_wrong_result_a_crash_and_a_hang_are_each_one_ops_result(tritops, monkeypatch):
    serve = workers._serve  # A forked worker would otherwise print pytest's stack as it aborts.
    monkeypatch.setattr(workers, "_serve", lambda *arguments: (faulthandler.disable(), serve(*arguments)))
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
    tritops.write("liger_kernel/__init__.py", "")  # So it comes before one that is installed.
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
    assert "µs" in tritops.apart("report a.json --format csv", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert "<svg" in (tritops.folder / "page.html").read_text()


def test_compare_fails_a_run_that_is_incomplete(tritops):
    for name, complete in ("whole.json", True), ("part.json", False):
        Results({}, [Row("add", 2, 1)], complete=complete).save(tritops.folder / name)
    assert "error: the second run is incomplete" in tritops.here("compare whole.json part.json --fail-below 0", 1)
    assert "Fault: the second run is incomplete." in tritops.here("compare whole.json part.json")


def test_a_run_that_dies_does_not_leave_the_results_of_the_one_before(tritops, monkeypatch):
    Results({}, [Row("add", 2, 1)], complete=True).save(tritops.folder / "out.json")
    monkeypatch.setattr(benchmark, "time_case", lambda *_: sys.exit(9))
    tritops.here("bench add --quick --out out.json", 9)
    assert tritops.read("out.json")["complete"] is False


def test_a_suite(tritops):
    rows = tritops.json("bench --suite small --quick")["rows"]
    handed_back = {row["op"] for row in rows if not row["served"] and "mm" not in row["op"]}
    # The interpreter's backend has no rules of speed, so it serves complex numbers too.
    assert len(rows) > 20 and handed_back == ({"hand-back: complex add"} if ON_GPU else set())


@pytest.mark.parametrize("line, key, number", [("bench", "rows", signal.SIGINT), ("test", "verdicts", signal.SIGTERM)])
def test_an_interrupted_run_keeps_its_results(tritops, monkeypatch, line, key, number):
    def save_and_interrupt(results, path, save=Results.save):
        save(results, path)
        monkeypatch.setattr(Results, "save", save)
        signal.raise_signal(number)

    monkeypatch.setattr(Results, "save", save_and_interrupt)
    assert "partial" in tritops.here(f"{line} zero_ fill_ --quick --out out.json", 130)
    assert tritops.read("out.json")[key] and not tritops.read("out.json")["complete"]


def test_tune(tritops):
    output = tritops("tune neg_ --quick")
    [winner] = tritops.read("tuning.json")["winners"]
    assert winner["kernel"] == "flat" and winner["size_class"] in output and winner["gain"] >= 1
    assert tritops.json("info")["tuned classes"] == "1"


def test_qualify(tritops):
    output, report = tritops("qualify neg_ --quick"), tritops.read("tritops-report.json")
    assert [(verdict["op"], verdict["status"]) for verdict in report["verdicts"]] == [("neg_", "passed")]
    assert report["rows"] and all(row["served"] for row in report["rows"]) and report["complete"]
    assert report["environment"]["problems"] == "none" and report["environment"]["launcher"] in output


def test_another_vendors_op_is_refused(tritops):
    assert "only the backend amd or hygon has miopen_batch_norm" in tritops("test miopen_batch_norm", 2)
