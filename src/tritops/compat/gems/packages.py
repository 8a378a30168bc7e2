"""The modules that stand in for FlagGems' after `install`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from triton.language.extra import libdevice

from tritops.compat import flag_gems
from tritops.compat.gems import runtime

ORIGIN = "tritops.compat"
# Each module that holds functions finds any of them, when it is first asked for.
_FUNCTIONS = {"__getattr__": functools.partial(getattr, flag_gems)}
_RUNTIME = {"__getattr__": functools.partial(getattr, runtime)}
_FORMULAS = {"pointwise_dynamic": flag_gems.pointwise_dynamic, "tl_extra_shim": libdevice}
MODULES: dict[str, Mapping[str, object]] = {
    "flag_gems": _FUNCTIONS,
    **{f"flag_gems.{path}": _FUNCTIONS for path in ("ops", "fused", "modules")},
    **{f"flag_gems.modules.{path}": _FUNCTIONS for path in ("activation", "normalization", "rotary_embedding")},
    **{f"flag_gems.runtime{path}": _RUNTIME for path in ("", ".backend", ".backend.device", ".backend.device_finder")},
    **{f"flag_gems.utils{path}": _FORMULAS for path in ("", ".pointwise_dynamic", ".triton_lang_helper")},
}
# The modules of `ops` and `fused` that are not named after one of their functions.
_OTHER_MODULES = """arctan_ attention cdist fractional_max_pool2d fused_moe group_gemm groupnorm layernorm nllloss
    rotary_embedding skip_layernorm special_erfc subtract_ to unique weightnorm zeros""".split()


class Package(ModuleType):
    """As in FlagGems, `flag_gems.ops.add` is still the function once the module of that name has been imported."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (isinstance(value, ModuleType) and callable(getattr(self, name, None))):
            super().__setattr__(name, value)


class _Finder(MetaPathFinder, Loader):
    """Makes the module of a single op when it is imported, and refuses any other module of FlagGems'."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, name = fullname.rpartition(".")
        if parent.partition(".")[0] != "flag_gems" or not isinstance(sys.modules.get("flag_gems"), Package):
            return None
        if parent in ("flag_gems.ops", "flag_gems.fused"):
            spellings = name, f"_{name}", f"{name}_"
            if name in _OTHER_MODULES or any(callable(getattr(flag_gems, each, None)) for each in spellings):
                return ModuleSpec(fullname, self, origin=ORIGIN, is_package=True)
        # Given the module's name too, `from flag_gems import x` would replace the message with Python's own.
        raise ModuleNotFoundError(runtime.not_offered(fullname))

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_FUNCTIONS)


FINDER = _Finder()
