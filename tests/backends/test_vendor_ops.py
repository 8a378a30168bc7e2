"""The leaves that only some vendors' builds of PyTorch reach."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritops
from tests.engines.test_properties import shapes, views
from tests.support import BACKEND, DEVICE, assert_accurate, randn
from tritops.dispatch import selection, switch
from tritops.harness.conformance import checks
from tritops.reports.results import PASSED

aten = torch.ops.aten


@contextlib.contextmanager
def served_on(backend, *names):
    tritops.reset_stats()
    with switch.applied(switch.resolve(names, None, backend, True, True).only(*names)):
        yield
    assert {name: record.handed_back for name, record in tritops.stats().items()} == dict.fromkeys(names, 0)


def names_on(backend, include, exclude=None):
    return {op.name for op in switch.resolve(include, exclude, backend, True, True).ops}


def test_a_vendors_leaves_are_on_for_that_vendor_alone():
    assert {"miopen_batch_norm", "miopen_batch_norm_backward"} <= names_on("amd", "batch_norm")
    assert "embedding" in names_on("cambricon", "embedding") - names_on("cambricon", None, "embedding")
    own = {op.name for op in selection.aten_ops() if not op.is_reached_on(BACKEND)}
    assert own and not own & (names_on(BACKEND, "*") | set(tritops.list_ops()))
    assert "_weight_int4pack_mm" in names_on("nvidia", None) - names_on("amd", None)
    assert "add" in names_on(BACKEND, None, "miopen_*")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape, order", [((5, 3), None), ((2, 3, 4, 5), None), ((9, 16, 7, 33), torch.channels_last)])
def test_miopen_batch_norm_agrees_with_the_native_one(shape, order, dtype):
    x, grad = (randn(*shape).to(dtype, memory_format=order) for _ in range(2))
    weight, bias, *running = (randn(shape[1]).abs() for _ in range(4))
    before = [vector.clone() for vector in running]

    def native(x, weight, bias, *running):
        return *aten.native_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5), *running

    with served_on("amd", "miopen_batch_norm", "miopen_batch_norm_backward"):
        y, mean, rstd = aten.miopen_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5)
        grads = aten.miopen_batch_norm_backward(x, grad, weight, *running, mean, rstd, 1e-5)
        frozen, *saved = aten.miopen_batch_norm(x, weight, bias, *running, False, 0.1, 1e-5)
    assert y.stride() == grads[0].stride() == x.stride() and [vector.shape for vector in saved] == [(0,), (0,)]
    assert_accurate((y, mean, rstd, *running), native, x, weight, bias, *before)
    assert_accurate(
        grads, aten.native_batch_norm_backward, grad, x, weight, *running, mean, rstd, True, 1e-5, [True] * 3
    )
    assert_accurate(frozen, torch.nn.functional.batch_norm, x, *running, weight, bias)


@settings(max_examples=20)
@given(st.data(), shapes(0, 3), st.sampled_from([torch.int32, torch.int64]))
def test_embedding_takes_indices_of_any_layout(data, shape, dtype):
    weight = randn(6, 5).t()
    layout = data.draw(views(shape))
    indices = torch.randint(5, (layout.untyped_storage().nbytes() + 1,), dtype=dtype, device=DEVICE)
    indices = indices.as_strided(layout.shape, layout.stride())
    with served_on("cambricon", "embedding") if indices.numel() else contextlib.nullcontext():
        ours = aten.embedding(weight, indices)
    assert torch.equal(ours, weight[indices]) and ours.is_contiguous()


def test_embedding_conforms():
    verdict = checks.run("embedding", switch.resolve("*", None, "cambricon", True, True), quick=True)
    assert verdict.status == PASSED, verdict
