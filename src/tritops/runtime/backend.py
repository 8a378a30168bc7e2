"""What the library must know of a vendor."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tritops.runtime import triton_private
from tritops.runtime.device import Device
from tritops.runtime.driver import Driver
from tritops.runtime.process.signals import raise_if_from_handler

# Takes the op's generic planner, then that planner's arguments. By handing back, it declines the call to the next.
Specialist = Callable[..., Any]
Specialists = Mapping[str, Sequence[Specialist]]  # By ATen name, in the order in which they are asked.

# The random ops. A device with `philox_threads` gives the first group the numbers that PyTorch draws.
RANDOM_VALUES = frozenset(
    """native_dropout uniform_ normal normal_ exponential_ bernoulli bernoulli_
    _fused_dropout cauchy_ geometric_ log_normal_ random_ rrelu_with_noise rrelu_with_noise_""".split()
)
RANDOM_INDICES = frozenset(("multinomial", "randperm"))
RANDOM_BY_REJECTION = frozenset(("_standard_gamma", "_sample_dirichlet", "poisson", "binomial"))
RANDOM_OPS = RANDOM_VALUES | RANDOM_INDICES | RANDOM_BY_REJECTION


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    device_type: str
    dispatch_key: str
    typical: Device  # The limits to plan for when rehearsing or compiling without the device.
    describe: Callable[[int], Device]  # The limits of the device with this index.
    plugin: str | None = None  # The package that gives torch this device type.
    recognise: Callable[[], bool] = lambda: True  # Tells this vendor from the others that share the device type.
    stream: Callable[[int], int] = triton_private.current_stream
    math: tuple[str, ...] = ()  # Where `triton.language.extra.X.libdevice` may be. The first X that exists is used.
    left_to_vendor: tuple[str, ...] = ()  # ATen names that are served only with `everything=True`.
    specialised: Specialists = field(default_factory=dict)
    architectures: Mapping[str, Specialists] = field(default_factory=dict)
    native: bool = False  # Whether NVIDIA's driver API serves its streams, tables and capture. A CPU ignores it.
    automatic: bool = True  # Whether detection may pick it.
    everything: bool = False  # Whether it serves even the calls that PyTorch runs faster.
    driver: Driver | None = None  # Without one, kernels are started through Triton's launcher.
    measured_on: str = ""  # The device on which `left_to_vendor` was found. Without one, ops wait for the tuner.
    queues_work: bool = False  # Whether the plugin holds work back until `stream` is called.

    @property
    def takes_products(self) -> bool:
        """Whether our matrix products have been timed beside the vendor's, and win on some calls."""
        return bool(self.measured_on) and "mm" not in self.left_to_vendor

    @property
    def plugin_is_installed(self) -> bool:
        return self.plugin is not None and importlib.util.find_spec(self.plugin) is not None

    @functools.cached_property
    def plugin_trouble(self) -> str | None:
        if self.plugin is None:
            return None
        if not self.plugin_is_installed:
            return f"the {self.name} backend needs the package {self.plugin}, which is not installed"
        try:
            importlib.import_module(self.plugin)
        except Exception as error:  # A plugin without its driver or toolkit raises whatever its loader does.
            raise_if_from_handler(error)
            return f"the {self.name} backend needs the package {self.plugin}, which fails to import: {error}"
        return None

    def absence(self) -> str | None:
        """Why the backend cannot run here, or None if it can."""
        if self.plugin_trouble:
            return self.plugin_trouble
        module = getattr(torch, self.device_type, None)
        # `torch.cuda.is_available` starts the driver, which no forked child could then use. Counting asks NVML.
        present = module and (module.device_count() if self.device_type == "cuda" else module.is_available())
        return None if present and self.recognise() else f"there is no {self.name} device here"

    def specialists(self, device: Device, name: str) -> list[tuple[str, Specialist]]:
        """An op's specialists, each with its origin: the architecture's come before the vendor's."""
        levels = {
            f"{self.name}/{device.architecture}": self.architectures.get(device.architecture, {}),
            self.name: self.specialised,
        }
        return [(origin, specialist) for origin, level in levels.items() for specialist in level.get(name, ())]
