"""Every backend's plans under its own limits, on the device at hand, and the kernels that some of them bring."""

import dataclasses
import math

import pytest
import torch
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.test_properties import shapes, views
from tests.support import DEVICE, examples, plan_for, randn, tensor
from tritops import backends, optim
from tritops.dispatch import switch
from tritops.engines.language import kernel
from tritops.harness.cases import from_schema
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance import checks, oracle
from tritops.runtime.compilation.limits import LimitError
from tritops.runtime.compilation.variants import Const
from tritops.runtime.errors import CompileError, require
from tritops.runtime.execution import platform

aten = torch.ops.aten
VENDORS = [name for name, backend in backends.available().items() if backend.automatic]
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
# One op for each kernel. Those of the second group have int64 arguments or need addresses.
EVERYWHERE = "add _foreach_norm _fused_adamw_ sum cumsum _softmax native_layer_norm_backward cat arange addmm".split()
WITH_INT64 = "gather nll_loss_forward nll_loss_backward adaptive_max_pool3d embedding_dense_backward".split()


def rehearsal(backend):
    return switch.resolve(None, None, backend, True, True)


@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize("name", EVERYWHERE + WITH_INT64)
def test_a_large_call_of_each_kernel(name, backend):
    case = from_schema.Case(name, torch.bfloat16, recipe_for(name).shapes.checked[-1])
    outcome = oracle.check(rehearsal(backend), case.overload, case.arguments(DEVICE))
    assert outcome == ("the device lacks int64" if backend == "enflame" and name in WITH_INT64 else "served")


@pytest.mark.parametrize(
    "backend, name", list(zip(VENDORS, "threshold mul amax cat where gelu log_ mean sub fill_".split(), strict=True))
)
def test_conformance_of_one_op_each(backend, name):
    verdict = checks.run(name, rehearsal(backend), quick=True)
    assert verdict.status == "passed", verdict.failures


@examples(16)
@given(st.data(), shapes(min_rank=1, max_rank=3), st.sampled_from(["cambricon", "ascend", "enflame", "amd"]))
def test_any_layout(data, shape, backend):
    x, dim = (
        data.draw(views(shape, st.sampled_from([torch.float32, torch.float16]))),
        data.draw(st.integers(0, len(shape) - 1)),
    )
    calls = (
        (aten.threshold.default, x, 0.5, -1),
        (aten.amax.default, x, [dim]),
        (aten._log_softmax.default, x, dim, False),
    )
    overload, *args = data.draw(st.sampled_from([*calls, (aten._foreach_mul_.Scalar, [x, x.clone()], 3)]))
    assert oracle.check(rehearsal(backend), overload, (tuple(args), {})) == "served"


@pytest.mark.parametrize("backend", ["enflame", "metax", "cambricon", "amd"])
def test_optimizers_step_and_skip(backend):
    ours = [randn(size).requires_grad_() for size in (3, 0, 30_000)]
    stock = [param.detach().clone().requires_grad_() for param in ours]
    optimizer, reference = optim.AdamW(ours, 0.1, max_grad_norm=1.0), torch.optim.AdamW(stock, 0.1)
    scaler = optim.GradScaler(DEVICE, 1.0, backoff_factor=0.999999999)
    scaler.scale(ours[0])
    for overflows in (False, True, False):
        for mine, theirs in zip(ours, stock):
            mine.grad = torch.randn_like(mine)
            theirs.grad = mine.grad.clone()
        ours[2].grad[-1] += math.inf if overflows else 0
        with tritops.enabled([], backend=backend, rehearse=True):
            scaler.step(optimizer), scaler.update()
        if not overflows:
            torch.nn.utils.clip_grad_norm_(stock, 1.0), reference.step()
    torch.testing.assert_close(ours, stock)
    assert optimizer.state[ours[2]]["step"] == 2 and tritops.stats()["optim_adam_"] == tritops.OpStats(3)


