"""Every op against PyTorch's own tables of samples: forward, backward, in place, out= and error inputs."""

import collections
import itertools

import pytest
import torch
from oracle import watching
from support import DEVICE, ON_GPU, gathered, on

import tritops
from tritops.harness import conformance
from tritops.harness.agreement import replicate
from tritops.harness.opinfo import QUICK_DTYPES, entries_for, examine, samples_of
from tritops.harness.oracle import assert_same_error, attempt
from tritops.runtime.dtypes import ALL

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
ELSEWHERE |= {name: file for family in gathered("ELSEWHERE") for name, file in family.items()}
# On the CPU, PyTorch has no kernel of this name to compare with, or never calls it.
GPU_ONLY = {"cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"}
GPU_ONLY = GPU_ONLY.union(*gathered("GPU_ONLY"))


def label(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


NAMES = [name for name in tritops.list_ops() if name not in ELSEWHERE and (ON_GPU or name not in GPU_ONLY)]
ENTRIES, COVERS = {}, collections.defaultdict(list)
for _name in NAMES:
    for _entry in entries_for(_name):
        ENTRIES[label(_entry)] = _entry
        COVERS[_entry.name].append(_name)


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        dtypes = sorted(ALL, key=str) if metafunc.config.getoption("--full") else QUICK_DTYPES
        cases = [
            (name, dtype) for name, e in ENTRIES.items() for dtype in dtypes if dtype in e.supported_dtypes(DEVICE)
        ]
        metafunc.parametrize("name, dtype", cases, ids=str)


def test_samples(name, dtype, request, record_property):
    entry = ENTRIES[name]
    oracle = watching(COVERS[entry.name])
    for sample in samples_of(entry, DEVICE, dtype, request.config.getoption("--full")):
        examine(oracle, entry, sample)
    oracle.verify()
    record_property("outcomes", dict(oracle.outcomes))


@pytest.mark.parametrize("name", NAMES)
def test_op_has_samples_that_our_kernel_serves(name):
    for entry, dtype in itertools.product(entries_for(name), (torch.float32, torch.int64, torch.bfloat16)):
        oracle = watching([name])
        for sample in samples_of(entry, DEVICE, dtype, full=False):
            examine(oracle, entry, sample)
            oracle.verify()
            if oracle.outcomes["served"]:
                return
    pytest.fail(f"no sample of {name} is served")


@pytest.mark.parametrize("name", tritops.list_ops())
def test_op_has_cases_that_our_kernel_serves(name):
    oracle = watching([name])
    conformance.check_cases(name, DEVICE, oracle)
    oracle.verify()
    assert oracle.outcomes["served" if ON_GPU or name not in GPU_ONLY - {"_fused_rms_norm"} else "no reference"]


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.error_inputs_func])
def test_error_inputs(name):
    entry, oracle = ENTRIES[name], watching(tritops.list_ops())
    for case in entry.error_inputs(DEVICE):
        sample = case.sample_input
        arguments = (sample.input, *sample.args), sample.kwargs
        copies = replicate(arguments)  # Unwatched: the interpreter would take a minute to copy the largest.
        with oracle:
            attempt(entry.op, copies)
        expected = attempt(entry.op, replicate(arguments))[1]
        with on(COVERS[entry.name]):
            assert_same_error(attempt(entry.op, replicate(arguments))[1], expected)
    oracle.verify()


@pytest.mark.parametrize("name, file", ELSEWHERE.items())
def test_op_without_a_table_is_tested_elsewhere(name, file, request):
    assert name in (request.path.parent / file).read_text()
