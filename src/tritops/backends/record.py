"""What the library must know of a vendor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tritops.runtime.device import Device
from tritops.runtime.platform import Platform


@dataclass(frozen=True)
class Backend:
    name: str
    is_present: Callable[[], bool]
    connect: Callable[[], Platform]
    typical: Device  # The limits to plan for when rehearsing or compiling without the device.
    automatic: bool = True  # Whether detection may pick it.
    everything: bool = False  # Whether it serves even the calls that PyTorch runs faster.

    @functools.cached_property
    def platform(self) -> Platform:
        return self.connect()
