"""Every kernel and formula compiles for NVIDIA and AMD, which takes no GPU and catches what the interpreter accepts."""

import collections
import dataclasses
import gc
import inspect
import itertools
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tritops
from tests.engines.targets import TARGETS, build, nvidia, variants_for
from tests.ops.every_op.test_opinfo import COVERS, ENTRIES
from tests.support import DEVICE, gathered, plan_for
from tritops import backends
from tritops.harness.conformance.opinfo import exercise, samples_of
from tritops.runtime import triton_private
from tritops.runtime.compilation.variants import Const
from tritops.runtime.errors import CompileError
from tritops.runtime.execution import cuda
from tritops.runtime.registry import OPS
from tritops.runtime.triton_private import JITFunction, compile_variant

USUAL = "sm_90", "gfx942"
aten, own = torch.ops.aten, torch.ops.tritops


def pytest_generate_tests(metafunc):
    """Without --full, the entries take turns at one target of each vendor, and a sample goes to the other targets.

    An op and its foreach form share their formula, so they take different targets.
    """
    full = metafunc.config.getoption("--full")
    if "entry_name" in metafunc.fixturenames:
        stems = sorted({name.removeprefix("_foreach_") for name in ENTRIES})
        turns = [stems.index(name.removeprefix("_foreach_")) + name.startswith("_foreach_") for name in ENTRIES]
        others = itertools.cycle([target for target in TARGETS if target not in USUAL])
        quick = [*zip(ENTRIES, (USUAL[turn % 2] for turn in turns)), *zip(list(ENTRIES)[::16], others)]
        metafunc.parametrize("entry_name, target", list(itertools.product(ENTRIES, TARGETS)) if full else quick)
    elif "any_target" in metafunc.fixturenames:
        metafunc.parametrize("any_target", list(TARGETS) if full else USUAL)


