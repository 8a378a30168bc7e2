"""Every use of PyTorch's private API. tests/runtime/test_private_api.py says which one a release has moved."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch
from torch._library.utils import RegistrationHandle
from torch.amp.grad_scaler import OptState
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

_C: Any = torch._C
# The dispatcher's own objects, for which torch has no usable type.
KeySet: TypeAlias = Any
SavedKernel: TypeAlias = Any
Answer = TypeVar("Answer")
Function = TypeVar("Function", bound=Callable[..., Any])

# What PyTorch's own functions become on their way to a `__torch_dispatch__`.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
LOG_SOFTMAX = torch.ops.aten._log_softmax.default
LOG_SOFTMAX_BACKWARD = torch.ops.aten._log_softmax_backward_data.default

# PyTorch's own kernels call these with a number that is wrapped on the device, which it cannot pass to Python.
WRAPPED_ON_DEVICE = ("aten::pow.Tensor_Tensor_out",)


def qualified_name(schema: torch.FunctionSchema) -> str:
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


@functools.cache
def schemas(name: str) -> list[torch.FunctionSchema]:
    """An operator's overloads in the dispatcher, without those that only TorchScript has."""
    found = _C._jit_get_schemas_for_operator(name if "::" in name else f"aten::{name}")
    return [schema for schema in found if _C._dispatch_has_kernel(qualified_name(schema))]


def schema_of(name: str) -> torch.FunctionSchema:
    operator, _, overload = name.partition(".")
    return _C._get_schema(operator, overload)


