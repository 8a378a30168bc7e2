"""What all tests share: the device, and ways to prove that our kernels served a call."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import torch

import tritops

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BACKEND = "nvidia" if ON_GPU else "interpreter"
TIME_LIMIT = 400  # Seconds for a subprocess, which is less than pyproject.toml allows a whole test.


def on(include=None, *, real_tiles=False):
    """The library, with every call served that can be. `real_tiles` makes the interpreter follow a GPU's tiling."""
    if real_tiles and not ON_GPU:
        return tritops.enabled(include, backend="nvidia", rehearse=True, everything=True)
    return tritops.enabled(include, backend=BACKEND, everything=True)


@contextlib.contextmanager
def served(*names, real_tiles=False):
    """Switch on the named ops, and fail unless each is called and no call is handed back."""
    tritops.reset_stats()
    with on(names, real_tiles=real_tiles):
        yield
    stats = tritops.stats()
    for name in names:
        assert name in stats, f"{name} was never called: {stats}"
        assert stats[name].served and not stats[name].handed_back, f"{name}: {stats[name]}"


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_values(actual, expected, **tolerances):
    torch.testing.assert_close(actual, tensor(expected, actual.dtype), equal_nan=True, **tolerances)


def start(*arguments, cwd=None, **environment):
    """Python with these arguments, as the leader of a process group that `finish` ends as a whole."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=TIME_LIMIT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == status, output
    return output


def start_python(code, **environment):
    return start("-c", f"DEVICE = {DEVICE!r}\n{textwrap.dedent(code)}", **{"TRITOPS_BACKEND": BACKEND, **environment})


def run_python(code, **environment):
    return finish(start_python(code, **environment))
