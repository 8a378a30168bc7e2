"""Every op against PyTorch's own tables of samples: forward, backward, in place, out= and error inputs."""

import collections
import contextlib
import itertools
import re

import pytest
import torch
from oracle import Oracle, assert_same_error, attempt, replicate, tensors_in
from support import DEVICE, ON_GPU, on
from torch.testing._internal import common_methods_invocations as tables
from torch.utils import _pytree as pytree

import tritops
from tritops.runtime.dtypes import ALL

QUICK_DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
QUICK_SAMPLES = 12
FOREACH = [
    *tables.foreach_unary_op_db,
    *tables.foreach_binary_op_db,
    *tables.foreach_pointwise_op_db,
    *tables.foreach_reduce_op_db,
    *tables.foreach_other_op_db,
]

# The entries that reach an op whose name does not give them away.
REACHED_BY = {
    "_to_copy": "double",
    "cudnn_batch_norm": "nn.functional.batch_norm",
    "embedding_dense_backward": "nn.functional.embedding",
    "_fused_rms_norm": "nn.functional.rms_norm",
    "linalg_vector_norm": "linalg.vector_norm",
    "max_pool2d_with_indices": "nn.functional.max_pool2d",
    "nll_loss_forward": "nn.functional.nll_loss",
    "native_dropout_backward": "native_dropout_backward",
}
# No table has these, so the named file tests them.
ELSEWHERE = {
    "_amp_foreach_non_finite_check_and_unscale_": "test_lists.py",
    "_amp_update_scale_": "test_lists.py",
    "_fused_adam_": "test_optimizers.py",
    "_fused_adamw_": "test_optimizers.py",
    "_fused_sgd_": "test_optimizers.py",
    "copy_": "test_properties.py",
    "native_dropout": "test_dropout.py",
}
# On the CPU, PyTorch has no kernel of this name to compare with, or never calls it.
GPU_ONLY = {"cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"}


def entries_for(name):
    forward = name if name in REACHED_BY else re.sub("_backward(_data)?$", "", name)
    stems = {REACHED_BY.get(forward, forward), forward.rstrip("_"), forward.strip("_")}
    stems |= {f"nn.functional.{stem}" for stem in stems}
    return [entry for entry in tables.op_db + FOREACH if entry.name in stems]


def label(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


NAMES = [name for name in tritops.list_ops() if name not in ELSEWHERE and (ON_GPU or name not in GPU_ONLY)]
ENTRIES, COVERS = {}, collections.defaultdict(list)
for _name in NAMES:
    for _entry in entries_for(_name):
        ENTRIES[label(_entry)] = _entry
        COVERS[_entry.name].append(_name)


def samples_of(entry, dtype, full):
    differentiable = dtype.is_floating_point and entry.supports_autograd
    if entry in FOREACH:
        both = (entry.sample_inputs(DEVICE, dtype, num_input_tensors=[3], noncontiguous=gaps) for gaps in (False, True))
        samples = list(itertools.chain(*both))
    else:
        samples = list(entry.sample_inputs(DEVICE, dtype, requires_grad=differentiable))
        samples += entry.reference_inputs(DEVICE, dtype) if full and entry.reference_inputs_func else ()
    return samples if full else samples[:: -(-len(samples) // QUICK_SAMPLES) or 1]


def exercise(entry, sample):
    """Call all forms of an op. Errors are PyTorch's own, and the oracle has compared ours with them."""
    arguments, errors = (sample.input, *sample.args), (RuntimeError, TypeError, IndexError, ValueError)
    kwargs = {key: value for key, value in sample.kwargs.items() if key not in ("disable_fastpath", "zero_size")}
    with torch.no_grad(), contextlib.suppress(*errors):
        if entry.inplace_variant:
            entry.inplace_variant(*replicate(arguments), **kwargs)
        elif entry.name.startswith("nn.") and hasattr(torch.ops.aten, in_place := entry.name.split(".")[-1] + "_"):
            getattr(torch.ops.aten, in_place)(*replicate(arguments), **kwargs)
    with contextlib.suppress(*errors):
        result = entry.op(*arguments, **kwargs)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        if inputs := [x for x in tensors_in((arguments, kwargs)) if x.requires_grad and outputs]:
            torch.autograd.grad(outputs, inputs, [torch.randn_like(x) for x in outputs], allow_unused=True)
        if entry.supports_out and entry not in FOREACH:
            with torch.no_grad():
                entry.op(*arguments, **kwargs, out=pytree.tree_map_only(torch.Tensor, torch.empty_like, result))


def run(entries, names, dtype, full):
    oracle = Oracle(names)
    for entry in entries:
        for sample in samples_of(entry, dtype, full):
            with oracle:
                exercise(entry, sample)
    oracle.verify()
    return oracle.outcomes


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        dtypes = sorted(ALL, key=str) if metafunc.config.getoption("--full") else QUICK_DTYPES
        cases = [
            (name, dtype) for name, e in ENTRIES.items() for dtype in dtypes if dtype in e.supported_dtypes(DEVICE)
        ]
        metafunc.parametrize("name, dtype", cases, ids=str)


def test_samples(name, dtype, request, record_property):
    entry = ENTRIES[name]
    outcomes = run([entry], COVERS[entry.name], dtype, request.config.getoption("--full"))
    total = sum(outcomes.values(), collections.Counter())
    record_property("outcomes", dict(total))
    assert "planning failed" not in total


@pytest.mark.parametrize("name", NAMES)
def test_op_has_samples_that_our_kernel_serves(name):
    for entry, dtype in itertools.product(entries_for(name), (torch.float32, torch.int64, torch.bfloat16)):
        oracle = Oracle([name])
        for sample in samples_of(entry, dtype, full=False) if dtype in entry.supported_dtypes(DEVICE) else ():
            with oracle:
                exercise(entry, sample)
            oracle.verify()
            if oracle.outcomes[name]["served"]:
                return
    pytest.fail(f"no sample of {name} is served")


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.error_inputs_func])
def test_error_inputs(name):
    entry, oracle = ENTRIES[name], Oracle(tritops.list_ops())
    for case in entry.error_inputs(DEVICE):
        sample = case.sample_input
        arguments = (sample.input, *sample.args), sample.kwargs
        with oracle:
            attempt(entry.op, replicate(arguments))
        expected = attempt(entry.op, replicate(arguments))[1]
        with on(COVERS[entry.name]):
            assert_same_error(attempt(entry.op, replicate(arguments))[1], expected)
    oracle.verify()


@pytest.mark.parametrize("name, file", ELSEWHERE.items())
def test_op_without_a_table_is_tested_elsewhere(name, file, request):
    assert name in (request.path.parent / file).read_text()
