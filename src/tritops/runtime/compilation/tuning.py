"""Tile settings that may be searched offline, and the file of the tuner's results. Only planning reads it."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import triton
from filelock import FileLock

from tritops.runtime import triton_private
from tritops.runtime.device import Device
from tritops.runtime.errors import warn_once
from tritops.runtime.planning.rules import WINS, Measurement, Rule, current_stack, damaged_field, rule_from
from tritops.runtime.process import settings, storage

FORMAT, VERSION = "tritops-tuning", 2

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
    """The results in one reading of the file."""

    def __init__(
        self, winners: Sequence[Winner] = (), path: Path | None = None, measurements: Sequence[Measurement] = ()
    ) -> None:
        self.winners, self._path, self.measurements = winners, path, measurements
        self.usable, self.measured = functools.cache(self._usable), functools.cache(self._measured)
        self._current = [each for each in measurements if each.stack == current_stack()]
        self._rule = functools.cache(lambda device, op, needs_proof: rule_from(self.measured(device)[op], needs_proof))

    def _warn_of_stale(self) -> None:
        warn_once(f"tritops ignores the stale results in {self._path}; `tritops tune` renews them")

    def _usable(self, device: str) -> dict[tuple[str, str], Config]:
        """Winners of another Triton are no cause for a warning if this one has its own: environments share the file."""
        here = [winner for winner in self.winners if winner.device == device]
        mine = [winner for winner in here if winner.triton == triton.__version__]
        current = [winner for winner in mine if winner.is_current]
        if len(current) < len(mine or here):
            self._warn_of_stale()
        return {(winner.kernel, winner.size_class): winner.config for winner in current}

    def find(self, device: Device, tunable: Tunable, traits: Sequence[object]) -> Config | None:
        usable = self.usable(device.name) if self.winners else {}
        # Finding a size class limits a generic plan to it, which a kernel without winners is spared.
        if any(kernel == tunable.name for kernel, _ in usable):
            return usable.get((tunable.name, size_class(*traits)))
        return None

    def _measured(self, device: str) -> Mapping[str, list[Measurement]]:
        by_op = collections.defaultdict(list)
        for each in self._current:
            if each.device == device:
                by_op[each.op].append(each)
        if not by_op and any(each.device == device for each in self.measurements):
            self._warn_of_stale()
        return by_op

    def has_measured(self, backend: str) -> bool:
        found = any(each.backend == backend for each in self._current)
        if not found and any(each.backend == backend for each in self.measurements):
            self._warn_of_stale()
        return found

    def ops_that_win(self, backend: str) -> set[str]:
        """On any of its devices, since asking which one is here would start its driver."""
        return {each.op for each in self._current if each.backend == backend and each.outcome == WINS}

    def rule(self, device: Device, op: str, needs_proof: bool = False) -> Rule | None:
        return self._rule(device.name, op, needs_proof) if op in self.measured(device.name) else None

    def lifts(self, device: Device, op: str, reason: str) -> bool:
        """Whether the calls that a built-in rule hands back for this reason have all won on this device."""
        rule = self.rule(device, op)
        return rule is not None and reason in rule.lifted


UNTUNED = Tuning()


def path() -> Path:
    return settings.path_variable("TRITOPS_TUNING") or storage.cache_folder() / "tuning.json"


def _read(file: Path) -> Tuning:
    """Version 1 had no measurements."""
    content = storage.read(file, FORMAT, VERSION)
    try:
        winners = [Winner(**entry) for entry in content["winners"]]
    except (KeyError, TypeError):
        winners = None
    if winners is None or not all(all(map(isinstance, winner, _FIELD_TYPES)) for winner in winners):
        raise storage.FileError(f"{file} has a damaged list of winners")
    entries = content.get("measurements") if content["version"] > 1 else []
    if not isinstance(entries, list):
        raise storage.FileError(f"{file} has a damaged list of measurements")
    for number, entry in enumerate(entries, 1):
        if field := damaged_field(entry):
            raise storage.FileError(f"{file} has a damaged list of measurements: see {field!r} in number {number}")
    measurements = [Measurement(**entry) for entry in entries]
    return Tuning(winners, file, measurements)


def read(file: Path) -> list[Winner]:
    return list(_read(file).winners)


@functools.lru_cache(1)
def _load(file: Path, *stamp: int) -> Tuning:
    try:
        return _read(file)
    except storage.FileError as error:
        warn_once(f"tritops uses its default tiles and rules, because {error}")
        return UNTUNED


def load() -> Tuning:
    """The same object for as long as the file is unchanged, so that plans stay cached."""
    try:
        status = (file := path()).stat()
    except OSError:
        return UNTUNED
    return _load(file, status.st_ino, status.st_mtime_ns, status.st_size)


def _latest(results: Iterable[Winner | Measurement]) -> list[dict[str, object]]:
    """The first five fields of either kind say what was timed. The last result for each is kept, in their order."""
    latest = {result[:5]: result._asdict() for result in results}
    return [latest[key] for key in sorted(latest)]


def save(winners: Iterable[Winner], measurements: Iterable[Measurement] = ()) -> None:
    """Merge into the file under a lock, dropping the stale winners of these devices. A damaged file is set aside."""
    file, new = path(), list(winners)
    if os.path.exists(file) and not file.is_file():  # A folder or a device must not be set aside.
        raise storage.FileError(f"{file} cannot be written: the tuning file must be a plain file")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            try:
                old = _read(file) if file.exists() else UNTUNED
            except storage.NewerFileError:
                raise
            except storage.FileError:
                old = UNTUNED
                file.replace(f"{file}.damaged")
            renewed = {winner[:2] for winner in new}
            kept = [winner for winner in old.winners if winner[:2] not in renewed or winner.is_current]
            timed = *old.measurements, *measurements
            storage.write(file, FORMAT, VERSION, winners=_latest((*kept, *new)), measurements=_latest(timed))
    except OSError as error:
        raise storage.FileError(f"{file} cannot be written: {error.strerror}") from None
