"""Builds native.cpp against the installed torch, once for each version of torch, Python and the source."""

import atexit
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from tritops.runtime import torch_private
from tritops.runtime.process import settings, storage
from tritops.runtime.process.signals import raise_if_from_handler

SOURCE = Path(__file__).with_name("csrc") / "native.cpp"


class BuildError(Exception):
    pass


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _folder() -> Path:
    sources = b"".join(path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h"))))
    build = _digest(sources + f"{torch.version.git_version} {platform.machine()}".encode())
    return storage.cache_folder() / f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{build}"


def _intact(folder: Path) -> Path | None:
    """A library is named for its contents, since loading a truncated one would crash the process."""
    return next((path for path in folder.glob("*.so") if path.stem == _digest(path.read_bytes())), None)


def _compiler() -> list[str]:
    try:
        words = [os.path.expanduser(word) for word in shlex.split(settings.variable("CXX") or "c++")]
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}") from None
    if not shutil.which(words[0]):
        raise BuildError(f"there is no C++ compiler named {words[0]}")
    return words


def _compile(folder: Path) -> Path:
    compiler = _compiler()
    print("tritops: building the native executor, once for this PyTorch (about 15 s)", file=sys.stderr)
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "native.so")
        command = [
            *compiler,
            *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", str(SOURCE), "-o", str(built)),
            f"-D_GLIBCXX_USE_CXX11_ABI={torch_private.cxx11_abi():d}",
            *(f"-I{root / 'include'}", f"-I{root / 'include/torch/csrc/api/include'}"),
            *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise BuildError(f"{compiler[0]} failed: {result.stderr[-1000:]}")
        return Path(shutil.copy(built, folder / f"{_digest(built.read_bytes())}.so"))


def library_path() -> Path:
    """Processes that start together wait for one build. The lock dies with its holder, if that is killed."""
    folder = _folder()
    try:
        if library := _intact(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            return _intact(folder) or _compile(folder)
    except OSError as error:  # The cache is not writable: build for this process alone.
        raise_if_from_handler(error)
        folder = Path(tempfile.mkdtemp(prefix="tritops-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _compile(folder)
