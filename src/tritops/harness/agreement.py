"""What it means for one of our calls to agree with PyTorch's, and the copies on which the two are run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.runtime import torch_private
from tritops.runtime.dtypes import dtype_name
from tritops.runtime.torch_private import pytree

MARGIN = 2  # Where results are not close, ours may be this many times as far from the fp64 result as PyTorch's.
MAX_SIGMAS = 6  # A fair random sample strays further from its expectation once in 500 million calls.
LARGE = 1 << 16  # Below this many elements, the host compares sooner than a device can be asked to.

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Run(NamedTuple):
    """A call's result, and its arguments as the call left them."""

    result: Any
    arguments: Arguments


# Checks that our answer is one of the right ones, and returns PyTorch's run as it would be with the same choices.
Reconcile = Callable[[Run, Run], Run]


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def replicate(tree: Any, device: str | None = None) -> Any:
    """Copies that keep strides, offsets, aliasing and lazy bits, and the whole storage behind each."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: Any) -> Any:
        if isinstance(x, torch.device) and device:
            return torch.device(device)
        if not isinstance(x, Tensor):
            return x.clone_state() if isinstance(x, torch.Generator) else x
        if not torch_private.has_memory(x):
            return x.detach().to(device or x.device, copy=True)
        if (key := torch_private.storage_key(x)) not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            storages[key] = whole.to(device or x.device, copy=True).untyped_storage()
        twin = torch.empty(0, dtype=x.dtype, device=device or x.device)
        return torch_private.with_lazy_bits_of(x, twin.set_(storages[key], x.storage_offset(), x.shape, x.stride()))

    return pytree.tree_map(copy, tree)


def in_fp64(tree: Any, device: str | None = None) -> Any:
    def widen(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.to(torch.float64, copy=True)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return pytree.tree_map(widen, replicate(tree, device))


def describe(tree: Any) -> str:
    def show(x: Tensor) -> str:
        values = f" = {x.flatten().tolist()}" if x.numel() < 5 else ""
        return f"{dtype_name(x.dtype)}{list(x.shape)} strides {list(x.stride())}{values}"

    args, kwargs = pytree.tree_map_only(Tensor, show, tree)
    return ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def assert_as_accurate(ours: Tensor, stock: Tensor, exact: Callable[[], Tensor | None]) -> None:
    """`exact` is called only if the results are not close by `torch.testing`'s defaults."""
    narrow = ours.is_floating_point() and ours.dtype is stock.dtype is not torch.float64
    if narrow and not _is_close(ours, stock) and (reference := exact()) is not None:
        rounded = reference.to(ours.dtype)
        if _is_close(ours, rounded):
            return
        finite = rounded.isfinite() & stock.isfinite()
        errors = [(x.double() - reference)[finite].abs().max() for x in (ours, stock)] if finite.any() else [0, 0]
        if errors[0] <= MARGIN * errors[1] and _is_close(ours[~finite], stock[~finite]):
            return
    torch.testing.assert_close(ours, stock, equal_nan=True)


def _layout(x: Tensor) -> tuple[Any, ...]:
    """Strides say nothing along dimensions of size one."""
    return x.shape, x.dtype, x.device, [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def _are_equal(pairs: list[tuple[Tensor, Tensor]]) -> list[bool]:
    """With one wait for the device, however many pairs there are."""
    answers = [torch.equal(a, b) if a.is_cpu else (a == b).all() for a, b in pairs]
    pending = [answer for answer in answers if isinstance(answer, Tensor)]
    fetched = iter(torch.stack(pending).tolist() if pending else ())
    return [next(fetched) if isinstance(answer, Tensor) else answer for answer in answers]


def assert_agree(
    ours: Run, stock: Run, exact: Callable[[], Run], reconcile: Reconcile | None = None, same_device: bool = True
) -> None:
    """Compare results and arguments. Another device lays tensors out differently, so then only values count."""
    given, stock = stock, reconcile(ours, stock) if reconcile else stock
    expect(pytree.tree_structure(ours.result) == pytree.tree_structure(stock.result), "the results differ in number")
    expect(len(tensors_in(ours)) == len(tensors_in(stock)), "one side has a tensor where the other has none")
    pairs = zip(tensors_in(ours), tensors_in(stock))

    def reference(index: int) -> Tensor | None:
        try:
            return tensors_in(exact())[index].cpu() if stock is given else None
        except RuntimeError:  # Some ops take certain arguments in fp32 alone.
            return None

    kept = {}
    for index, (a, b) in enumerate(pairs):
        if same_device:
            expect(_layout(a) == _layout(b), f"tensor {index} is {_layout(a)}, not {_layout(b)}")
            kept[index] = a, b
        elif not (index and a.numel() and not b.numel()):  # The CPU saves no statistics in evaluation.
            kept[index] = a.cpu(), b.to(a.dtype)
    for (index, (a, b)), equal in zip(kept.items(), _are_equal(list(kept.values()))):
        if not equal and not (a.numel() > LARGE and _is_close(a, b)):
            assert_as_accurate(a.cpu(), b.cpu(), lambda index=index: reference(index))  # type: ignore[misc]
