"""What holds for every serving op: its declaration, errors, plans and code. tests/serving has the values."""

import contextlib
import re
import subprocess

import pytest
import torch
import triton

from tests.engines.targets import build, variants_for
from tests.runtime.test_generic import H100, assert_as_if_fresh
from tests.serving.calls import LONG, calls_of, empty, small_calls
from tests.serving.ways import assert_rounded, fallbacks, kernels
from tests.support import DEVICE, fused_by_us, on, plan_for, randn, setting, tensor
from tritops import backends, fused
from tritops.compat.gems import layers
from tritops.dispatch import custom_ops, python_route, switch
from tritops.harness.conformance.agreement import replicate, tensors_in
from tritops.harness.conformance.verify import Verifier
from tritops.harness.suites import serving
from tritops.runtime.compilation import limits
from tritops.runtime.planning import signature
from tritops.runtime.planning.plan import ADDRESS
from tritops.runtime.registry import OPS, Role

NAMES = [OPS[overload.name()].name for overload, *_ in small_calls()]
each_call = pytest.mark.parametrize("index", range(len(NAMES)), ids=NAMES)


def large_calls(make):
    return calls_of(make)


def written(overload, arguments):
    return [x for x, role in zip(arguments, OPS[overload.name()].roles) if role & Role.WRITTEN and x is not None]


@each_call
def test_both_executors_give_the_fallbacks_layouts_and_count_their_writes(index, executor):
    overload, *arguments = small_calls()[index]
    with fallbacks():
        expected = overload(*replicate(arguments))
    versions = [x._version for x in written(overload, arguments)]
    with fused_by_us(NAMES[index]):
        custom_ops.install()
        found = overload(*arguments)
    layouts = [[(x.dtype, x.shape, x.stride()) for x in tensors_in(results)] for results in (found, expected)]
    assert layouts[0] == layouts[1]
    assert all(x._version > version for x, version in zip(written(overload, arguments), versions))


@each_call
def test_a_wrong_dtype_or_shape_raises_before_anything_is_written(index):
    overload, *arguments = small_calls()[index]
    before = replicate(arguments)
    for position, x in enumerate(arguments):
        if not torch.is_tensor(x):
            continue
        wrong = [(TypeError, x.to(torch.int16)), (ValueError, x.new_empty(3, 1, 7, 1, 0))]
        takes_any_shape = (NAMES[index], position) in {("quantize_static", 0), ("act_and_mul", 0)}
        for error, replacement in wrong[: 2 - takes_any_shape]:
            with pytest.raises(error, match=r"must|cannot"), on_our_kernels():
                overload(*arguments[:position], replacement, *arguments[position + 1 :])
    assert all(map(torch.equal, written(overload, arguments), written(overload, before)))


@contextlib.contextmanager
def on_our_kernels():
    with on([]):
        custom_ops.install()
        yield


