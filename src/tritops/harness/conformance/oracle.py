"""Checks every ATen call that a program makes against PyTorch's own kernel, on copies of the same arguments."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import tritops
from tritops.dispatch import switch
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import (
    Arguments,
    Overload,
    Run,
    assert_agree,
    describe,
    expect,
    replicate,
    tensors_in,
)
from tritops.harness.conformance.reference import ERRORS, Reference
from tritops.runtime import torch_private
from tritops.runtime.dtypes import ALL, FLOAT8S
from tritops.runtime.registry import OPS

SERVED, RAISED, NO_REFERENCE = "served", "raised", "no reference"
BAD_DATA = "index out of bounds", "invalid probabilities"  # Only a kernel finds these, so the messages differ.
# On CUDA, PyTorch writes without advancing the counter.
FORGETS_VERSION = ("_foreach_zero_", "_foreach_lerp_", "split_with_sizes_copy")
ONLY_ON_CUDA = """_fused_rms_norm_backward _conv_depthwise2d conv_depthwise3d batch_norm_stats batch_norm_elemt
    batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_backward_reduce
    batch_norm_backward_elemt _fused_dropout _masked_scale _thnn_fused_gru_cell _thnn_fused_gru_cell_backward
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _scaled_grouped_mm _scaled_grouped_mm_v2
    _weight_int4pack_mm _convert_weight_to_int4pack""".split()


def attempt(function: Callable[..., object], arguments: Arguments) -> tuple[object, Exception | None]:
    """The result or the error."""
    args, kwargs = arguments
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=__name__)
            return function(*args, **kwargs), None
    except ERRORS as error:
        return None, error


class WithGradients:
    """A composite op that also returns its gradients, since its backward is no op that could be checked by itself.

    All are contiguous: PyTorch's own layout depends on the kernel that it picks.
    """

    def __init__(self, name: str) -> None:
        self._overload = getattr(torch.ops.aten, name).default
        self.name, self.tags = self._overload.name, self._overload.tags

    def __repr__(self) -> str:
        return f"{self._overload} with its gradients"

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in args[:3]]
        with torch.enable_grad():
            result = self._overload(*inputs, *args[3:], **kwargs)
        # Multiples of a quarter are the same in every dtype.
        weights = (torch.arange(result.numel(), device=result.device) % 7 - 3).to(result.dtype).view(result.shape) / 4
        return [x.detach().contiguous() for x in (result, *torch.autograd.grad(result, inputs, weights))]


def _found_by_kernel(error: Exception | None) -> bool:
    return any(message in str(error) for message in BAD_DATA)


def assert_same_error(ours: Exception | None, stock: Exception | None) -> None:
    same = stock if _found_by_kernel(ours) else (type(ours), str(ours)) == (type(stock), str(stock))
    expect(same, f"we raise {ours or 'nothing'!r} and PyTorch raises {stock or 'nothing'!r}")


def _surroundings(x: Tensor) -> Tensor:
    """The bytes of a tensor's storage that lie outside the tensor."""
    copy = replicate(x)
    copy.as_strided([size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride())], x.stride()).zero_()
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(copy.untyped_storage())


def _assert_same_side_effects(name: str, our_arguments: Arguments, stock_arguments: Arguments) -> None:
    for a, b in zip(tensors_in(our_arguments), tensors_in(stock_arguments)):
        ours, stock = torch_private.version(a), torch_private.version(b)
        expect(ours == stock or (name in FORGETS_VERSION and ours == 2 == stock + 1), "version counters differ")
        if a.nbytes < a.untyped_storage().nbytes() and a.numel():
            expect(torch.equal(_surroundings(a).to(b.device), _surroundings(b)), "a neighbour was overwritten")


def lacks_library(name: str, device_type: str) -> bool:
    """Whether PyTorch's own kernel of an op is in a library that this device or this build does not have."""
    if "cudnn_" in name or "miopen_" in name:
        return device_type != "cuda" or ("miopen_" in name) != bool(torch.version.hip)
    return name in ONLY_ON_CUDA and device_type != "cuda"


