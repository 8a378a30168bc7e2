"""Environment variables: a blank one is unset, and a path's `~` is the home folder."""

import re
from pathlib import Path

import pytest

from tritops import backends
from tritops.runtime.compilation import tuning
from tritops.runtime.execution.native import build
from tritops.runtime.process import storage

READERS = {"TRITOPS_CACHE": storage.cache_folder, "TRITOPS_TUNING": tuning.path, "TRITOPS_BACKEND": backends.choose}


@pytest.mark.parametrize("blank", ["", " ", "\t\r"])
@pytest.mark.parametrize("name", READERS)
def test_a_blank_variable_is_unset(monkeypatch, name, blank):
    monkeypatch.delenv(name, raising=False)
    default = READERS[name]()
    monkeypatch.setenv(name, blank)
    assert READERS[name]() == default


@pytest.mark.parametrize("name", ["TRITOPS_CACHE", "TRITOPS_TUNING"])
def test_a_path_expands_the_home_folder(monkeypatch, name):
    monkeypatch.setenv(name, "~/x\r")
    assert READERS[name]() == Path.home() / "x"


def test_a_blank_backend_leaves_the_choice_to_the_variable(monkeypatch):
    monkeypatch.setenv("TRITOPS_BACKEND", " Interpreter ")
    assert backends.choose(" ").name == "interpreter"


@pytest.mark.parametrize(
    "compiler, message",
    [(" ", "named c++"), ("~/g++ -O1", f"named {Path.home()}/g++"), ("'g++", "CXX is not a command")],
)
def test_the_compiler(monkeypatch, tmp_path, compiler, message):
    for name, value in {"CXX": compiler, "PATH": tmp_path, "TRITOPS_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(build.BuildError, match=re.escape(message)):
        build.library_path()
