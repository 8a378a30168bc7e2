"""Building and caching the native executor. A stand-in compiler copies the real library, to keep these quick."""

import contextlib
import os
import shlex
import signal
import time

import pytest

from tests.support import ON_GPU, run_python, start_python
from tritops.runtime.execution.native import build

# Processes are forked, one for each set of variables, so that they share the seconds that the imports take.
PROGRAM = """
import multiprocessing, os, threading, warnings, torch, tritops
{imports}

def program(variables):
    os.environ.update(variables)
    warnings.simplefilter("always")
    tritops.enable("add"), tritops.enable(["add", "mul"])
    results = []
    add = lambda: results.append((torch.ones(2, device=DEVICE) + 2).tolist())
    threads = [threading.Thread(target=add) for _ in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == [[3, 3]] * 2 and tritops.stats()["add"].served == 2

for group in {groups}:
    processes = [multiprocessing.get_context("fork").Process(target=program, args=(each,)) for each in group]
    [process.start() for process in processes], [process.join() for process in processes]
    assert not any(process.exitcode for process in processes)
    print("END OF GROUP", flush=True)
"""
NOTICE, FALLBACK = "building the native executor", "TritopsWarning: tritops is using its Python executor"


def outputs(*groups, **environment):
    """What each group of processes says. The members of a group start together."""
    imports = "" if ON_GPU else "import tritops.dispatch.routes, tritops.dispatch.selection"
    return run_python(PROGRAM.format(imports=imports, groups=groups), **environment).split("END OF GROUP")[:-1]


@pytest.fixture
def cold(tmp_path):
    started, library = (shlex.quote(str(path)) for path in (tmp_path / "started", build.library_path()))
    (compiler := tmp_path / "compiler.sh").write_text(
        f'touch {started}; sleep "${{DELAY:-0}}"; while [ "$1" != -o ]; do shift; done; cp {library} "$2"\n'
    )
    return {"TRITOPS_CACHE": str(tmp_path / "cache"), "CXX": shlex.join(["sh", str(compiler)]), "TRITOPS_NATIVE": "1"}


def test_sixteen_processes_share_one_build(cold, tmp_path):
    [output] = outputs([{}] * 16, **cold, DELAY=2, TRITON_CACHE_DIR=tmp_path / "triton")
    assert output.count(NOTICE) == 1 and FALLBACK not in output


def test_a_killed_build_and_a_damaged_library_are_rebuilt(cold, tmp_path, monkeypatch, capsys):
    process = start_python(
        "from tritops.runtime.execution.native import build; build.library_path()", **cold, DELAY=600
    )
    for name, value in cold.items():
        monkeypatch.setenv(name, value)
    try:
        while not (tmp_path / "started").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.kill(), process.wait()  # Its compiler lives on, and must not hold the lock.
        whole = (library := build.library_path()).read_bytes()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert NOTICE in capsys.readouterr().err
    library.write_bytes(whole[:5000])
    assert build.library_path().read_bytes() == whole and NOTICE in capsys.readouterr().err
    assert build.library_path() == library and not capsys.readouterr().err


def test_calls_are_served_without_a_cache_or_a_compiler(cold, tmp_path):
    (file := tmp_path / "file").touch()  # A file where the folder should be stops even root.
    variables = {"TRITOPS_CACHE": str(file)}, {"CXX": "no-such-compiler"}, {"CXX": "false"}, {"TRITOPS_NATIVE": "0"}
    unwritable, absent, failing, forced = outputs(*([each] for each in variables), **cold, TMPDIR=tmp_path)
    assert NOTICE in unwritable and FALLBACK not in unwritable
    assert absent.count(FALLBACK) == failing.count(FALLBACK) == 1
    assert "no C++ compiler" in absent and "false failed" in failing
    assert NOTICE not in forced and FALLBACK not in forced