@pytest.mark.parametrize(
    "error, message, call",
    [
        (ValueError, "cannot choose 9 of 8", lambda x, ids: fused.topk_softmax(randn(3, 9), *ids.new_ones(2, 3, 9), x)),
        (ValueError, "3 equal groups", lambda x, ids: fused.grouped_topk(x, 3, 1, 1, True, 1.0, x[0])),
        (ValueError, "from 1 groups of 2", lambda x, ids: fused.grouped_topk(x, 4, 1, 3, True, 1.0, x[0])),
        (ValueError, "scoring_func", lambda x, ids: fused.grouped_topk(x, 4, 1, 1, True, 1.0, x[0], 2)),
        (ValueError, "must be positive", lambda x, ids: fused.moe_align_block_size(ids, 0, 4)),
        (ValueError, "may need 12", lambda x, ids: layers.moe_align_block_size_triton(ids, 4, 4, *ids.new_ones(3, 1))),
        (ValueError, "expanded", lambda x, ids: fused.moe_sum(x[:, None], randn(8).expand(3, 8))),
        (ValueError, "activation must be", lambda x, ids: fused.act_and_mul(x, "swigluoai")),
        (
            ValueError,
            "global_num_experts is 9",
            lambda x, ids: fused.fused_experts(x, x, x, x, ids, global_num_experts=9),
        ),
        (ValueError, "given together", lambda x, ids: fused.fused_experts(x, x, x, x, ids, use_fp8_w8a8=True)),
        (ValueError, "have only 3", lambda x, ids: fused.apply_rotary_pos_emb(*randn(2, 1, 4, 2, 16), x, x)),
        (ValueError, "must be even", lambda x, ids: fused.act_and_mul(x[:, :7])),
        (ValueError, "groups of 3", lambda x, ids: fused.per_token_group_quant_fp8(x, 3)),
        (TypeError, "quantizes to", lambda x, ids: fused.per_token_group_quant_fp8(x, 4, dtype=torch.float8_e5m2)),
        (ValueError, "scale_ub bounds", lambda x, ids: fused.scaled_fp8_quant(x, scale_ub=x[0, 0])),
        (NotImplementedError, "asymmetric", lambda x, ids: fused.scaled_int8_quant(x, symmetric=False)),
        (ValueError, "one device", lambda x, ids: fused.apply_top_k_top_p(x, ids[:, 0].to("meta"), None)),
        (RuntimeError, "no gradient", lambda x, ids: fused.apply_top_k_top_p(x.requires_grad_(), 2, None)),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message), on_our_kernels():
        call(randn(3, 8), tensor([[0], [1], [2]], torch.int32))


@each_call
def test_fake_tensors_get_the_kernels_layouts(index):
    overload, *arguments = small_calls()[index]
    with kernels(NAMES[index]):
        custom_ops.install()
        checks = torch.library.opcheck(overload, tuple(arguments), test_utils="test_faketensor")
    assert set(checks.values()) == {"SUCCESS"}


def test_verify_checks_the_gates_and_lets_the_rest_through():
    verifier = Verifier()
    with switch.applied(python_route.observed(setting([]), verifier)):
        custom_ops.install()
        for overload, *arguments in small_calls():
            overload(*arguments)
    assert verifier.checked == 3 and verifier.unchecked.total() == len(NAMES) - 3


def test_inference_mode(executor):
    with torch.inference_mode(), fused_by_us("moe_sum_"):
        fused.moe_sum(tensor([[[1, 2], [3, 4]]]), total := randn(1, 2))
    assert total.tolist() == [[4, 6]]


def test_the_benchmarks_baseline_does_the_same_work():
    arguments = *(randn(*shape).bfloat16() / 4 for shape in ((5, 16), (3, 32, 16), (3, 16, 16))), *randn(5, 3).topk(2)
    with kernels("fused_experts"):
        result = fused.fused_experts(*arguments)
    assert_rounded(serving._through_grouped_mm(*arguments), result, 4)


def test_a_step_compiles_whole_for_any_number_of_tokens():
    def step(qkv, positions, table, w1, w2):
        fused.apply_rotary_pos_emb(qkv[:, :2], qkv[:, 2:3], table, table, positions, inplace=True)
        x = fused.silu_and_mul(qkv.flatten(1))
        weights, ids = fused.grouped_topk(x[:, :4], 2, 1, 2, True, 1.0, table[0], 1)
        logits = fused.fused_experts(x, w1, w2, weights, ids)
        codes, _ = fused.rms_norm_dynamic_per_token_quant(logits, w1[0, 0], 1e-6, torch.float8_e4m3fn, None, x)
        return fused.apply_top_k_top_p(logits, 3, 0.9), fused.moe_align_block_size(ids, 4, 4), codes.float(), qkv

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in 3, 5:
        arguments = randn(tokens, 4, 8), torch.arange(tokens, device=DEVICE), randn(9, 4), *randn(2, 4, 16, 16)
        arguments = *arguments[:-1], arguments[-1][..., :8]
        with fused_by_us("rotary_pos_emb_", "act_and_mul", "grouped_topk", "fused_experts", "top_k_top_p_"):
            torch.testing.assert_close(compiled(*replicate(arguments)), step(*replicate(arguments)), rtol=0, atol=0)


def test_batch_sizes_share_generic_plans():
    sizes = [1, 2, 0, 17, *range(300, 330)]
    for calls in zip(*(calls_of(empty, tokens, width=256, vocabulary=1000) for tokens in sizes)):
        op = OPS[calls[0][0].name()]
        signatures = [signature.encode(op, arguments, DEVICE).words for _, *arguments in calls]
        assert assert_as_if_fresh(H100, op, signatures) >= 25, op.name


def test_offsets_past_32_bits_are_planned_in_64():
    """The first tensor of each call gets rows that lie far apart. Only its signature exists."""
    for overload, *arguments in calls_of(empty, tokens=4, vocabulary=1000):
        op = OPS[overload.name()]
        words = signature.encode(op, arguments, DEVICE).words
        _, positions = next(signature.size_ranges(op, words))
        words[positions[arguments[0].ndim]] = 1 << 31
        launches = [x for x in H100.plan(op, words).launches if (ADDRESS, 0) in zip(x.slots[::3], x.slots[1::3])]
        assert launches and all(x.variant.parameters[-1].value is True for x in launches), op.name


def pytest_generate_tests(metafunc):
    """Without --full, two backends with tight limits, and the first call of one op for each kernel."""
    full = metafunc.config.getoption("--full")
    if "compiled" in metafunc.fixturenames:
        quick = map(NAMES.index, ["grouped_topk", "fused_experts", "rotary_pos_emb", "quantize", "top_k_top_p_sample"])
        metafunc.parametrize("compiled", range(len(NAMES)) if full else list(quick), ids=NAMES.__getitem__)
    if "vendor" in metafunc.fixturenames:
        every = sorted(set(backends.available()) - {"interpreter"})
        metafunc.parametrize("vendor", every if full else ["ascend", "enflame"])


def test_plans_keep_to_each_devices_limits(vendor):
    backend = backends.choose(vendor)
    for call in calls_of(lambda *shape, dtype=torch.float16: empty(*shape, dtype=dtype)):
        launches = plan_for(backend, backend.typical, *call).launches
        assert launches or LONG in {x.dtype for x in tensors_in(call[1:])} - backend.typical.dtypes, call[0]
        for launch in launches:
            limits.check(launch, backend.typical)


def test_large_calls_load_whole_vectors_and_spill_nothing(compiled, tmp_path):
    """A sort reads only indices, and a reduction's second launch only partial results."""
    for position, variant in enumerate(variants_for("sm_90", *calls_of(empty)[compiled])):
        code = build(variant, "sm_90").asm
        (binary := tmp_path / "kernel.cubin").write_bytes(code["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert "STACK:0 " in usage
        reads_little = variant.name.startswith(("sort", "count")) or (variant.name, position) == ("reduce", 1)
        assert reads_little or re.search(r"LDG\S*\.128", code["sass"])