class Planning(TorchDispatchMode):
    """Keeps one variant for each combination of kernel, formulas and named options."""

    def __init__(self, names, target):
        super().__init__()
        self.names, self.target, self.variants = names, target, {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if overload.name() in OPS and OPS[overload.name()].name in self.names:
            for variant in variants_for(self.target, overload, *args, **(kwargs or {})):
                values = [leaf.value for _, leaf in variant.leaves() if isinstance(leaf, Const)]
                code = [value for value in values if isinstance(value, JITFunction | str)]
                self.variants.setdefault((variant.kernel, *code), variant)
        return overload(*args, **(kwargs or {}))


def test_the_kernels_of_each_table_entry(entry_name, target):
    entry = ENTRIES[entry_name]
    dtypes = [
        dtype for dtype in (torch.bfloat16, torch.float32, torch.int32) if dtype in entry.supported_dtypes(DEVICE)
    ]
    with Planning(COVERS[entry.name], target) as planning:
        for sample in samples_of(entry, DEVICE, dtypes[0], full=False) if dtypes else ():
            exercise(entry, sample)
    for variant in planning.variants.values():
        build(variant, target)


def large_calls():
    """Calls that reach the kernels that small samples do not. They are planned and never run."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=DEVICE)

    x, odd, row, one = empty(4096, 1024), empty(64, 50257), empty(1024), empty(dtype=torch.float32)
    statistic, tokens, flag = (
        empty(4096, 1, dtype=torch.float32),
        empty(4096, dtype=torch.int64),
        empty(1, dtype=torch.int32),
    )
    volume, image, pair = (
        empty(8, 64, 8, 28, 28),
        empty(8, 30, 30, 64).permute(0, 3, 1, 2),
        empty(2, dtype=torch.float32),
    )
    pooled, channel, lists = empty(8, 64, 3, 9, 9), empty(64, dtype=torch.float32), [[empty(9)] for _ in range(6)]
    window, half = ([3, 3], [2, 2], [1, 1], [1, 1], False), empty(8, 15, 15, 64).permute(0, 3, 1, 2)
    steps, begin = [empty(dtype=torch.float32)], (pair, one, one, True, 1.0, None, 0.1)
    return [
        (aten.add.Tensor, x, empty(1024, 4096).t()),
        (aten.add.Tensor, x, row),
        (aten.cat.default, [x, x], 1),
        (aten.arange.default, 5, None, None, x.device),
        (aten.argmax.default, odd, 1),
        (aten.cumsum.default, x, 0),
        (aten._log_softmax.default, odd, 1, False),
        (aten._log_softmax_backward_data.default, odd, odd, 1, odd.dtype),
        (aten.native_layer_norm.default, odd, [50257], None, None, 1e-5),
        (aten.native_layer_norm_backward.default, x, x, [1024], statistic, statistic, row, row, [True] * 3),
        (aten._fused_rms_norm.default, x, [1024], row, None),
        (aten.cudnn_batch_norm.default, image.half(), channel, channel, None, None, True, 0.1, 1e-5),
        (aten.nll_loss_forward.default, x, tokens, None, 1, -100),
        (aten.nll_loss_backward.default, empty(), x, tokens, None, 1, -100, empty()),
        (aten.index_select.default, x, 0, tokens),
        (aten.embedding_dense_backward.default, x, tokens, 5000, -1, False),
        (aten.native_dropout.default, x, 0.1, True),
        (aten.addmm.default, odd[0], x[:64], empty(1024, 50257)),
        (aten.adaptive_max_pool3d.default, volume, [3, 9, 9]),
        (aten.adaptive_max_pool3d_backward.default, pooled, volume, pooled.long()),
        (aten.max_pool2d_with_indices_backward.default, half, image, *window, half.long()),
        (aten._foreach_norm.Scalar, lists[0]),
        (aten._amp_foreach_non_finite_check_and_unscale_.default, lists[0], steps[0], one),
        (aten._amp_update_scale_.default, one, flag, steps[0], 2.0, 0.5, 100),
        (aten._fused_adamw_.default, *lists[:5], steps, 0.1, 0.9, 0.99, 0.1, 1e-8, True, True, one, one),
        (aten._fused_sgd_.default, *lists[:3], 0.1, 0.9, 0.1, 0.0, True, False, False, one, one),
        (own.optim_measure.default, lists[0], one),
        (own.optim_clip_.default, lists[0], pair, 1.0),
        (own.optim_adam_.default, *lists[:3], steps, *lists[3:], *begin, 0.9, 0.99, 0.1, 1e-8, True, False, True),
        (own.optim_sgd_.default, *lists[:3], steps, lists[3], *begin, 0.9, 0.0, 0.1, True, False, True),
        (own.apex_scale_.default, flag, *lists[:2], None, 2.0),
        (own.apex_l2norm.default, flag, lists[0], one, True),
        (
            own.apex_adam_.default,
            flag,
            *lists[:4],
            [],
            [empty(9, dtype=torch.int16)],
            one,
            flag,
            one,
            0.0,
            0.0,
            0.9,
            0.99,
            1e-8,
            0.1,
            True,
            True,
        ),
        (own.apex_sgd_.default, flag, *lists[:4], 0.1, 0.9, 0.0, 0.1, True, False, True, 1.0),
        *(call for family in gathered("large_calls") for call in family(empty)),
    ]


def test_every_kernel(any_target, request):
    """The other vendors' plans reach the kernels for lists without tables, and the specialised ones.

    Without --full, each kernel goes to both targets, which take turns at its further variants.
    """
    variants = []
    for call in large_calls():
        variants += (planned := variants_for(any_target, *call))
        assert planned, call[0]
    volume, pooled = torch.empty(2, 2, 4, 4, 4, device=DEVICE), torch.empty(2, 2, 2, 2, 2, device=DEVICE)
    calls = [call for call in large_calls() if "foreach" in str(call[0])]
    for backend in map(backends.choose, ("metax", "mthreads")):
        for call in [*calls, (aten.adaptive_max_pool3d_backward.default, pooled, volume, pooled.long())]:
            variants += [launch.variant for launch in plan_for(backend, backend.typical, *call).launches]
    variants += variants_for("sm_90", aten.uniform_.default, volume)  # Only NVIDIA's plans follow PyTorch's layout.
    compiled = collections.Counter()
    for variant in dict.fromkeys(variants):
        turn = compiled[variant.kernel]
        if request.config.getoption("--full") or not turn or USUAL[turn % 2] == any_target:
            build(variant, any_target)
        compiled[variant.kernel] += 1
    functions = [found for found in gc.get_objects() if type(found) is JITFunction]
    kernels = {
        function
        for function in functions
        if function.__module__.startswith("tritops") and "@kernel" in inspect.getsource(function.fn)
    }
    assert set(compiled) == kernels


def test_every_kernel_that_takes_turns_compiles_as_a_loop(any_target, request):
    """The loop is the same around each, so without --full most go only as far as Triton's own IR, and only once."""
    _, backend, device = TARGETS[any_target]
    plans = [plan_for(backend, dataclasses.replace(device, max_programs=2), *call) for call in large_calls()]
    looped = {launch.variant.name: launch.variant for plan in plans for launch in plan.launches}
    assert all(launch.programs <= 2 for plan in plans for launch in plan.launches) and len(looped) > 20
    for name, variant in looped.items():
        if request.config.getoption("--full") or name in ("flat", "reduce", "scan"):
            build(variant, any_target)
        elif any_target == USUAL[0]:
            assert "scf.for" in triton_private.front_end(variant) or variant.kernel is variant.body


def list_call(name, dtype):
    lists = [[torch.empty(1 << 16, dtype=dtype, device=DEVICE)] for _ in range(4)]
    if name == "norm":
        return aten._foreach_norm.Scalar, lists[0]
    steps = [torch.empty((), device=DEVICE)]
    return aten._fused_adamw_.default, *lists, [], steps, 0.1, 0.9, 0.99, 0.1, 1e-8, False, False


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name, lists", [("norm", 1), ("adam", 4)])
def test_amds_lists_load_128_bits_and_spill_nothing(name, lists, dtype, target):
    plan = plan_for(*TARGETS[target][1:], *list_call(name, dtype))
    assert plan.origin == f"amd/{target}" and [launch.variant.name for launch in plan.launches].count("lists") == 1
    variant = plan.launches[0].variant
    compiled = build(variant, target)
    assembly, chunk = compiled.asm["amdgcn"], variant.parameters[-1].value
    assert assembly.count("global_load_dwordx4") == lists * chunk * dtype.itemsize // (16 * 64 * variant.warps)
    assert re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly) == ["0"] * 3
    assert name == "adam" or (compiled.metadata.shared == 0 and "s_barrier" not in assembly)


