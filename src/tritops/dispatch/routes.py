"""The choice between the native executor and the Python one, and of how kernels are launched."""

import functools

from tritops.dispatch import native_steps, python_route
from tritops.dispatch.setting import Install, Restore, Setting
from tritops.runtime.errors import warn_once
from tritops.runtime.execution.native.bridge import DISPATCH_KEYS, Native
from tritops.runtime.execution.native.build import BuildError
from tritops.runtime.execution.platform import LAUNCHERS, Platform
from tritops.runtime.planning.target import Target
from tritops.runtime.process import settings
from tritops.runtime.process.signals import raise_if_from_handler
from tritops.runtime.registry import Op

_load = functools.cache(Native)


def _install_natively(native: Native, target: Target, op: Op) -> Restore:
    """Only Python can go on from a plan once the device has answered."""
    if op.continuation is None:
        return native.install(target, op)
    has_outs = op.inputs < len(op.types)
    natively = None if has_outs else functools.partial(native_steps.run, native.install, target)
    return python_route.install(target, op, natively=natively)


@functools.cache
def _native_route(platform: Platform) -> Install:
    try:
        if platform.dispatch_key not in DISPATCH_KEYS:
            raise BuildError(f"the native one does not know the dispatch key {platform.dispatch_key}")
        platform.check_native()
        return functools.partial(_install_natively, _load())
    except (BuildError, OSError, AttributeError) as error:
        raise_if_from_handler(error)
        warn_once(f"tritops is using its Python executor, which makes small calls slower than PyTorch's: {error}")
        return python_route.install


def route_for(platform: Platform) -> Install:
    return python_route.install if settings.variable("TRITOPS_NATIVE") == "0" else _native_route(platform)


def native_core(install: Install) -> Native | None:
    return None if install is python_route.install else _load()


def asked_launcher() -> str | None:
    name = (settings.variable("TRITOPS_LAUNCH") or "").lower()
    if name and name not in LAUNCHERS:
        raise ValueError(f"TRITOPS_LAUNCH is {name!r}, and must be one of {', '.join(reversed(LAUNCHERS))}")
    return name or None


def describe_launcher(setting: Setting, index: int) -> str:
    """What starts kernels on a device, and why nothing faster does. This runs the probe if no call has yet."""
    if setting.install is python_route.install:
        return "Python"
    return str(_load().launchers(setting.target, index).choice() or "not probed yet")
