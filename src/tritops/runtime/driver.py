"""How a vendor's driver starts a kernel, so that the native executor can do so without Triton's launcher."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tritops.runtime.compilation.variants import Variant
from tritops.runtime.triton_private import CompiledKernel

# Triton appends up to two pointers to a kernel's parameters. A driver reads only as many as the kernel declares.
SCRATCH_POINTERS = 2


class AbiMismatch(Exception):
    """A driver or a compiled kernel does not take its arguments in the way that the native executor passes them."""


class Handle(NamedTuple):
    """A loaded kernel, and what the driver must be told along with its arguments."""

    function: int = 0
    threads: int = 0  # In one program. Where the driver takes no threads, it is a program's cores.
    shared_bytes: int = 0
    scratch_pointers: int = SCRATCH_POINTERS

    # A grid of at most `cluster_programs` programs runs on whole clusters, if `cluster_cores` divides it.
    cluster_cores: int = 1
    cluster_programs: int = 0


def require_plain_launch(compiled: CompiledKernel) -> None:
    metadata = compiled.metadata._asdict()
    if any(value for key, value in metadata.items() if key.endswith("scratch_size")):
        raise AbiMismatch("it needs scratch memory")
    if metadata.get("num_ctas", 1) != 1 or any(value for key, value in metadata.items() if key.startswith("launch_")):
        raise AbiMismatch("it needs launch attributes")


class Declared(NamedTuple):
    """One of a kernel's parameters, as its assembly lists it."""

    size: int  # In bytes.
    is_pointer: bool


def require_parameters(variant: Variant, found: Sequence[Declared], scratch_counts: Iterable[int]) -> None:
    """They must be the variant's words, and then one of these numbers of scratch pointers."""
    ours = [Declared(4 if word.type in ("i32", "fp32") else 8, word.type[0] == "*") for word in variant.words]
    if not any(list(found) == ours + [Declared(8, True)] * count for count in scratch_counts):
        raise AbiMismatch("its parameters are not the declared ones")


def block_of_warps(variant: Variant, compiled: CompiledKernel, index: int) -> Handle:
    metadata = compiled.metadata
    return Handle(threads=metadata.target.warp_size * metadata.num_warps, shared_bytes=metadata.shared)


def loaded_library(name: str) -> ctypes.CDLL:
    """The copy that this process has already loaded, since a kernel's handle means nothing to any other."""
    mappings = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    paths = {fields[-1] for fields in mappings if Path(fields[-1]).name.startswith(name)}
    if len(paths) != 1:
        raise AbiMismatch(f"the process has loaded {len(paths)} copies of {name}")
    return ctypes.CDLL(paths.pop())


@dataclass(frozen=True)
class Driver:
    """The names are those of the library's functions. `struct DeviceApi` in device.h has their types."""

    library: str  # The start of its file's name.
    launch: str | None = None  # It takes the arguments of cuLaunchKernel.
    invoke: str | None = None  # It takes those of cnInvokeKernel.
    get_context: str | None = None
    set_context: str | None = None
    # Describes the launch of a kernel on the device with this index, or raises AbiMismatch.
    configure: Callable[[Variant, CompiledKernel, int], Handle] = block_of_warps

    def functions(self, library: ctypes.CDLL) -> dict[str, int]:
        names = {field: getattr(self, field) for field in ("launch", "invoke", "get_context", "set_context")}
        return {field: address_of(library, name) for field, name in names.items() if name}


def address_of(library: ctypes.CDLL, function: str) -> int:
    return ctypes.cast(library[function], ctypes.c_void_p).value or 0
