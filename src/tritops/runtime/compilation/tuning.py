"""Tile settings that may be searched offline, and the file that keeps the winners. Only planning reads it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import triton
from filelock import FileLock

from tritops.runtime import triton_private
from tritops.runtime.device import Device
from tritops.runtime.errors import warn_once
from tritops.runtime.process import settings, storage

FORMAT, VERSION = "tritops-tuning", 1

Config = Mapping[str, int]
TUNABLES: dict[str, Tunable] = {}


class Tunable:
    """A kernel's settings, each with its candidates, of which the first is the default.

    A winner serves every call of its size class, so each combination must be right for any shape.
    """

    def __init__(self, name: str, kernel: triton_private.JITFunction, **options: tuple[int, ...]) -> None:
        self.name, self.kernel, self.options = name, kernel, options
        self.default = tuple(values[0] for values in options.values())
        TUNABLES[name] = self

    def candidates(self) -> list[Config]:
        return [dict(zip(self.options, values)) for values in itertools.product(*self.options.values())]

    @property
    def hash(self) -> str:
        return triton_private.source_hash(self.kernel)[:16]


def size_class(*traits: object) -> str:
    """Sizes round up to a power of four. Any other trait counts as it is."""
    return " ".join(
        f"4^{(max(trait - 1, 0).bit_length() + 1) // 2}"
        if isinstance(trait, int) and not isinstance(trait, bool)
        else str(trait).removeprefix("torch.")
        for trait in traits
    )


class Winner(NamedTuple):
    device: str
    triton: str
    kernel: str
    hash: str
    size_class: str
    config: dict[str, int]  # Empty if the default rules won.
    gain: float  # The default's time over the winner's.

    @property
    def is_current(self) -> bool:
        tunable = TUNABLES.get(self.kernel)
        return tunable is not None and self.hash == tunable.hash and self.config in [{}, *tunable.candidates()]


_FIELD_TYPES = (str, str, str, str, str, dict, float | int)


class Tuning:
    """The winners of one reading of the file."""

    def __init__(self, winners: Sequence[Winner] = (), path: Path | None = None) -> None:
        self.winners, self._path = winners, path
        self.usable = functools.cache(self._usable)

    def _usable(self, device: str) -> dict[tuple[str, str], Config]:
        """Winners of another Triton are no cause for a warning if this one has its own: environments share the file."""
        here = [winner for winner in self.winners if winner.device == device]
        mine = [winner for winner in here if winner.triton == triton.__version__]
        current = [winner for winner in mine if winner.is_current]
        if len(current) < len(mine or here):
            warn_once(f"tritops ignores the stale results in {self._path}; `tritops tune` renews them")
        return {(winner.kernel, winner.size_class): winner.config for winner in current}

    def find(self, device: Device, tunable: Tunable, traits: Sequence[object]) -> Config | None:
        usable = self.usable(device.name) if self.winners else {}
        # Finding a size class limits a generic plan to it, which a kernel without winners is spared.
        if any(kernel == tunable.name for kernel, _ in usable):
            return usable.get((tunable.name, size_class(*traits)))
        return None


UNTUNED = Tuning()


def path() -> Path:
    return settings.path_variable("TRITOPS_TUNING") or storage.cache_folder() / "tuning.json"


def read(file: Path) -> list[Winner]:
    entries = storage.read(file, FORMAT, VERSION).get("winners")
    try:
        winners = [Winner(**entry) for entry in entries]  # type: ignore[union-attr]
    except TypeError:
        winners = None
    if winners is None or not all(all(map(isinstance, winner, _FIELD_TYPES)) for winner in winners):
        raise storage.FileError(f"{file} has a damaged list of winners")
    return winners


@functools.lru_cache(1)
def _load(file: Path, *stamp: int) -> Tuning:
    try:
        return Tuning(read(file), file)
    except storage.FileError as error:
        warn_once(f"tritops uses its default tiles, because {error}")
        return UNTUNED


def load() -> Tuning:
    """The same object for as long as the file is unchanged, so that plans stay cached."""
    try:
        status = (file := path()).stat()
    except OSError:
        return UNTUNED
    return _load(file, status.st_ino, status.st_mtime_ns, status.st_size)


def save(winners: Iterable[Winner]) -> None:
    """Merge into the file under a lock, dropping what is stale on these devices. A damaged file is set aside."""
    file, new = path(), list(winners)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            try:
                old = read(file) if file.exists() else []
            except storage.NewerFileError:
                raise
            except storage.FileError:
                old = []
                file.replace(f"{file}.damaged")
            renewed = {winner[:2] for winner in new}
            kept = [winner for winner in old if winner[:2] not in renewed or winner.is_current]
            merged = {winner[:5]: winner._asdict() for winner in (*kept, *new)}
            storage.write(file, FORMAT, VERSION, winners=[merged[key] for key in sorted(merged)])
    except OSError as error:
        raise storage.FileError(f"{file} cannot be written: {error.strerror}") from None