@pytest.mark.parametrize("backend", ["cambricon", "mthreads", "ascend", "enflame", "intel"])
def test_no_kernel_sees_fp64(backend):
    x = randn(5, dtype=torch.float64)
    for overload, *args in (aten.threshold.default, x, 0, 1), (aten._foreach_neg.default, [x]), (aten.sum.default, x):
        assert oracle.check(rehearsal(backend), overload, (tuple(args), {})) == "the device lacks float64"


def test_without_int64_a_tensor_past_two_to_the_31_is_handed_back():
    enflame, huge = backends.choose("enflame"), torch.empty((), device=DEVICE).expand(2, 1 << 31)
    assert not plan_for(enflame, enflame.typical, aten.neg.default, huge).served


# ---- Limits


@kernel
def reckless(x, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    values = tl.load(x + tl.zeros((BLOCK,), tl.int32))
    if FAULT == "fp64":
        values = (values.to(tl.float64) / 3).to(tl.float32)
    if FAULT == "int64":
        values = values.to(tl.int64).to(tl.float32)
    if FAULT == "address":
        values += tl.load(x.to(tl.int64).to(tl.pointer_type(tl.float32)))
    tl.store(x, tl.max(values))


def altered(base, **fields):
    backend = dataclasses.replace(backends.choose(base), **fields)
    setting = rehearsal(base)
    return dataclasses.replace(
        setting, target=dataclasses.replace(setting.target, platform=backends.connect(backend, True))
    )


@pytest.mark.parametrize(
    "base, programs, block, fault, message",
    [
        ("cambricon", 49, 8, None, "has 49 programs, where 48 fit"),
        ("ascend", 1, 8192, None, "tile of 8192 elements, where 4096 fit"),
        ("mthreads", 1, 8, "fp64", "computes in torch.float64"),
        ("enflame", 1, 8, "int64", "computes in torch.int64"),
        ("metax", 1, 8, "address", "follows an address"),
    ],
)
def test_a_plan_that_breaks_a_limit_fails_its_rehearsal(base, programs, block, fault, message):
    def specialist(generic, plan, x):
        plan.launch(reckless, programs, x, BLOCK=block, FAULT=fault)
        return x

    x = tensor([2])
    with switch.applied(altered(base, specialised={"neg_": [specialist]})):
        with pytest.raises((RuntimeError, LimitError), match=message):
            x.neg_()


@pytest.mark.parametrize("name", [*EVERYWHERE, "_amp_foreach_non_finite_check_and_unscale_"])
def test_moore_threads_older_warps_of_128(name):
    older = dataclasses.replace(backends.choose("mthreads").typical, lanes=128, max_warps=4)
    case = from_schema.Case(name, torch.float16, recipe_for(name).shapes.checked[-1])
    assert oracle.check(altered("mthreads", typical=older), case.overload, case.arguments(DEVICE)) == "served"


def test_the_architecture_comes_first_and_each_may_decline():
    def from_size(least):
        def specialist(generic, plan, x):
            require(x.numel >= least)
            return generic(plan, x)

        return {"neg": [specialist]}

    amd = backends.choose("amd")
    backend = dataclasses.replace(
        amd, specialised=from_size(2), architectures={"gfx942": from_size(3), "x": from_size(0)}
    )
    origins = [plan_for(backend, amd.typical, aten.neg.default, randn(size)).origin for size in (1, 2, 3)]
    assert origins == ["generic", "amd", "amd/gfx942"]


# ---- Cambricon


def constants_of(launch):
    return [leaf.value for _, leaf in launch.variant.leaves() if isinstance(leaf, Const)]


@pytest.mark.parametrize(
    "numel, block", [(5, 4096), (1 << 19, 4096), (1 << 20, 16384), (1 << 22, 65536), (1 << 23, 131072)]
)
def test_cambricons_threshold(numel, block):
    backend, x = backends.choose("cambricon"), torch.empty(numel, device=DEVICE)
    for call in (aten.threshold.default, x, 0.3, 7.5), (aten.threshold_backward.default, x, x.clone(), 0.3):
        plan = plan_for(backend, backend.typical, *call)
        [launch] = plan.launches
        assert (plan.origin, launch.variant.warps, launch.variant.stages) == ("cambricon", 1, 1)
        assert launch.programs == min(-(-numel // block), backend.typical.cores) and block in constants_of(launch)
        named = launch.variant.parameters if launch.programs == -(-numel // block) else launch.variant.parameters[0]
        assert named[-1].value is True, "64-bit offsets"
        assert not any(isinstance(value, float) for value in constants_of(launch))
        assert {word.divisor for word in launch.variant.words if word.type == "fp32"} == {1}


def test_cambricons_threshold_falls_back_to_a_smaller_block_or_the_engine(monkeypatch):
    def prepare(self, variant, index):
        if any(isinstance(leaf, Const) and leaf.value in (131072, 65536) for _, leaf in variant.leaves()):
            raise CompileError("out of on-chip memory")

    monkeypatch.setattr(platform.Interpreter, "prepare", prepare)
    backend, x = backends.choose("cambricon"), torch.empty(2048, 4096, device=DEVICE)
    assert 16384 in constants_of(*plan_for(backend, backend.typical, aten.threshold.default, x, 0, 1).launches)
    assert plan_for(backend, backend.typical, aten.threshold.default, x[:, :5], 0, 1).origin == "generic"


def test_cambricons_threshold_keeps_nan_and_loops():
    x = randn(48 * 4096 + 77)
    x[-1] = math.nan
    assert oracle.check(rehearsal("cambricon"), aten.threshold_.default, ((x, 0.25, -3), {})) == "served"
    assert (
        oracle.check(rehearsal("cambricon"), aten.threshold_backward.default, ((randn(*x.shape), x, 0.25), {}))
        == "served"
    )


# ---- Moore Threads


def on_mthreads(overload, *args):
    """Check a call, and say whose kernel it got."""
    backend = backends.choose("mthreads")
    assert oracle.check(rehearsal("mthreads"), overload, (args, {})) == "served"
    return plan_for(backend, backend.typical, overload, *args)


@examples(20)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 1023, 1024, 5000]), st.sampled_from([0, 1])), min_size=1, max_size=4),
    st.sampled_from([torch.float16, torch.float32]),
    st.sampled_from([1.0, 60000.0, math.inf, -math.inf, math.nan]),
    st.sampled_from([4.0, 2.0**-26]),
)
def test_mthreads_unscale(members, dtype, last, factor):
    grads = [randn(size + offset, dtype=dtype)[offset:] for size, offset in members]
    grads[-1][-1:] = last
    assert on_mthreads(UNSCALE, grads, tensor([0]), tensor(factor)).origin == "mthreads"


