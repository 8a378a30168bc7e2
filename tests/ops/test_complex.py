"""Complex tensors: the ops that take them, and that no other does."""

import collections
import itertools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.targets import TARGETS, build, variants_for
from tests.engines.test_properties import shapes
from tests.oracle import check
from tests.support import DEVICE, ON_GPU, assert_accurate, examples, on, plan_for, randn, served, setting
from tritops import backends
from tritops.harness.conformance import oracle
from tritops.harness.conformance.agreement import replicate, tensors_in
from tritops.harness.conformance.opinfo import entries_for, examine, exercise, samples_of
from tritops.runtime import torch_private
from tritops.runtime.planning import signature
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import COMPLEX_PLANNERS, OPS

aten = torch.ops.aten
COMPLEX = [torch.complex64, torch.complex128]
NAMES = sorted({op.name for op in OPS.values() if op.complex_planner})
BINARY = [aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor, aten.mul.Tensor, aten.div.Tensor]
BINARY += [aten.eq.Tensor, aten.ne.Tensor]
UNARY = [getattr(aten, name).default for name in "neg abs angle sgn exp log sqrt reciprocal".split()]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Casting complex values")


def numbers(*shape, dtype=torch.complex64):
    if dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    return (4 * randn(*shape)).to(dtype)


def large_calls(empty):
    z, wide, real = (empty(512, 1024, dtype=dtype) for dtype in (*COMPLEX, torch.float32))
    return [(aten.mul.Tensor, z, z[0]), (aten.div.Tensor, wide, z), (aten.add.Tensor, z, real.view(1024, 512).t())]


# ---- which calls are served


def test_every_complex_planner_belongs_to_an_op():
    assert set(COMPLEX_PLANNERS) <= set(OPS)


