"""What the user's installation and environment say. A blank variable is unset, and `~` is the home folder."""

import os
from importlib import metadata
from pathlib import Path


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def expanded(path: str | os.PathLike[str]) -> Path:
    """A shell leaves `~` alone inside quotes and after `--out=`, and so do Dockerfiles and job scripts."""
    return Path(os.path.expanduser(path))


def path_variable(name: str) -> Path | None:
    return expanded(value) if (value := variable(name)) else None


def version() -> str:
    try:
        return metadata.version("tritops")
    except metadata.PackageNotFoundError:
        return "not installed"