@pytest.mark.parametrize("last, found", [(3e38, 0), (math.inf, 1), (math.nan, 1)])
def test_mthreads_unscale_loops_over_bf16(last, found):
    grad, flag = torch.full((300 * 1024 + 1,), 8, dtype=torch.bfloat16, device=DEVICE), tensor([0])
    grad[-1] = last
    with tritops.enabled("_amp_*", backend="mthreads", rehearse=True):
        UNSCALE([grad], flag, tensor(0.5))
    assert flag.item() == found and (grad[:-1] == 4).all()
    backend = backends.choose("mthreads")
    [launch] = plan_for(backend, backend.typical, UNSCALE, [grad], flag, tensor(0.5)).launches
    assert (launch.variant.name, launch.programs) == ("unscale_by_exponent", 256)


def test_mthreads_unscale_declines_gaps():
    assert on_mthreads(UNSCALE, [randn(8)[::2]], tensor([0]), tensor(0.5)).origin == "generic"


@examples(15)
@given(st.data(), st.sampled_from([(2,), (2, 3)]), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_mthreads_pool_gradient(data, batch, even, dtype):
    windows = [data.draw(st.integers(2, most)) for most in (2, 6, 7)]
    sizes = [count * data.draw(st.integers(1, 3)) for count in windows]
    x = randn(*batch, sizes[0], sizes[1] + (not even), sizes[2], dtype=dtype)
    pooled, indices = aten.adaptive_max_pool3d(x, windows)
    plan = on_mthreads(aten.adaptive_max_pool3d_backward.default, torch.randn_like(pooled), x, indices)
    assert (plan.origin, len(plan.launches)) == ("mthreads" if even else "generic", 1)
