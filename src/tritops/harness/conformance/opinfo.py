"""Finds an op in OpInfo, PyTorch's test samples, and calls its forms: forward, backward, in place and out=."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import TYPE_CHECKING

import torch

from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import Arguments, replicate, tensors_in
from tritops.harness.conformance.oracle import ERRORS, Oracle, WithGradients
from tritops.runtime import torch_private
from tritops.runtime.registry import OPS
from tritops.runtime.torch_private import pytree

if TYPE_CHECKING:
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput

QUICK_DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
QUICK_SAMPLES = 12


@functools.cache
def _entries() -> list[tuple[str, OpInfo]]:
    return [(entry.name, entry) for entry in torch_private.opinfo_entries()]


def entries_for(name: str) -> list[OpInfo]:
    forward = re.sub("_backward(_data)?$", "", name)
    stems = {*recipe_for(name).entries, forward, forward.rstrip("_"), forward.strip("_")}
    stems.add(forward.replace("special_", "special."))
    stems |= {f"nn.functional.{stem}" for stem in stems}
    return [entry for stem, entry in _entries() if stem in stems]


def _is_foreach(entry: OpInfo) -> bool:
    return entry.name.startswith("_foreach")


def samples_of(entry: OpInfo, device: str, dtype: torch.dtype, full: bool) -> list[SampleInput]:
    """This calls the entry's `*_func` attributes, since its methods inspect the whole stack on every call."""
    if dtype not in entry.supported_dtypes(device):
        return []
    generate = functools.partial(entry.sample_inputs_func, entry, device, dtype)
    if _is_foreach(entry):
        samples = [x for gaps in (False, True) for x in generate(False, num_input_tensors=[3], noncontiguous=gaps)]
    else:
        samples = list(generate(dtype.is_floating_point and entry.supports_autograd))
        if full and entry.reference_inputs_func is not None:
            samples += entry.reference_inputs_func(entry, device, dtype, False)
    return samples if full else samples[:: -(-len(samples) // QUICK_SAMPLES) or 1]


def errors_of(entry: OpInfo, device: str) -> list[Arguments]:
    """The arguments with which PyTorch's own tests expect an error."""
    if entry.error_inputs_func is None:
        return []
    samples = [error.sample_input for error in entry.error_inputs_func(entry, device)]
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def exercise(entry: OpInfo, sample: SampleInput) -> None:
    """Call every form of the op. Errors are dropped: an oracle that is watching has compared ours with them."""
    arguments = sample.input, *sample.args
    kwargs = {key: value for key, value in sample.kwargs.items() if key not in ("disable_fastpath", "zero_size")}
    with torch.no_grad(), contextlib.suppress(*ERRORS):
        if entry.inplace_variant is not None:
            entry.inplace_variant(*replicate(arguments), **kwargs)
        elif entry.name.startswith("nn.") and hasattr(torch.ops.aten, in_place := entry.name.split(".")[-1] + "_"):
            getattr(torch.ops.aten, in_place)(*replicate(arguments), **kwargs)
    with contextlib.suppress(*ERRORS):
        result = entry.op(*arguments, **kwargs)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        if inputs := [x for x in tensors_in((arguments, kwargs)) if x.requires_grad and outputs]:
            torch.autograd.grad(outputs, inputs, [torch.randn_like(x) for x in outputs], allow_unused=True)
        if entry.supports_out and not _is_foreach(entry):
            with torch.no_grad():
                entry.op(*arguments, **kwargs, out=pytree.tree_map_only(torch.Tensor, torch.empty_like, result))


def examine(oracle: Oracle, entry: OpInfo, sample: SampleInput) -> None:
    """PyTorch takes a composite op apart before an oracle could see it, so the oracle is given the call."""
    name, arguments = entry.name.rpartition(".")[2], ((sample.input, *sample.args), sample.kwargs)
    for watched in oracle.names:
        recipe_for(watched).shorten(arguments)
    if name in oracle.names and any(op.composite for op in OPS.values() if op.name == name):
        oracle.judge(WithGradients(name), arguments)
        return
    with oracle:
        exercise(entry, sample)