def _lacks_kernel(name: str, tensors: list[Tensor], served: bool) -> bool:
    """The calls that we serve on purpose although PyTorch cannot."""
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return served and tensors[0].dtype is torch.bfloat16
    return lacks_library(name, tensors[0].device.type if tensors else "")


def check(setting: switch.Setting, overload: Overload, arguments: Arguments, on_cpu: bool = False) -> str:
    """Run one overload both ways and compare everything. Returns SERVED, or why there was nothing to compare.

    With `on_cpu` the reference runs there, for a device whose own kernels are missing or not to be trusted.
    """
    name = OPS[overload.name()].name
    on_cpu = on_cpu or recipe_for(name).misleads(arguments)
    reference_device = "cpu" if on_cpu else None
    our_arguments, stock_arguments = replicate(arguments), replicate(arguments, reference_device)
    tritops.reset_stats()
    with switch.applied(setting.only(name)):
        ours, our_error = attempt(overload, our_arguments)
    record = tritops.stats().get(name)
    served = bool(record and record.served)
    expect(not (record and "planning failed" in record.reasons), "planning failed")
    stock, stock_error = attempt(overload, stock_arguments)
    if stock_error and (
        (on_cpu and not our_error) or _lacks_kernel(name, tensors_in(arguments), served and not our_error)
    ):
        return NO_REFERENCE
    if not (on_cpu and our_error and record and record.handed_back):  # The device's own errors are not the CPU's.
        assert_same_error(our_error, stock_error)
    if our_error:
        expect(not served or _found_by_kernel(our_error), f"a served call raised {our_error!r}")
        return RAISED
    if record is None or record.handed_back:
        return next(iter(record.reasons)) if record else "not dispatched"
    if not recipe_for(name).comparable(arguments):
        return NO_REFERENCE
    op, has_fp64 = OPS[overload.name()], torch.float64 in setting.target.platform.host.typical.dtypes
    if recipe_for(name).promotes and isinstance(first := arguments[0][0], Tensor) and not first.is_floating_point():
        arguments = (first.to(tensors_in(stock)[0].dtype), *arguments[0][1:]), arguments[1]
    reference = Reference(overload, arguments, op, reference_device, None if has_fp64 else "cpu")
    is_random = not op.composite and torch.Tag.nondeterministic_seeded in overload.tags
    runs = Run(ours, our_arguments), Run(stock, stock_arguments), None if is_random else reference.exact
    assert_agree(*runs, recipe_for(name).reconcile, not on_cpu, reference.rounding())
    if op.schema.is_mutable:
        _assert_same_side_effects(name, our_arguments, stock_arguments)
    return SERVED


class Oracle(torch_private.TorchDispatchMode):
    """While active, calls of the named ops go through `check`. The program itself goes on with PyTorch's results."""

    def __init__(self, names: Iterable[str], check: Callable[[Overload, Arguments], str]) -> None:
        super().__init__()
        self.names, self._check = set(names), check
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.by_op: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.failures: list[str] = []

    def judge(self, overload: Overload, arguments: Arguments) -> None:
        try:
            outcome = self._check(overload, arguments)
        except AssertionError as error:
            self.failures.append(f"{overload}({describe(arguments)[:600]}): {' '.join(str(error).split())[:400]}")
            return
        tensors = tensors_in(arguments)[:2]
        supported = all(x.dtype in ALL | FLOAT8S and x.layout is torch.strided and x.numel() for x in tensors)
        if outcome == SERVED or (supported and outcome not in (RAISED, "not dispatched")):
            self.outcomes[outcome] += 1
            self.by_op[OPS[overload.name()].name][outcome] += 1

    def __torch_dispatch__(
        self, overload: Overload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if overload.name() in OPS and OPS[overload.name()].name in self.names:
            with torch_private.counting_versions():
                self.judge(overload, (args, kwargs or {}))
        return overload(*args, **(kwargs or {}))

    def verify(self) -> None:
        expect(not self.failures, f"{len(self.failures)} calls differ:\n" + "\n".join(self.failures[:3]))
