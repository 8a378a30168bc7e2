"""Where our files live, and how the versioned JSON ones are read and written."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from tritops.runtime.process import settings


class FileError(ValueError):
    """A file cannot be used. The message is one line that names it."""


class NewerFileError(FileError):
    """A later release wrote the file."""


def cache_folder() -> Path:
    return settings.path_variable("TRITOPS_CACHE") or Path(platformdirs.user_cache_dir("tritops"))


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


def read_yaml(path: Path) -> Any:
    """As YAML 1.2, in which a repeated key is an error and 010 is ten."""
    from ruamel.yaml import YAML, YAMLError

    data = _bytes_of(path)
    try:
        return YAML(typ="safe", pure=True).load(data)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:  # Such as an impossible date.
        mark, cause = getattr(error, "problem_mark", None), str(getattr(error, "problem", None) or error)
        where = f" at line {mark.line + 1}" if mark else ""
        raise FileError(f"{path} is not YAML{where}: {' '.join(cause.split())[:200]}") from None


def read(path: Path, kind: str, version: int) -> dict[str, Any]:
    data = _bytes_of(path)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not whole JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != kind or type(content.get("version")) is not int:
        raise FileError(f"{path} is not a {kind} file")
    if content["version"] > version:
        raise NewerFileError(f"{path} has version {content['version']}, and this tritops reads up to {version}")
    return content


def check_writable(path: Path) -> None:
    """For a command that would otherwise find out after its work."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise FileError(f"{path} cannot be written: it must be a file in a writable folder")


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    real = path.resolve()
    draft = real.parent / f".{real.name}.{os.getpid()}"
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_text(text, "utf-8")
            return
        draft.write_text(text, "utf-8")
        draft.replace(real)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise FileError(f"{path} cannot be written: {error.strerror}") from None


def write(path: Path, kind: str, version: int, **content: Any) -> None:
    write_text(path, json.dumps({"format": kind, "version": version, **content}, indent=1) + "\n")