def test_amds_kernels_never_assume_that_a_tensor_is_within_2_gib():
    """Such a kernel would use buffer loads with 32-bit offsets, and a cache hit could give it a larger tensor."""
    x = torch.empty(1 << 20, device=DEVICE)
    compiled = build(*variants_for("gfx942", aten.add.Tensor, x, x), "gfx942")
    assert "pointer_range" not in compiled.asm["ttir"] and "global_load" in compiled.asm["amdgcn"]
    assert not re.search("buffer_(load|store)", compiled.asm["amdgcn"])
    huge = torch.empty((), device=DEVICE).expand(2, 1 << 31)
    assert variants_for("gfx942", aten.sum.dim_IntList, huge, [1])[0].parameters[-1].value is True


def test_a_backend_says_where_its_math_functions_are(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_private.backends["nvidia"].compiler, "get_module_map", lambda _: {})
    [variant], target = variants_for("sm_90", aten.erfc.default, torch.empty(3, device=DEVICE)), TARGETS["sm_90"][0]
    with pytest.raises(CompileError):
        compile_variant(variant, target)
    assert "__nv_erfcf" in compile_variant(variant, target, ("absent", "cuda", "hip")).asm["ttir"]


@pytest.mark.parametrize("index", [0, 1, 2])
def test_large_pointwise_calls_move_sixteen_bytes_at_a_time(index):
    [variant] = variants_for("sm_90", *large_calls()[index])
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", build(variant, "sm_90").asm["ptx"])
    assert accesses and all(".v4.b32" in access for access in accesses)