def schema_of_overload(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def is_leaf(schema: torch.FunctionSchema) -> bool:
    """Whether autograd treats the overload as one step, rather than differentiating the ops that it calls."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, qualified_name(schema))
    return not has("CompositeImplicitAutograd") or has("CPU") or has("Autograd")


def current_kernel(name: str, key: str) -> SavedKernel:
    """The kernel that serves an overload now, or None: PyTorch lacks a few on the CPU."""
    return torch.library.get_kernel(name, key) if _C._dispatch_has_computed_kernel_for_dispatch_key(name, key) else None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are what its memory holds, but for lazy bits, and it has that memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor._python_dispatch or tensor._is_zerotensor() or getattr(tensor, "has_names", bool)():  # type: ignore[attr-defined]
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor._is_zerotensor()


def is_its_memory(tensor: torch.Tensor) -> bool:
    """Whether a copy of its bytes has its values."""
    return has_memory(tensor) and not (tensor._python_dispatch or tensor.is_conj() or tensor.is_neg())  # type: ignore[attr-defined]


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def with_lazy_bits_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.conj() if model.is_conj() else tensor
    return tensor._neg_view() if model.is_neg() else tensor


version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def counting_versions() -> AbstractContextManager[None]:
    """Inside a dispatch mode, have in-place ops advance version counters again."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


@functools.cache
def opinfo_entries() -> list[Any]:
    """PyTorch's tables of samples, which take seconds to import."""
    from torch.testing._internal import common_methods_invocations as tables

    kinds = "unary", "binary", "pointwise", "reduce", "other"
    return [*tables.op_db, *(entry for kind in kinds for entry in getattr(tables, f"foreach_{kind}_op_db"))]


def allows_tf32(kind: str) -> bool:
    return _C._get_fp32_precision_getter("cuda", kind) == "tf32"


def cudnn_is_enabled() -> bool:
    return _C._get_cudnn_enabled()


def boxed_list(tensors: list[torch.Tensor]) -> Any:
    """A list in the dispatcher's own form, which an op takes without converting each member again."""
    return _C.ScriptList(tensors)


def impl_address(x: torch.Tensor) -> int:
    """Of its `c10::TensorImpl`."""
    return x._cdata


def generator_address(generator: torch.Generator) -> int:
    """Of its `c10::GeneratorImpl`."""
    return generator._cdata  # type: ignore[attr-defined]


def cxx11_abi() -> bool:
    return _C._GLIBCXX_USE_CXX11_ABI


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing a function that the dispatcher calls, and all that it calls in turn."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


def outside_compiler(function: Function) -> Function:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""
    hide_from_compiler(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_memory(
    kind: Any,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """An instance of a tensor subclass that answers every op in its `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset or None, dtype=dtype, device=device)


@functools.cache
def intercept(name: str, function: Callable[..., Any]) -> torch.library.Library:
    """Offer `function` each call of an ATen overload that may involve such an instance. It declines with None.

    It comes before autocast, autograd and a composite op's parts. Calls with only plain tensors pay nothing.
    """
    key = "PythonTLSSnapshot"
    stock, library = torch.library.get_kernel(f"aten::{name}", key), torch.library.Library("aten", "IMPL")

    def kernel(keys: KeySet, *args: object, **kwargs: object) -> Any:
        result = function(*args, **kwargs)
        return stock.call_boxed(keys, *args, **kwargs) if result is None else result

    hide_from_compiler(kernel)
    library.impl(name, kernel, key, with_keyset=True)
    return library


def before_data_is_taken(function: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Have `x.data = y` call `function(x, y)` first if `y` may be such an instance, which otherwise gets no say."""
    intercept("_has_compatible_shallow_copy_type", function)


def is_transforming() -> bool:
    """Whether the program is being compiled or traced, or runs under torch.func or forward-mode autograd."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_recorded(arguments: Sequence[object]) -> bool:
    """Whether autograd, in either mode, may have to follow a call."""
    return (
        torch.is_grad_enabled() and _C._any_requires_grad(*arguments)
    ) or torch.autograd.forward_ad._current_level >= 0


def apply(function: Any, arguments: Sequence[object]) -> Any:
    """An autograd function's `apply`, without the Python around it that only torch.func needs."""
    quick: Any = super(torch.autograd.Function, function)
    return (function if _C._are_functorch_transforms_active() else quick).apply(*arguments)


def below_autograd(op: Callable[..., Any], arguments: Sequence[object]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op(*arguments)


@functools.cache
def positional(name: str) -> Callable[..., Any]:
    """An overload that takes all its arguments by position."""
    namespace, _, overload = name.partition("::")
    packet, _, form = overload.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), form or "default")
    call, names = op._op, [argument.name for argument in op._schema.arguments if argument.kwarg_only]
    return (lambda *args: call(*args[: -len(names)], **dict(zip(names, args[-len(names) :])))) if names else call


_SKIPPED = "Autocast", "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
_ABOVE_TRACES = functools.reduce(
    operator.or_,
    (_C.DispatchKeySet(key) for name, key in _C.DispatchKey.__members__.items() if name.startswith(_SKIPPED)),
)


def as_traced() -> AbstractContextManager[None]:
    """Ops run with no autocast, whose casts a trace holds, and unseen by autograd, even if they are views."""
    return _C._ExcludeDispatchKeyGuard(_ABOVE_TRACES)


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """It says whether its arguments are distinct tensors with the classes, dispatch keys, dtypes, devices, shapes,
    strides and `requires_grad` of these, which it does not hold."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    is_nested = operator.attrgetter("is_nested")

    def check(*given: object) -> bool:
        try:
            return not any(map(is_nested, given)) and guards.check(*given)  # A nested one would abort the process.
        except AttributeError:
            return False

    return check


def unflattener(spec: Any) -> Callable[[Iterator[Any]], Any]:
    """`tree_unflatten` for one `TreeSpec`, in a fifth of the time."""
    if spec.is_leaf():
        return next
    children = [*map(unflattener, spec.children() if hasattr(spec, "children") else spec.children_specs)]
    unflatten, context = pytree.SUPPORTED_NODES[spec.type].unflatten_fn, spec.context
    return lambda leaves: unflatten([child(leaves) for child in children], context)


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view of it that does not keep its memory from being freed."""
    size = max(tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize, 0)
    plugin = getattr(sys.modules.get(f"torch_{tensor.device.type}"), "_C", None)  # Ascend has a storage of its own.
    construct = getattr(plugin, "_construct_storage_from_data_pointer", _C._construct_storage_from_data_pointer)
    storage = construct(tensor.data_ptr(), tensor.device, size)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def end_broken_capture(device: torch.device, pool: object) -> None:
    """Stop allocating from its pool and let go of that, unless this release of PyTorch has stopped by itself."""
    with contextlib.suppress(AttributeError, RuntimeError):
        for step in "endAllocateToPool", "releasePool":
            getattr(_C, f"_{device.type}_{step}")(device.index, pool)


def kernel_flags() -> tuple[object, ...]:
    """The global settings by which PyTorch chooses among its kernels."""
    return (
        *map(allows_tf32, ("matmul", "conv")),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_deterministic(),
        _C._get_cudnn_benchmark(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_blas_preferred_backend(),
    )


def without_function_modes() -> AbstractContextManager[None]:
    return _C.DisableTorchFunction()


def default_device() -> torch.device | None:
    return torch.get_default_device() if _C._is_torch_function_mode_enabled() else None


def ops_are_intercepted() -> bool:
    """Whether a TorchDispatchMode is on."""
    return _C._len_torch_dispatch_stack() > 0


def is_batched(grad: torch.Tensor) -> bool:
    """As the gradients are under `is_grads_batched`."""
    return _C._functorch.is_legacy_batchedtensor(grad) or _C._are_functorch_transforms_active()


def graph_nodes(outputs: Sequence[torch.Tensor]) -> list[Any]:
    """The nodes of their backward pass. One that gives a leaf its gradient has that leaf as its `variable`."""
    nodes: dict[Any, None] = {}
    waiting = [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [each for each, _ in node.next_functions]
    return list(nodes)


def is_written_in_python(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_a_users_function(node: Any) -> bool:
    return is_written_in_python(node) and not node._forward_cls.forward.__module__.startswith("tritops.")


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def synchronise_views(tensors: Iterable[object]) -> None:
    """Under functionalization, bring them up to date with the writes to their memory."""
    for x in tensors:
        if isinstance(x, torch.Tensor) and torch._is_functional_tensor(x):
            torch._sync(x)


MODULE_CALL = torch.nn.Module._call_impl.__code__


@contextlib.contextmanager
def before_module_calls(function: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Have `function` see each module before its hooks and its `forward` are looked up."""
    kind: Any = torch.nn.Module
    stock = kind._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function(module)
        return stock(module, *args, **kwargs)

    kind._call_impl = call
    try:
        yield
    finally:
        kind._call_impl = stock


def is_observed(module: torch.nn.Module) -> bool:
    """Whether a hook, its own or a global one, or a wrapper sees the module's calls."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if hooks or torch.nn.modules.module._has_any_global_hook():
        return True
    return "forward" in module.__dict__ or type(module).__call__ is not torch.nn.Module._wrapped_call_impl


def has_forward_hooks(module: torch.nn.Module | None) -> bool:
    """Of its own. None asks for those that see every module."""
    if module is None:
        return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    """By its own `compile`, or by being what `torch.compile` returns."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def functions_are_intercepted() -> bool:
    """Whether a TorchFunctionMode is on, other than the one that sets the default device."""
    return _C._is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack()
    )


_PYTHON_KERNEL = "tritops in Python"


def register_kernel(name: str, key: str, function: Callable[..., Any]) -> Callable[[], None]:
    """Have the dispatcher call `function` with its keys and the arguments, and return the function that undoes that.

    `torch.library.Library` would also claim the overload, so that another library's `impl` for it raised.
    """
    namespace, _, overload = name.partition("::")
    library = _C._dispatch_library("IMPL", namespace, "", _PYTHON_KERNEL, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(overload, key, function, True)
    forget_dispatch(name)

    def unregister() -> None:
        library.reset()
        forget_dispatch(name)

    return unregister


def forget_dispatch(name: str) -> None:
    """torch.compile's dispatcher remembers which key has an overload's kernel, and crashes on one that has gone."""
    namespace, _, overload = name.partition("::")
    packet, _, form = overload.partition(".")
    found: Any = torch.ops
    for part in (namespace, packet, form or "default"):
        if (found := vars(found).get(part)) is None:  # Nothing has used it from Python.
            return
    found._dispatch_cache.clear()


def is_our_python_kernel(kernel: SavedKernel) -> bool:
    return _PYTHON_KERNEL in repr(kernel)


def is_invalidated(kernel: SavedKernel, error: RuntimeError) -> bool:
    """Whether a saved kernel refused a call because it has been removed from the dispatcher since."""
    _, refused, origin = str(error).partition("\n")[0].partition("SafeKernelFunction has been invalidated ")
    return bool(refused) and origin in repr(kernel)


def saves_through_hooks() -> bool:
    """Whether hooks see the tensors that autograd saves, as in a checkpointed block and in its recomputation."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def checkpoint_pass() -> tuple[Any, object | None] | None:
    """Within a non-reentrant checkpoint, an object that stands for it, and one for the recomputation if this is one."""
    if (hooks := _C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return None
    if getattr(pack := inspect.unwrap(hooks[0]), "__module__", None) != checkpoint.__name__:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return cells["target_frame_ref"].cell_contents(), pack


def as_in_forward(caller: object, answer: Answer) -> Answer:
    """`answer`, except that an activation checkpoint's recomputation gets the answers of its forward pass, in order.

    It must save the same tensors again, although a mode, a hook or a replacement may have come or gone since.
    """
    if (found := checkpoint_pass()) is None:
        return answer
    checkpoint, recomputation = found
    answers = vars(checkpoint).setdefault("tritops_answers", {}).setdefault(id(caller), [])
    if recomputation is None:
        answers.append(answer)
        return answer
    return next(vars(recomputation).setdefault("tritops_answers", {}).setdefault(id(caller), iter(answers)), answer)


def a_checkpoint_awaits_backward() -> bool:
    """Of either kind, or another library's that is named alike. This searches the heap, in a tenth of a second."""
    nodes = torch.autograd.function.BackwardCFunction.__subclasses__()
    kinds = checkpoint._CheckpointFrame, *(kind for kind in nodes if "Checkpoint" in kind.__name__)
    for found in gc.get_referrers(*kinds):
        with contextlib.suppress(RuntimeError):  # A node raises once its backward pass has run.
            if type(found) in kinds and (type(found) is kinds[0] or found._raw_saved_tensors is not None):
                return True
    return False


def is_inside_autograd() -> bool:
    """Whether this is a backward pass, or the forward of an `autograd.Function`, which turns forward gradients off."""
    return _C._current_graph_task_id() >= 0 or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def on_destroy(library: torch.library.Library, undo: Callable[[], None]) -> None:
    """Have `undo` called when the library's own registrations end."""
    library._registration_handles.append(RegistrationHandle(undo))


def keys(name: str) -> KeySet:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, name))


def only_autograd_is_above(present: KeySet, backend: KeySet) -> bool:
    """Whether a call that has reached autograd meets no mode, subclass, transform or forward gradient on its way."""
    rest = present & _C._dispatch_keyset_full_after(_C.DispatchKey.ADInplaceOrView)
    return (
        rest.remove(_C.DispatchKey.BackendSelect).highestPriorityTypeId() == backend.highestPriorityTypeId()
        and torch.autograd.forward_ad._current_level < 0
    )


_relayed = threading.local()


@functools.cache
def _relay() -> tuple[torch.library.Library, Any]:
    def run() -> None:
        _relayed.result = _relayed.call()

    library = torch.library.Library("prims", "FRAGMENT")
    library.define("_tritops_relay() -> ()")
    library.impl("_tritops_relay", run, "CompositeExplicitAutograd")
    return library, torch.ops.prims._tritops_relay.default


def with_numbers_as_tensors(call: Callable[[], Any]) -> Any:
    """Run `call` where the dispatcher wraps a Python number that is passed for a tensor, as in `x + 2`.

    An override receives wrapped numbers unwrapped, and only an op of the prims namespace turns wrapping back on.
    """
    _relayed.call = call
    try:
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            _relay()[1]()
        return _relayed.result
    finally:
        _relayed.call = _relayed.result = None


def pending_scale(scaler: Any, optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    """A GradScaler's scale, unless it has already unscaled or stepped this optimizer since its last update."""
    scale, _ = scaler._check_scale_growth_tracker("step")
    return scale if scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY else None


def record_step(scaler: Any, optimizer: torch.optim.Optimizer, found_inf: torch.Tensor) -> None:
    """Tell a GradScaler's next `update` that an optimizer has stepped, and whether it overflowed."""
    state = {"stage": OptState.STEPPED, "found_inf_per_device": {found_inf.device: found_inf}}
    scaler._per_optimizer_states[id(optimizer)].update(state)


def find_overflow(scaler: Any, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    """Non-zero if a gradient is not finite, checking them unless `unscale_` has."""
    if pending_scale(scaler, optimizer) is not None:
        scaler._check_inf_per_device(optimizer)
    first, *rest = scaler._found_inf_per_device(optimizer).values()
    return sum((found.to(first.device) for found in rest), first)
