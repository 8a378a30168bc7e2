"""What it means for one of our calls to agree with PyTorch's, and the copies on which the two are run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tritops.harness.conformance.accuracy import Rounding, faults, fetch
from tritops.runtime import torch_private
from tritops.runtime.dtypes import dtype_name
from tritops.runtime.torch_private import pytree

MAX_SIGMAS = 6  # A fair random sample strays further from its expectation once in 500 million calls.

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # A call's (args, kwargs).
Tree = TypeVar("Tree")  # A pytree: tensors and other values, nested in tuples, lists and dicts.


class Overload(Protocol):
    """What the harness uses of an operator's overload, such as `torch.ops.aten.add.Tensor`."""

    tags: list[torch.Tag]

    def name(self) -> str: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Run(NamedTuple):
    """A call's result, and its arguments as the call left them."""

    result: Any
    arguments: Arguments


# Checks that our answer is one of the right ones, and returns PyTorch's run as it would be with the same choices.
Reconcile = Callable[[Run, Run], Run]


def bind(function: Callable[..., object], arguments: Arguments) -> functools.partial:
    args, kwargs = arguments
    return functools.partial(function, *args, **kwargs)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def replicate(tree: Tree, device: str | None = None) -> Tree:
    """Copies that keep strides, offsets, aliasing and lazy bits, and the whole storage behind each."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: object) -> object:
        if isinstance(x, torch.device) and device:
            return torch.device(device)
        if not isinstance(x, Tensor):
            return x.clone_state() if isinstance(x, torch.Generator) else x
        if not torch_private.has_memory(x):
            return x.detach().to(device or x.device, copy=True)
        if (key := torch_private.storage_key(x)) not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            storages[key] = whole.to(device or x.device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=x.dtype, device=device or x.device)
        return torch_private.with_lazy_bits_of(x, view.set_(storages[key], x.storage_offset(), x.shape, x.stride()))

    return pytree.tree_map(copy, tree)


def in_fp64(tree: Tree, device: str | None = None) -> Tree:
    def widen(x: object) -> object:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.to(torch.float64, copy=True)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return pytree.tree_map(widen, replicate(tree, device))


def describe(arguments: Arguments) -> str:
    def show(x: Tensor) -> str:
        values = f" = {x.flatten().tolist()}" if x.numel() < 5 else ""
        return f"{dtype_name(x.dtype)}{list(x.shape)} strides {list(x.stride())}{values}"

    args, kwargs = pytree.tree_map_only(Tensor, show, arguments)
    return ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])


def assert_as_accurate(ours: Tensor, stock: Tensor, exact: Callable[[], Tensor | None]) -> None:
    """For one result whose arguments are not at hand. `exact` is called only if the two are not nearly equal."""
    _assert_values({0: (ours, stock)}, lambda _: exact(), Rounding())


def _layout(x: Tensor) -> tuple[object, ...]:
    """Strides say nothing along dimensions of size one."""
    return x.shape, x.dtype, x.device, [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def _assert_values(
    pairs: dict[int, tuple[Tensor, Tensor]], exact: Callable[[int], Tensor | None], rounding: Rounding
) -> None:
    for index, (a, b) in pairs.items():
        expect((a.shape, a.dtype) == (b.shape, b.dtype), f"tensor {index} is {_layout(a)}, not {_layout(b)}")
    pairs = {index: (a.detach(), b.detach()) for index, (a, b) in pairs.items()}
    rounded = {}
    for (index, (a, b)), equal in zip(pairs.items(), fetch([(a == b).all() for a, b in pairs.values()])):
        if not equal and a.is_floating_point():
            rounded[index] = a, b
        elif not equal:  # Complex numbers are only ever copied.
            torch.testing.assert_close(a.cpu(), b.cpu(), rtol=0, atol=0, equal_nan=True)
    for index, fault in faults(rounded, exact, rounding):
        raise AssertionError(f"tensor {index}: {fault}")


def assert_agree(
    ours: Run,
    stock: Run,
    exact: Callable[[], Run] | None,
    reconcile: Reconcile | None = None,
    same_device: bool = True,
    rounding: Rounding | None = None,
) -> None:
    """Compare results and arguments. Another device lays tensors out differently, so then only values count.

    `exact` is None for a call that cannot be repeated, such as a random one.
    """
    given, stock = stock, reconcile(ours, stock) if reconcile else stock
    expect(pytree.tree_structure(ours.result) == pytree.tree_structure(stock.result), "the results differ in number")
    expect(len(tensors_in(ours)) == len(tensors_in(stock)), "one side has a tensor where the other has none")
    rounding = rounding or Rounding()
    if exact is None or stock is not given:  # Another run would make other choices.
        exact, rounding = None, Rounding(slack=rounding.slack)

    @functools.cache
    def fp64_results() -> list[Tensor]:
        try:
            return tensors_in(exact()) if exact else []
        except (RuntimeError, ValueError):  # Some ops take certain arguments in fp32 alone.
            return []

    kept = {}
    for index, (a, b) in enumerate(zip(tensors_in(ours), tensors_in(stock))):
        if same_device:
            expect(_layout(a) == _layout(b), f"tensor {index} is {_layout(a)}, not {_layout(b)}")
            kept[index] = a, b
        elif not (index and a.numel() and not b.numel()):  # The CPU saves no statistics in evaluation.
            kept[index] = a.to(b.device), b.to(a.dtype)
    _assert_values(kept, lambda index: fp64_results()[index].detach() if fp64_results() else None, rounding)