class Recording(torch_private.TorchDispatchMode):
    """Plans each call that has a complex argument, and runs none of ours."""

    def __init__(self):
        super().__init__()
        self.met, self.served = set(), set()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        leaves = torch_private.pytree.tree_leaves((args, kwargs))
        dtypes = [x.dtype for x in tensors_in(leaves)] + [x for x in leaves if isinstance(x, torch.dtype)]
        if overload.name() in OPS and (any(x.is_complex for x in dtypes) or complex in map(type, leaves)):
            self.met.add(name := OPS[overload.name()].name)
            if plan_for(*TARGETS["sm_90"][1:], overload, *args, **(kwargs or {})).served:
                self.served.add(name)
        return overload(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_no_other_op_takes_complex_numbers(request):
    entries = {id(entry): entry for name in tritops.list_ops() for entry in entries_for(name)}
    with Recording() as recording:
        for entry in entries.values():
            samples = samples_of(entry, DEVICE, torch.complex64, full=False)
            for sample in samples if request.config.getoption("--full") else samples[-2:]:
                exercise(entry, sample)
        z = numbers(3)
        torch.complex(z.real, z.imag, out=z.clone()), torch.polar(z.real, z.imag, out=z.clone())
    assert recording.served <= {*NAMES, *signature.COPIES} and len(recording.met) > 5 * len(NAMES)
    assert {name.rstrip("_") for name in recording.served} >= {name.rstrip("_") for name in NAMES}


def test_a_signature_refuses_complex_numbers_unless_its_op_has_a_planner_for_them():
    others = [op for op in OPS.values() if op.name not in (*NAMES, *signature.COPIES)]
    for value, reason in (numbers(2), "unsupported dtype"), (1j, "unsupported argument"):
        refusal = signature.REFUSED | signature.REFUSALS.index(reason) << 8
        assert {signature.encode(op, [value], DEVICE).words[-1] for op in others} == {refusal}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_only_complex128_stays_with_pytorch_by_default(dtype, executor):
    z, x = numbers(4).to(dtype), randn(4, dtype=dtype.to_real())
    with tritops.enabled(["mul", "sum", "_to_copy", "copy_", "polar"], backend="nvidia", rehearse=not ON_GPU):
        z * z, x * 1j, z.sum(), x.to(dtype), torch.polar(x, x)
    for name in "mul", "sum", "_to_copy", "polar":
        record = tritops.stats()[name]
        assert ("PyTorch is faster: complex128" in record.reasons) == (not record.served) == (dtype.itemsize == 16)


def test_a_cast_to_real_and_a_fill_with_gaps_stay_with_pytorch_by_default():
    z, nvidia = torch.empty(1 << 23, 2, dtype=torch.complex64, device=DEVICE), backends.choose("nvidia")
    for call in (
        (aten._to_copy.default, z, torch.float32),
        (aten.zero_.default, z[:, 0]),
        (aten.fill_.Scalar, z[:, 0], 1),
    ):
        assert plan_for(nvidia, nvidia.typical, *call).served
        assert not plan_for(nvidia, nvidia.typical, *call, everything=False).served


@pytest.mark.parametrize("dtype, most", [(torch.complex128, 2), (torch.complex64, 4)])
@pytest.mark.parametrize("name", ["mul.Tensor", "sum"])
def test_plans_are_generic_in_sizes(name, dtype, most, monkeypatch):
    planned, plan = [], Target.plan
    monkeypatch.setattr(Target, "plan", lambda *arguments: planned.append(1) or plan(*arguments))
    op, families = OPS[f"aten::{name}"], Families(Target(setting().target.platform, False))
    for size in range(130, 160):
        arguments = [numbers(size, 3).to(dtype), 2j if name == "mul.Tensor" else None]
        assert families.find(op, signature.encode(op, arguments, DEVICE).words).plan.served == (dtype.itemsize == 8)
    assert len(planned) <= most


def test_what_is_handed_back():
    z, x, half = numbers(4), randn(4), numbers(4).to(torch.complex32)
    assert check(aten.neg.default, half) == check(aten.mul.Tensor, x.half(), 1j) == "unsupported dtype"
    assert check(aten.add.out, x, x, out=z) == check(aten.sum.default, x, dtype=z.dtype) == "unsupported dtype"
    assert check(aten.sum.default, z, dtype=x.dtype) == "unsupported dtype"
    assert check(aten.div.Tensor_mode, z, z, rounding_mode=None) == "unsupported dtype"
    assert check(aten.eq_.Tensor, z, z) == check(aten.abs.out, z, out=z.clone()) == "dtypes differ"
    assert check(aten.mul.Tensor, z, 1e300j) == "scalar out of range"
    assert check(aten.copy_.default, z.conj(), x) == "not a plain tensor"
    for target, source in itertools.permutations([z, x.to(torch.float8_e4m3fn)]):
        assert check(aten.copy_.default, target, source) == "unsupported dtype"
        assert check(aten._to_copy.default, source, dtype=target.dtype) == "unsupported dtype"


def test_errors_are_pytorchs():
    z, x, wide = numbers(4), randn(4), numbers(4, dtype=torch.complex128)
    calls = [
        (aten.add.Tensor, (x, x), {"alpha": 1j}),
        (aten.add.Tensor, (z, z), {"alpha": True}),
        (aten.add.Tensor, (z, z[:3]), {}),
        (aten.add.out, (z[1:], z[1:]), {"out": z[:3]}),
        (aten.sub.Tensor, (z, x > 0), {}),
        (aten.mul_.Tensor, (x, z), {}),
        (aten.mul_.Tensor, (z[:1].expand(4), z.clone()), {}),
        (aten.abs_.default, (z,), {}),
        (aten.neg.out, (z,), {"out": wide}),
        (aten.where.self, (x, z, z), {}),
        (aten.where.self_out, (x > 0, z, z), {"out": wide}),
        (aten.fill_.Scalar, (x, 1j), {}),
        (aten.fill_.Tensor, (z, wide), {}),
        (aten.complex.default, (x, x.double()), {}),
        (aten.complex.default, (x.long(), x.long()), {}),
        (aten.polar.default, (z, z), {}),
        (aten.polar.out, (x, x), {"out": wide}),
        (aten.cat.out, ([z, z],), {"out": randn(8)}),
        (aten.linalg_vector_norm.default, (z,), {"dtype": torch.float64}),
        (aten.linalg_vector_norm.default, (x,), {"dtype": torch.complex64}),
        (aten.linalg_vector_norm.default, (wide,), {"dtype": torch.complex64}),
    ]
    assert [check(overload, *args, **kwargs) for overload, args, kwargs in calls] == ["raised"] * len(calls)


# ---- values


def with_gaps(x):
    """The CPU then takes c10::complex's operators, as CUDA does. Its vector code overflows in other ways."""
    return torch.stack([x, x], -1)[..., 0]


def overflows(x, y):
    return all(torch.is_tensor(z) and z.isfinite().all() for z in (x, y)) and not (x * y).isfinite().all()


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"complex", "polar", "abs_", "eq_", "ne_"}))
def test_opinfos_complex_samples(name, request):
    """The ops left out take real samples, or would write a real result to a complex tensor."""

    def counting(overload, arguments):
        args, kwargs = arguments
        if name in ("mul", "mul_") and not ON_GPU and overflows(*args):  # The CPU's loops disagree among themselves.
            args, kwargs = replicate(arguments)
            with served(name):
                ours = overload(*args, **kwargs)
            assert_accurate(ours, lambda x, y: with_gaps(x) * with_gaps(y), *arguments[0])
            return "served"
        outcome = check(overload, *args, **kwargs)
        outcomes[outcome] += all(x.numel() for x in tensors_in(arguments))
        return outcome

    outcomes, watcher = collections.Counter(), oracle.Oracle([name], counting)
    for entry, dtype in itertools.product(entries_for(name), COMPLEX):
        for sample in samples_of(entry, DEVICE, dtype, request.config.getoption("--full")):
            examine(watcher, entry, sample)
    watcher.verify()
    valid = outcomes.total() - outcomes["raised"] - outcomes["output overlaps itself"]
    assert outcomes["served"] > 0.8 * valid, outcomes


