"""A tensor that is computed only if somebody reads it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritops.runtime import torch_private
from tritops.runtime.torch_private import pytree

Self = TypeVar("Self", bound="Deferred")


def _compute(tensor: Tensor) -> None:
    if isinstance(tensor, Deferred):
        _ = tensor.plain


def _on_plain(name: str) -> Callable[..., Any]:
    """A method that reads memory without going through the dispatcher."""

    def method(self: Deferred, *args: object, **kwargs: object) -> object:
        return getattr(self._as_leaf(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """Autograd sees an ordinary tensor. The first op that reaches its data computes that, and all ops run on it."""

    compute: Any  # Gives the values, when called with nothing. A subclass narrows the type.

    @staticmethod
    def __new__(
        cls: type[Self],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        compute: object,
    ) -> Self:
        torch_private.before_data_is_taken(_compute)
        tensor = torch_private.without_memory(cls, shape, dtype, device)
        tensor.compute = compute
        return tensor

    @property
    def is_deferred(self) -> bool:
        return "plain" not in vars(self)

    @functools.cached_property
    def plain(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._become(self.compute().to(self.dtype))
        return self.plain

    def _become(self, plain: Tensor) -> None:
        """Take its layout and its memory, through a second storage, as torch.compile requires."""
        alias = plain.new_empty(0).set_(plain.untyped_storage()[:], plain.storage_offset(), plain.shape, plain.stride())
        Tensor.data.__set__(self, alias)  # type: ignore[attr-defined]
        self.plain = plain
        vars(self).pop("compute", None)  # Which frees the operands.

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:  # type: ignore[override]
        plain_args, plain_kwargs = pytree.tree_map_only(Deferred, lambda x: x.plain, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Deferred):
            args[0]._become(args[0].plain)
        return result

    @property
    def data(self) -> Tensor:
        return self.plain.data

    @data.setter
    def data(self, value: Tensor) -> None:
        self._become(value.data)

    def _as_leaf(self) -> Tensor:
        return self.plain.detach().requires_grad_(self.requires_grad)

    data_ptr, numpy, tolist = map(_on_plain, ("data_ptr", "numpy", "tolist"))
    __dlpack__, __reduce_ex__ = map(_on_plain, ("__dlpack__", "__reduce_ex__"))

    def untyped_storage(self) -> torch.UntypedStorage:
        _compute(self)
        return super().untyped_storage()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self._as_leaf(), memo) if self.is_leaf else super().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)

    # torch.compile takes it apart and puts it together with these.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], _: None, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        plain = parts["plain"]
        tensor = Deferred(shape, plain.dtype, plain.device, None)
        tensor.plain = plain
        return tensor
