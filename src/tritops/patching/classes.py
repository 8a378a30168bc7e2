"""A module is patched by becoming an instance of a subclass, which has its class's name and another `forward`.

Its parameters, hooks and identity stay. A `forward` stored on the instance would not do: DataParallel's replicas would
all call the first one's.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch import Tensor, nn

from tritops.dispatch import own
from tritops.runtime import torch_private


def can_fuse(x: Tensor, *others: Tensor | None) -> bool:
    """Not without a backend, and not for a compiler, a transform or a subclass such as DTensor: they need ATen ops."""
    if torch_private.is_transforming() or not own.serves(x.device.type):
        return False
    return all(other is None or type(other) in (Tensor, nn.Parameter) for other in (x, *others))


class Patched(nn.Module):
    """The base of the layers that are mixed in. A deep copy stays patched, and a pickle holds the stock class."""

    @classmethod
    def refusal(cls, module: nn.Module) -> str | None:
        """Why this layer cannot stand in for a module, although that is of the expected class."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Patched:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (stock_class(type(self)),), self.__getstate__()


@functools.cache
def _subclass(layer: type, stock: type) -> Any:
    return type(stock.__name__, (layer, stock), {"stock": stock})


def mix_in(layer: type, module: object) -> None:
    stock: type = type(module)
    module.__class__ = _subclass(layer, stock)


def stock_class(kind: type) -> Any:
    """FSDP2 may have derived a class of its own from ours, which is then derived again from the stock one."""
    if not issubclass(kind, Patched):
        return kind
    return vars(kind).get("stock") or type(kind.__name__, tuple(map(stock_class, kind.__bases__)), dict(vars(kind)))
