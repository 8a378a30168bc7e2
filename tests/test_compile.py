"""Every kernel and formula compiles for NVIDIA and AMD, which takes no GPU and catches what the interpreter accepts."""

import gc
import inspect
import re

import pytest
import torch
from support import DEVICE
from test_opinfo import COVERS, ENTRIES, exercise, samples_of
from torch.utils._python_dispatch import TorchDispatchMode

import tritops
from tritops.backends.nvidia import H100
from tritops.runtime import cuda, signature
from tritops.runtime.device import Device
from tritops.runtime.planning import Target
from tritops.runtime.platform import Interpreter
from tritops.runtime.registry import OPS
from tritops.runtime.triton_private import GPUTarget, JITFunction, compile_variant
from tritops.runtime.variants import Const

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), H100),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Device(cores=304, lanes=64, max_warps=16, shared_bytes=64 << 10)),
}
aten, own = torch.ops.aten, torch.ops.tritops


def variants_for(device, overload, *args, **kwargs):
    op = OPS[overload.name()]
    given = [kwargs.get(argument.name, argument.default_value) for argument in op.schema.arguments[len(args) :]]
    words = signature.encode(op, [*args, *given], DEVICE).words
    return [launch.variant for launch in Target(Interpreter(lambda _: device), True).plan(op, words).launches]


def build(variant, target):
    architecture, device = TARGETS[target]
    compiled = compile_variant(variant, architecture)
    assert compiled.metadata.shared <= device.shared_bytes
    if target == "sm_90":
        assert cuda.verified_abi(variant, compiled).threads == 32 * variant.warps
    return compiled


class Planning(TorchDispatchMode):
    """Keeps one variant for each combination of kernel, formulas and named options."""

    def __init__(self, names, device):
        super().__init__()
        self.names, self.device, self.variants = names, device, {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if overload.name() in OPS and OPS[overload.name()].name in self.names:
            for variant in variants_for(self.device, overload, *args, **(kwargs or {})):
                values = [leaf.value for _, leaf in variant.leaves() if isinstance(leaf, Const)]
                code = [value for value in values if isinstance(value, JITFunction | str)]
                self.variants.setdefault((variant.kernel, *code), variant)
        return overload(*args, **(kwargs or {}))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ENTRIES)
def test_the_kernels_of_each_table_entry(name, target):
    entry = ENTRIES[name]
    dtypes = [
        dtype for dtype in (torch.bfloat16, torch.float32, torch.int32) if dtype in entry.supported_dtypes(DEVICE)
    ]
    with Planning(COVERS[entry.name], TARGETS[target][1]) as planning:
        for sample in samples_of(entry, dtypes[0], full=False) if dtypes else ():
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
        (aten.cudnn_batch_norm.default, image, channel, channel, None, None, True, 0.1, 1e-5),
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
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel(target):
    compiled = set()
    for call in large_calls():
        variants = variants_for(TARGETS[target][1], *call)
        assert variants, call[0]
        for variant in variants:
            build(variant, target)
            compiled.add(variant.kernel)
    functions = [found for found in gc.get_objects() if type(found) is JITFunction]
    kernels = {
        function
        for function in functions
        if function.__module__.startswith("tritops") and "@kernel" in inspect.getsource(function.fn)
    }
    assert compiled == kernels


@pytest.mark.parametrize("index", [0, 1, 2])
def test_large_pointwise_calls_move_sixteen_bytes_at_a_time(index):
    [variant] = variants_for(H100, *large_calls()[index])
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", build(variant, "sm_90").asm["ptx"])
    assert accesses and all(".v4.b32" in access for access in accesses)


@pytest.mark.parametrize(
    "old, new",
    [(r"\.param \.u32", ".param .u64"), (r",\s*\.param [^,]*?\)\s*\.reqntid", ")\n.reqntid"), ("reqntid", "maxntid")],
)
def test_another_abi_is_noticed(old, new):
    [variant] = variants_for(H100, *large_calls()[1])
    compiled = build(variant, "sm_90")
    compiled.asm["ptx"] = re.sub(old, new, compiled.asm["ptx"], count=1)
    with pytest.raises(cuda.AbiMismatch):
        cuda.verified_abi(variant, compiled)


@pytest.mark.gpu
def test_a_kernel_with_another_abi_goes_through_tritons_launcher(monkeypatch):
    def mismatch(variant, compiled):
        raise cuda.AbiMismatch("of a test")

    monkeypatch.setattr(cuda, "verified_abi", mismatch)
    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    x = torch.ones(3, 2, dtype=torch.int16, device=DEVICE)
    with (
        pytest.warns(tritops.TritopsWarning, match="from Python"),
        tritops.enabled("fmax", backend="nvidia", rehearse=True),
    ):
        assert torch.fmax(x, x.new_full((2,), 7, dtype=torch.int8)).tolist() == [[7, 7]] * 3
