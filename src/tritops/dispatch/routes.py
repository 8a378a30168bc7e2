"""The choice between the native executor and the Python one."""

import functools

from tritops.dispatch import native_steps, python_route
from tritops.dispatch.setting import Install, Restore
from tritops.runtime.errors import warn_once
from tritops.runtime.execution.native.bridge import Native
from tritops.runtime.execution.native.build import BuildError
from tritops.runtime.execution.platform import Platform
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
        if not platform.host.native:
            raise BuildError(f"the native one cannot launch for {platform.host.name}")
        native = _load()
        if platform.device_type == "cuda":
            native.connect_cuda()
        return functools.partial(_install_natively, native)
    except (BuildError, OSError, AttributeError) as error:
        raise_if_from_handler(error)
        warn_once(f"tritops is using its Python executor, which makes small calls slower than PyTorch's: {error}")
        return python_route.install


def route_for(platform: Platform) -> Install:
    return python_route.install if settings.variable("TRITOPS_NATIVE") == "0" else _native_route(platform)
