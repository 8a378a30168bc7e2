"""Checks every ATen call that a program makes against PyTorch's own kernel, on copies of the same arguments."""

import collections
import os
import warnings
from unittest import mock

import torch
from support import on
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tritops
from tritops.dispatch.selection import aten_ops
from tritops.runtime.dtypes import ALL

OVERLOADS = {op.qualified_name for op in aten_ops()}
BAD_INDEX = "index out of bounds"  # Only a kernel can find this, and it says the same for every op.
FORGETS_VERSION = ("_foreach_zero_", "_foreach_lerp_")  # On CUDA, PyTorch writes without advancing the counter.
MARGIN = 2  # Where results are not close, ours may be this many times as far from the fp64 result as PyTorch's.


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def replicate(tree):
    """Copies that keep strides, offsets, aliasing and lazy bits, and the whole storage behind each."""
    storages = {}

    def copy(x):
        if x.layout is not torch.strided or x._is_zerotensor():
            return x.detach().clone()
        key = x.untyped_storage()._cdata
        if key not in storages:
            storages[key] = x.untyped_storage().clone()
        twin = torch.empty(0, dtype=x.dtype, device=x.device).set_(
            storages[key], x.storage_offset(), x.shape, x.stride()
        )
        twin = twin.conj() if x.is_conj() else twin
        return twin._neg_view() if x.is_neg() else twin

    return pytree.tree_map_only(torch.Tensor, copy, tree)


def in_fp64(tree):
    def widen(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.to(torch.float64, copy=True)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return pytree.tree_map(widen, replicate(tree))


def is_close(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def assert_as_accurate(ours, stock, exact):
    """`exact` is a function, called only if the results are not close by `torch.testing`'s defaults."""
    if not is_close(ours, stock) and ours.is_floating_point() and ours.dtype is stock.dtype is not torch.float64:
        reference = exact()
        rounded = reference.to(ours.dtype)
        if is_close(ours, rounded):
            return
        finite = rounded.isfinite() & stock.isfinite()
        errors = [(x.double() - reference)[finite].abs().max() for x in (ours, stock)] if finite.any() else [0, 0]
        if errors[0] <= MARGIN * errors[1] and (is_close(ours[~finite], stock[~finite])):
            return
    torch.testing.assert_close(ours, stock, equal_nan=True)


def layout(x):
    """Strides say nothing along dimensions of size one."""
    return x.shape, x.dtype, x.device, [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def surroundings(x):
    """The bytes of a tensor's storage that are not its own."""
    copy = replicate(x)
    copy.as_strided([size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride())], x.stride()).zero_()
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(copy.untyped_storage())


def attempt(function, arguments):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module="oracle")
            return function(*arguments[0], **arguments[1]), None
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return None, error


def assert_same_error(ours, stock):
    if ours and BAD_INDEX in str(ours):
        assert stock, ours
    else:
        assert (type(ours), str(ours)) == (type(stock), str(stock)), (ours, stock)


def check(overload, *args, real_tiles=False, **kwargs):
    """Run one overload both ways, compare everything, and return "served" or why the call was handed back.

    Under the Python executor the call is also replayed natively, and the two must agree bit for bit.
    """
    name = overload._schema.name.removeprefix("aten::")
    mine, theirs = replicate((args, kwargs)), replicate((args, kwargs))
    tritops.reset_stats()
    with on(name, real_tiles=real_tiles):
        ours, our_error = attempt(overload, mine)
    record = tritops.stats().get(name)
    stock, stock_error = attempt(overload, theirs)
    assert_same_error(our_error, stock_error)
    if our_error:
        assert not (record and record.served) or BAD_INDEX in str(our_error)
        return "raised"
    if record is None or record.handed_back:
        return next(iter(record.reasons)) if record else "not dispatched"

    def exact(index):
        wide = in_fp64((args, kwargs))
        return tensors_in((overload(*wide[0], **wide[1]), wide))[index]

    assert pytree.tree_structure(ours) == pytree.tree_structure(stock)
    pairs = list(zip(tensors_in((ours, mine)), tensors_in((stock, theirs)), strict=True))
    for index, (a, b) in enumerate(pairs):
        assert layout(a) == layout(b), f"tensor {index} is {layout(a)}, not {layout(b)}"
    for index, is_equal in enumerate(torch.stack([(a == b).all() for a, b in pairs]).tolist()):
        if not is_equal:
            assert_as_accurate(*(x.cpu() for x in pairs[index]), lambda index=index: exact(index).cpu())
    for a, b in zip(tensors_in(mine), tensors_in(theirs)) if overload._schema.is_mutable else ():
        forgotten = name in FORGETS_VERSION and a._version == 2 == b._version + 1
        assert a._version == b._version or forgotten, "version counters differ"
        if a.nbytes < a.untyped_storage().nbytes() and a.numel():
            assert torch.equal(surroundings(a), surroundings(b)), "a neighbour was overwritten"
    if os.environ.get("TRITOPS_NATIVE") == "0":
        again = replicate((args, kwargs))
        with mock.patch.dict(os.environ, TRITOPS_NATIVE="1"), on(name, real_tiles=real_tiles):
            native = attempt(overload, again)[0]
        results = tensors_in((native, again)), tensors_in((ours, mine))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg="the executors differ")
    return "served"


def describe(tree):
    def show(x):
        return f"{x.dtype}{list(x.shape)}/{x.stride()}" + (str(x.flatten().tolist()) if x.numel() < 5 else "")

    return pytree.tree_map_only(torch.Tensor, show, tree)


class Oracle(TorchDispatchMode):
    """While active, calls of the named ops are checked. The program itself goes on with PyTorch's results."""

    def __init__(self, names):
        super().__init__()
        self.names = set(names)
        self.outcomes = collections.defaultdict(collections.Counter)
        self.failures = []

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        name, kwargs = overload._schema.name.removeprefix("aten::"), kwargs or {}
        if name in self.names and overload.name() in OVERLOADS:
            try:
                with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                    outcome = check(overload, *args, **kwargs)
            except AssertionError as error:
                self.failures.append(f"{overload}: {str(error)[:400]!r} for {describe((args, kwargs))}")
            else:
                tensors = tensors_in((args, kwargs))
                supported = all(x.dtype in ALL and x.layout is torch.strided and x.numel() for x in tensors[:2])
                if outcome == "served" or (supported and outcome not in ("raised", "not dispatched")):
                    self.outcomes[name][outcome] += 1
        return overload(*args, **kwargs)

    def verify(self):
        assert not self.failures, f"{len(self.failures)} calls differ:\n" + "\n".join(self.failures[:3])