@st.composite
def views(draw, shape, dtypes=COMPLEX):
    """Perhaps permuted, with gaps, or off the vector grid."""
    order = draw(st.one_of(st.just(list(range(len(shape)))), st.permutations(range(len(shape)))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] + draw(st.sampled_from([0, 0, 0, 1]))
    offset = draw(st.integers(0, 1))
    return numbers(step + offset, dtype=draw(st.sampled_from(dtypes))).as_strided(shape, strides, offset)


ANY = [*COMPLEX, *COMPLEX, torch.float32, torch.float64, torch.bfloat16, torch.int64]


@examples(80)
@given(st.data(), shapes(max_rank=4), st.sampled_from([*BINARY, aten.add_.Tensor, aten.mul_.Tensor, aten.div_.Tensor]))
def test_two_operands(data, shape, overload):
    x, ones = data.draw(views(shape)), data.draw(st.sets(st.integers(0, 3), max_size=2))
    smaller = [1 if dim in ones else size for dim, size in enumerate(shape)][data.draw(st.integers(0, 1)) :]
    y = data.draw(st.one_of(views(smaller, ANY), views(shape, ANY), st.sampled_from([3, -0.3, 0.7 - 2j])))
    if not torch.is_tensor(y):
        overload = overload.overloadpacket.Scalar
    elif not overload._schema.is_mutable and data.draw(st.booleans()):
        x, y = y, x
    assert check(overload, x, y, real_tiles=True) == "served"


@examples(40)
@given(st.data(), shapes(max_rank=4), st.sampled_from(UNARY))
def test_one_operand(data, shape, overload):
    assert check(overload, data.draw(views(shape)), real_tiles=True) == "served"


@examples(30)
@given(st.data(), shapes(min_rank=1, max_rank=4), st.booleans())
def test_reductions(data, shape, keepdim):
    z, dims = data.draw(views(shape)), sorted(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    order = data.draw(st.sampled_from([0, 1, 2, 3, math.inf, -math.inf]))
    calls = (aten.sum.dim_IntList, z), (aten.mean.dim, z), (aten.linalg_vector_norm.default, z, order)
    dtype = data.draw(st.sampled_from([None, None, torch.complex128]))
    assert check(*data.draw(st.sampled_from(calls)), dims, keepdim, dtype=dtype, real_tiles=True) == "served"


@examples(80)
@given(st.data(), shapes(min_rank=1, max_rank=3))
def test_casts_fills_choices_and_concatenation(data, shape):
    z, other = data.draw(views(shape)), data.draw(views(shape, [*ANY, torch.bool]))
    dim, count = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.sampled_from([1, 2, 5]))
    overload, args, kwargs = [
        (aten._to_copy.default, (z,), {"dtype": other.dtype}),
        (aten._to_copy.default, (other,), {"dtype": z.dtype}),
        (aten.copy_.default, (z, other), {}),
        (aten.copy_.default, (other, z), {}),
        (aten.fill_.Scalar, (z, data.draw(st.sampled_from([True, 2, -0.1, 0.3 + 1j]))), {}),
        (aten.fill_.Tensor, (z, other.flatten()[0]), {}),
        (aten.zero_.default, (z,), {}),
        (aten.where.self, (z.real > 0, z, other), {}),
        (aten.cat.default, ([z, other], dim), {}),
        (aten.cat.default, ([z.contiguous()] * count, dim), {}),
    ][data.draw(st.integers(0, 9))]
    assert check(overload, *args, real_tiles=True, **kwargs) == "served"


def test_outputs_that_are_operands_or_of_another_width():
    narrow, wide = (numbers(5, 3, dtype=dtype) for dtype in COMPLEX)
    for z, out in itertools.product((narrow, wide), repeat=2):
        assert check(aten.mul.out, z, z, out=out) == check(aten.exp.out, z, out=out) == "served"
        assert check(aten.sub_.Tensor, out, z, alpha=0.5 - 2j) == "served"


def test_a_complex_tensor_on_the_host_is_a_number(executor):
    z, x, number = numbers(4), randn(4), torch.tensor(2 - 3j, dtype=torch.complex128)
    with served("mul"):
        products = z * number, x * number, x.long() * number
    torch.testing.assert_close(products, (z * number, x * number, x.long() * number))


def test_conjugate_and_negative_views(executor):
    def compute(z):
        views = z.conj(), torch._neg_view(z), torch._neg_view(z.conj())
        results = [(v * z, v.sum(0), v.conj_physical(), torch.cat([v, z]), v.angle(), v.imag * z) for v in views]
        return results, z.clone().conj().mul_(z), z.clone().conj().fill_(1j), z.clone().conj().conj_physical_()

    z = numbers(3, 4)
    with on():
        ours = compute(z)
    torch.testing.assert_close(ours, compute(z))
    assert all(tritops.stats()[name].served for name in ("mul", "mul_", "sum", "cat", "fill_", "conj_physical"))


# ---- zeros, infinities, NaNs and the ends of the range


def grid(dtype, values):
    """Every pair of parts."""
    parts = torch.tensor(list(itertools.product(values, repeat=2)), dtype=dtype.to_real(), device=DEVICE)
    return with_gaps(torch.view_as_complex(parts))


def assert_same(ours, expected):
    """Even in the signs of zeros."""
    ours, expected = (torch.view_as_real(x) if x.is_complex() else x for x in (ours, expected))
    rtol = 8 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    torch.testing.assert_close(ours, expected, rtol=rtol, atol=0, equal_nan=True)
    assert torch.equal(ours.signbit()[expected == 0], expected.signbit()[expected == 0])


SPECIAL = [0.0, -0.0, 1.0, -2.0, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("overload", BINARY, ids=str)
def test_special_values_of_two_operands(overload, dtype):
    z = grid(dtype, SPECIAL)
    for x, y in (z[:, None], z), (z[:, None], z.real[:7]), (z.imag[:7, None], z):
        with served(OPS[overload.name()].name):
            ours = overload(x, y)
        x, y = (with_gaps(each.to(dtype)) for each in torch.broadcast_tensors(x, y))
        assert_same(ours, overload(x, y))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("overload", UNARY, ids=str)
def test_special_values_of_one_operand(overload, dtype):
    z = grid(dtype, SPECIAL)
    with served(OPS[overload.name()].name):
        ours = overload(z)
    assert_same(ours, overload(z) if ON_GPU else as_on_cuda(overload, z))


def as_on_cuda(overload, z):
    """The CPU's answer, but for the values at which CUDA's kernel is written to give another."""
    result, finite = overload(z), z.isfinite()
    if overload is aten.sgn.default:
        return torch.complex(z.real / z.abs(), z.imag / z.abs()).where(z != 0, 0)
    if overload is aten.reciprocal.default:
        return result.where(finite | z.isnan() | (z.real.isinf() & z.imag.isinf()), 0)
    if overload is aten.sqrt.default:
        return torch.polar(z.abs().sqrt(), z.angle() / 2).where(finite, result)
    if overload is aten.exp.default:
        return result.where((z.real != -math.inf) | z.imag.isfinite(), 0)
    return result


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_no_square_overflows_or_vanishes(dtype):
    info = torch.finfo(dtype)
    z = grid(dtype, [info.max / 8, -info.max / 64, 64 * info.tiny, -8 * info.tiny])
    with served("div", "abs", "log"):
        quotients, magnitudes, logarithms = z / z, z.abs(), z.log()
    torch.testing.assert_close(quotients, torch.ones_like(z))
    assert_same(magnitudes, torch.hypot(z.real, z.imag))
    assert_same(logarithms.real, magnitudes.log())


@pytest.mark.parametrize("number", [3e38 + 2e38j, 1e39, 1e-40, 1e-50j])
def test_a_number_is_inverted_in_fp64(number):
    z = grid(torch.complex64, [1e38, -3.0])
    with served("div"):
        quotients = z / number
    one, divisor = (torch.tensor(x, dtype=torch.complex128, device=DEVICE) for x in (1, number))
    assert_same(quotients, z * (one / divisor).to(z.dtype))


def test_the_check_judges_each_part_by_its_own_magnitude(monkeypatch):
    """A fault in the smaller part is far below the last place of the whole."""
    z, attempt = torch.complex(randn(9), randn(9) * 1e-12), oracle.attempt

    def spoiled(overload, arguments):
        result, error = attempt(overload, arguments)
        if not faults:
            faults.append(torch.view_as_real(result)[:, 1].mul_(1.0001))
        return result, error

    faults = []
    monkeypatch.setattr(oracle, "attempt", spoiled)
    with pytest.raises(AssertionError, match="not close"):
        check(aten.mul.Tensor, z, z)


# ---- models


def rotary(q, k, positions):
    angles = torch.outer(positions, 1e4 ** -torch.linspace(0, 1, q.shape[-1] // 2, device=DEVICE))
    turns = torch.polar(torch.ones_like(angles), angles)[None, :, None]
    pairs = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    return [torch.view_as_real(z * turns).flatten(3).type_as(q) for z in pairs]


def spectral_layer(x, weight, bias):
    """It mixes the channels of the lowest modes, gates them by magnitude, and drops the other modes."""
    spectrum = torch.fft.rfft(x)
    mixed = (spectrum[:, :, None, :5] * torch.view_as_complex(weight)).sum(1) + bias * 1j
    result = torch.zeros_like(spectrum)
    result[..., :5] = mixed / (1 + mixed.abs()) * torch.exp(-0.5j * mixed.angle())
    return [torch.fft.irfft(result)]


@pytest.mark.parametrize(
    "model, sizes, ops",
    [
        (rotary, [(2, 6, 4, 8), (2, 6, 2, 8), (6,)], "polar mul sum sgn"),
        (spectral_layer, [(2, 3, 16), (3, 3, 5, 2), (5,)], "mul sum add div abs angle exp sgn where zero_"),
    ],
)
def test_a_model_trains_with_no_hand_back(model, sizes, ops, executor):
    inputs = [randn(*shape).requires_grad_() for shape in sizes]

    def step():
        outputs = model(*inputs)
        return outputs, torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs)

    with on():
        ours = step()
    stats = tritops.stats()
    assert set(ops.split()) <= set(stats) and not {name: x.reasons for name, x in stats.items() if x.handed_back}
    torch.testing.assert_close(ours, step(), rtol=1e-4, atol=1e-5)


# ---- compiling


def every_formula(shape, dtype):
    z, x, flag = (torch.empty(shape, dtype=each, device=DEVICE) for each in (dtype, dtype.to_real(), torch.bool))
    return [
        *((overload, z, z) for overload in BINARY),
        *((overload, z) for overload in UNARY),
        (aten.div.Tensor, z, 2j),
        (aten.mul.Tensor, z, z.view(shape[::-1]).t()),
        (aten.mul.Tensor, x, z[0, 0]),
        (aten.conj_physical_.default, z),
        (aten.complex.default, x, x),
        (aten.polar.default, x, x),
        (aten.where.self, flag, z, x),
        (aten.fill_.Scalar, z, 1j),
        (aten.zero_.default, z),
        *((aten.copy_.default, *pair) for pair in ((z, x), (x, z), (flag, z))),
        (aten.cat.default, [z, z], 1),
        (aten.sum.default, z),
        (aten.mean.dim, z, [0]),
        (aten.linalg_vector_norm.default, z, 2, [1]),
    ]


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_every_formula_compiles(dtype, request):
    """Without --full, the dtypes take turns at the formulas."""
    full = request.config.getoption("--full")
    for target, shape in itertools.product(["sm_90", "gfx942"][: 1 + full], [(512, 1024), (3, 5)][: 1 + full]):
        calls = every_formula(shape, dtype)
        for call in calls if full else calls[COMPLEX.index(dtype) :: 2]:
            assert [build(variant, target) for variant in variants_for(target, *call)], call[0]


def test_complex64_moves_sixteen_bytes_at_a_time():
    z = torch.empty(512, 1024, dtype=torch.complex64, device=DEVICE)
    [variant] = variants_for("sm_90", aten.mul.Tensor, z, z[0])
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", build(variant, "sm_90").asm["ptx"])
    assert accesses and all(".v2.b64" in access for access in accesses)
