"""Each private name of PyTorch and Triton that the library uses, so that a release that moves one fails by name."""

import functools
import importlib

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.runtime.compilation.variants import const, variant_of, word
from tritops.runtime.execution import interpreter

NAMES = {
    "torch": """
        _C._jit_get_schemas_for_operator _C._dispatch_has_kernel _C._dispatch_has_kernel_for_dispatch_key
        _C._dispatch_has_computed_kernel_for_dispatch_key _C._get_fp32_precision_getter _C._GLIBCXX_USE_CXX11_ABI
        _C.ScriptList _C._SetExcludeDispatchKeyGuard UntypedStorage._cdata Tensor._neg_view Tensor._version
        _C._DisableTorchDispatch Tensor._make_wrapper_subclass _C._are_functorch_transforms_active
        _C._any_requires_grad _C._AutoDispatchBelowAutograd _library.utils.RegistrationHandle
        nn.modules.module._has_any_global_hook nn.Module._wrapped_call_impl utils._device.DeviceContext
        _C._is_torch_function_mode_enabled overrides._get_current_function_mode_stack
        ops.aten._has_compatible_shallow_copy_type ops.aten.neg.default._schema ops.aten.neg.default._op
        ops.aten._to_copy ops.aten._unsafe_view ops.aten._log_softmax ops.aten._log_softmax_backward_data
        _C._ExcludeDispatchKeyGuard _C._len_torch_dispatch_stack _C._functorch.is_legacy_batchedtensor _sync
        _is_functional_tensor nn.Module._call_impl Tensor._backward_hooks autograd.Variable._execution_engine
        _C._FunctionBase.maybe_clear_saved_tensors _C._construct_storage_from_data_pointer
        _C._dynamo.guards.TensorGuards.check utils._pytree.SUPPORTED_NODES
        _C._dynamo.eval_frame.set_code_exec_strategy _C._dynamo.eval_frame._FrameExecStrategy
        Tensor._python_dispatch Tensor._is_zerotensor amp.GradScaler._check_inf_per_device
        amp.GradScaler._check_scale_growth_tracker amp.GradScaler._found_inf_per_device amp.grad_scaler.OptState
        _C._dispatch_library _C._get_schema _C._get_cudnn_enabled _C._current_graph_task_id _C._is_fwd_grad_enabled
        Generator._cdata Tensor._cdata amp.GradScaler._unscale_grads_
        _C._autograd._top_saved_tensors_default_hooks ops.aten.neg.default._dispatch_cache
        _C._autograd._prepare_profiler _C._autograd._enable_profiler _C._autograd._disable_profiler
        _C._autograd._enable_record_function _C._autograd._ProfilerResult.experimental_event_tree
        _C._autograd._KinetoEvent.linked_correlation_id _C._autograd._KinetoEvent.is_user_annotation
        _C._profiler.RecordScope.FUNCTION _C._profiler._RecordFunctionFast autograd.profiler.profile.config
        autograd.profiler._prepare_profiler autograd.profiler._enable_profiler
        nn.modules.module._global_forward_hooks nn.modules.module._global_forward_pre_hooks
    """,
    "torch.fx.experimental.proxy_tensor": """
        PythonKeyTracer ProxyTorchDispatchMode decompose disable_proxy_modes_tracing get_proxy_slot track_tensor_tree
    """,
    "torch.fx.experimental.symbolic_shapes": "ShapeEnv.create_symbol ShapeEnv.create_symintnode DimDynamic.DYNAMIC",
    "torch._subclasses.fake_tensor": "FakeTensorMode.avoid_device_init",
    "triton.runtime.interpreter": """
        TensorHandle _get_np_dtype _patch_lang interpreter_builder.options ReduceOps.generic_reduce
        ScanOps.cumsum ScanOps.generic_scan InterpreterBuilder.binary_op InterpreterBuilder.cast_impl
        InterpreterBuilder.create_fp_to_fp
    """,
    "triton": """
        compiler.ASTSource.make_ir compiler.make_backend runtime.jit.JITFunction.cache_key backends.backends
        backends.compiler.GPUTarget _C.libtriton.ir.load_dialects compiler.code_generator.str_to_ty
        compiler.code_generator.mangle_fn compiler.code_generator.CodeGenerator.call_JitFunction runtime.jit.inspect
    """,
}


@pytest.mark.parametrize("module, name", [(module, name) for module, names in NAMES.items() for name in names.split()])
def test_a_private_name_exists(module, name):
    assert functools.reduce(getattr, name.split("."), importlib.import_module(module)) is not None


def interpret(kernel, source, target, divisor=1):
    types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}
    parameters = word(types[source.dtype], divisor), word(types[target.dtype], 1), const(source.numel())
    interpreter.run(
        variant_of(const(kernel), parameters, 1, 1), 1, (source.data_ptr(), target.data_ptr(), source.numel())
    )
    return target


@triton.jit
def cast(source, target, COUNT: tl.constexpr):
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


@triton.jit
def half_tanh(source, target, COUNT: tl.constexpr):
    tl.store(target, libdevice.tanh(tl.load(source)))


def test_the_interpreter_converts_bf16_as_pytorch_does():
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(torch.bfloat16)
    for source, dtype in [
        (every, torch.float32),
        (torch.randn(1 << 16), torch.bfloat16),
        (torch.arange(1024), torch.bfloat16),
    ]:
        result = interpret(cast, source, torch.empty_like(source, dtype=dtype))
        torch.testing.assert_close(result, source.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_interpreter_is_as_strict_as_the_compiler_and_cleans_up():
    load, x = tl.load, torch.ones(8, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="does not compile"):
        interpret(half_tanh, x, x)
    with pytest.raises(AssertionError, match="multiple of 16"):
        interpret(cast, x[1:5], x, divisor=16)
    assert tl.load is load