@pytest.mark.parametrize("capability, kilobytes", [(86, 99), (100, 227)])
def test_the_gradients_of_wide_capped_heads_fit_in_shared_memory(capability, kilobytes, monkeypatch):
    monkeypatch.setitem(TARGETS, "this", nvidia(capability, kilobytes))
    q, saved = torch.empty(2, 8, 1024, 256, dtype=torch.bfloat16), torch.empty(2, 2, 8, 1024)
    arguments = q, q, saved, False, q, q, q, None, None, None, 0.1, 50.0, False, None, -torch.inf
    for variant in variants_for("this", own.attention_backward.default, *arguments):
        build(variant, "this")


def test_no_product_waits_for_each_matrix_instruction_in_turn():
    """ptxas falls back to that silently, at two thirds of the speed."""
    x, weight, bias = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((8192, 2048), (2048, 2048), 2048))
    calls = (
        (aten.addmm.default, bias, x, weight.t()),
        (aten.mm.default, x, weight),
        (aten.mm.default, x[:, :256].t(), x),
    )
    for overload, *operands in calls:
        variant, *_ = variants_for("sm_90", overload, *(operand.to(DEVICE) for operand in operands))
        code = build(variant, "sm_90").asm["sass"]
        assert 0 < code.count("WARPGROUP.ARRIVE") < code.count("HGMMA")


@pytest.mark.parametrize(
    "old, new",
    [(r"\.param \.u32", ".param .u64"), (r",\s*\.param [^,]*?\)\s*\.reqntid", ")\n.reqntid"), ("reqntid", "maxntid")],
)
def test_another_abi_is_noticed(old, new):
    [variant] = variants_for("sm_90", *large_calls()[1])
    compiled = build(variant, "sm_90")
    compiled.asm["ptx"] = re.sub(old, new, compiled.asm["ptx"], count=1)
    with pytest.raises(cuda.AbiMismatch):
        cuda.verified_abi(variant, compiled)


def test_a_shift_that_spills_into_the_next_index_is_noticed():
    """From a reduction that Triton 3.6 built. The upper half should have been %r6 << 3, and has %r2 >> 1 mixed in."""
    ptx = """
        mul.wide.u32 %rd7, %r2, 2147483648;
        cvt.u64.u32 %rd8, %r6;
        shl.b64 %rd9, %rd8, 35;
        or.b64 %rd10, %rd7, %rd9;
        mov.b64 {_, %r8}, %rd10;
    """
    assert cuda.is_miscompiled(ptx) and not cuda.is_miscompiled(ptx.replace("mul.wide.u32 %rd7, %r2, 2147483648", ""))


@pytest.mark.gpu
def test_a_kernel_with_another_abi_goes_through_tritons_launcher(monkeypatch):
    def mismatch(variant, compiled):
        raise cuda.AbiMismatch("of a test")

    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    monkeypatch.setenv("TRITOPS_LAUNCH", "driver")
    x = torch.ones(3, 2, dtype=torch.int16, device=DEVICE)
    with tritops.enabled("fmax", backend="nvidia", rehearse=True):
        torch.fmax(x, x)  # The launcher passes its probe.
        monkeypatch.setattr(cuda, "verified_abi", mismatch)
        with pytest.warns(tritops.TritopsWarning, match="through Triton's launcher"):
            assert torch.fmax(x, x.new_full((2,), 7, dtype=torch.int8)).tolist() == [[7, 7]] * 3
