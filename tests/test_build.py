"""Building and caching the native executor. A stand-in compiler copies the real library, to keep these quick."""

import shlex
import sys
import time

import pytest
from support import finish, run_python, start_python

from tritops.runtime import native_build

PROGRAM = """
import threading, warnings, torch, tritops
warnings.simplefilter("always")
tritops.enable("add"), tritops.enable(["add", "mul"])
results = []
threads = [threading.Thread(target=lambda: results.append((torch.ones(2, device=DEVICE) + 2).tolist())) for _ in "ab"]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert results == [[3, 3]] * 2 and tritops.stats()["add"].served == 2
"""
NOTICE, FALLBACK = "building the native executor", "TritopsWarning: tritops is using its Python executor"


@pytest.fixture
def cold(tmp_path):
    compiler = tmp_path / "compiler.py"
    compiler.write_text(
        "import os, pathlib, shutil, sys, time\n"
        f"pathlib.Path({str(tmp_path / 'started')!r}).touch()\n"
        "time.sleep(float(os.environ.get('DELAY', 0)))\n"
        f"shutil.copy({str(native_build.library_path())!r}, sys.argv[sys.argv.index('-o') + 1])\n"
    )
    command = shlex.join([sys.executable, str(compiler)])
    return {"TRITOPS_CACHE": str(tmp_path / "cache"), "CXX": command, "TRITOPS_NATIVE": "1"}


def test_sixteen_processes_share_one_build(cold, tmp_path):
    environment = {**cold, "DELAY": "2", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    output = "".join(map(finish, [start_python(PROGRAM, **environment) for _ in range(16)]))
    assert output.count(NOTICE) == 1 and FALLBACK not in output


def test_a_killed_build_and_a_damaged_library_are_rebuilt(cold, tmp_path):
    process = start_python(PROGRAM, **cold, DELAY="20")
    while not (tmp_path / "started").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    process.kill()
    process.wait()
    assert NOTICE in run_python(PROGRAM, **cold)
    [library] = tmp_path.glob("cache/*/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert NOTICE in run_python(PROGRAM, **cold)
    assert "tritops" not in run_python(PROGRAM, **cold)


def test_a_cache_that_cannot_be_written_does_no_harm(cold, tmp_path):
    (tmp_path / "cache").touch()  # A file where the folder should be stops even root.
    output = run_python(PROGRAM, **cold)
    assert NOTICE in output and FALLBACK not in output


@pytest.mark.parametrize("compiler, cause", [("no-such-compiler", r"no C++ compiler"), ("false", "false failed")])
def test_without_a_compiler_python_serves_after_one_warning(cold, compiler, cause):
    output = run_python(PROGRAM, **{**cold, "CXX": compiler})
    assert output.count(FALLBACK) == 1 and cause in output


def test_the_python_executor_can_be_forced(cold):
    assert "tritops" not in run_python(PROGRAM, **{**cold, "TRITOPS_NATIVE": "0"})
