"""Every import of Triton's private API. tests/runtime/test_private_api.py says which one a release has moved."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import importlib
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from tritops.runtime.process.triton_release import RELEASE  # First, since an old one lacks names that follow.

# isort: split
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, code_generator, make_backend
from triton.language import dtype
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock_interpreter
from triton.runtime.jit import JITFunction

from tritops.runtime.compilation.sources import source_lines
from tritops.runtime.compilation.variants import Const, Parameter, Variant, Word, like
from tritops.runtime.errors import CompileError
from tritops.runtime.process.locks import fork_safe_lock

__all__ = ["CompiledKernel", "GPUTarget", "JITFunction", "dtype", "stock_interpreter"]

MAX_THREADS = 4  # A plan seldom has more kernels, and Triton's front end holds the GIL.

# The interpreter swaps out `triton.language` while it runs, so it excludes itself and the compiler.
language_lock = fork_safe_lock()


@contextlib.contextmanager
def reading_sources_quickly() -> Iterator[None]:
    """Triton reads the source of each function that it decorates, through its own name for the module `inspect`."""
    jit: Any = importlib.import_module("triton.runtime.jit")
    jit.inspect = types.SimpleNamespace(**vars(inspect) | {"getsourcelines": source_lines})
    try:
        yield
    finally:
        jit.inspect = inspect


class Specialisation(Protocol):
    """What Triton gives the function that names a compiled kernel."""

    constants: Mapping[str, JITFunction]


def backend_names() -> set[str]:
    """The vendors that this build of Triton compiles for. Asking its driver instead would start a C compiler."""
    return set(backends)


def cache_folder() -> str:
    return triton.knobs.cache.dir


def source_hash(kernel: JITFunction) -> str:
    """It covers the functions that the kernel calls."""
    with language_lock:
        return kernel.cache_key


def current_target() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def current_stream(index: int) -> int:
    return triton.runtime.driver.active.get_current_stream(index)


def device_properties(index: int) -> Mapping[str, int]:
    return triton.runtime.driver.active.utils.get_device_properties(index)


def load_function(compiled: CompiledKernel, index: int) -> int:
    """The driver's handle of a kernel. Asking `compiled` for it would also have a C compiler build its launcher."""
    load = triton.runtime.driver.active.utils.load_binary
    return load(compiled.name, compiled.kernel, compiled.metadata.shared, index)[1]


class Launcher(NamedTuple):
    """`function` takes the grid's three sizes, the stream, `fixed`, and then the kernel's arguments."""

    function: Callable[..., object]
    fixed: tuple[object, ...] = ()


def launcher(compiled: CompiledKernel) -> Launcher:
    """It loads the kernel on the current device. The three Nones are for the hooks of Triton's profiler."""
    compiled[1, 1, 1]  # Unlike `run`, this also loads it while another thread is doing so.
    return Launcher(compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))


def inner_launch(
    wrapper: Callable[..., object], arguments: tuple[object, ...]
) -> tuple[Callable[..., object], tuple[object, ...]] | None:
    """The C function that a launcher wraps, and what it passes that for these arguments. Skipping the wrapper halves a
    launch's cost. None if it does more than add its own settings, as when it computes with an argument or allocates."""
    if not inspect.isbuiltin(function := getattr(wrapper, "launch", None)):
        return None
    calls: list[tuple[object, ...]] = []
    try:
        vars(recorder := copy.copy(wrapper))["launch"] = lambda *passed: calls.append(passed)
        recorder(*arguments)
        (passed,) = calls
    except Exception:  # Each vendor's wrapper has errors of its own.
        return None
    known = set(map(id, (None, *arguments, *vars(wrapper).values())))
    added = [item for argument in passed if id(argument) not in known for item in _items(argument)]
    return (function, passed) if known.issuperset(map(id, added)) else None


def _items(argument: object) -> tuple[object, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


@functools.cache
def parse_type(name: str) -> tl.dtype:
    """The same object for the same name, since constants are told apart by identity."""
    if name.startswith("*"):
        return tl.pointer_type(parse_type(name[1:]))
    kinds = {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}
    kind = name.rstrip("0123456789")
    return tl.int1 if name == "u1" else getattr(tl, kinds[kind] + name.removeprefix(kind))


class _ConstantType(str):
    """A constant's entry in a signature, which remembers the constant for `_typed_constants`."""

    constant: Const

    def __new__(cls, constant: Const) -> _ConstantType:
        entry = super().__new__(cls, "constexpr")
        entry.constant = constant
        return entry


@contextlib.contextmanager
def _typed_constants() -> Iterator[None]:
    """A constant's type holds its value. Before 3.6 Triton gives those inside a tuple no value, or a neighbour's."""
    if RELEASE >= (3, 6):
        yield
        return
    stock = code_generator.str_to_ty

    def parse(entry: str | tuple[str, ...], *constant: object) -> tl.dtype:
        if isinstance(entry, tuple):
            return tl.tuple_type([parse(item, *constant) for item in entry], getattr(entry, "_fields", None))
        return tl.constexpr(entry.constant.value).type if isinstance(entry, _ConstantType) else stock(entry, *constant)

    try:
        code_generator.str_to_ty = parse
        yield
    finally:
        code_generator.str_to_ty = stock


def _nesting(value: object) -> object:
    if not isinstance(value, tl.tuple | tuple):
        return None
    fields = value.type.fields if isinstance(value, tl.tuple) else getattr(value, "_fields", None)
    return [*filter(None, fields or ())], [*map(_nesting, value)]


@contextlib.contextmanager
def _distinct_functions() -> Iterator[None]:
    """Triton compiles a function once for each name that it derives from the arguments. That name leaves out the fields
    of named tuples, and in 3.4 to 3.6 their nesting too. So `f(((), (a,)))` would silently run `f(((a,), ()))`.
    """
    generator, calling = code_generator.CodeGenerator, threading.local()
    stock_call, stock_name = generator.call_JitFunction, code_generator.mangle_fn

    def call(
        self: object,
        function: object,
        args: Sequence[object],
        kwargs: dict[str, object],
        *rest: object,
        **named: object,
    ) -> object:
        nesting = [*map(_nesting, args)], {name: _nesting(value) for name, value in kwargs.items()}
        calling.digest = hashlib.sha256(repr(nesting).encode()).hexdigest()[:12]
        return stock_call(self, function, args, kwargs, *rest, **named)

    def name(function: str, *rest: object) -> str:
        return stock_name(f"{function}_{getattr(calling, 'digest', '')}", *rest)

    try:
        generator.call_JitFunction, code_generator.mangle_fn = call, name
        yield
    finally:
        generator.call_JitFunction, code_generator.mangle_fn = stock_call, stock_name


@contextlib.contextmanager
def _mended_front_end() -> Iterator[None]:
    with language_lock, _typed_constants(), _distinct_functions():
        yield


class _Source(ASTSource):
    def hash(self) -> str:
        """Triton's cache must not answer with a kernel that was compiled without `_distinct_functions`."""
        return f"{super().hash()}-distinct"


def _types(parameter: Parameter) -> str | tuple[object, ...]:
    if isinstance(parameter, tuple):
        return like(parameter, map(_types, parameter))
    return _ConstantType(parameter) if isinstance(parameter, Const) else parameter.type


def _source(variant: Variant) -> ASTSource:
    """Only the variant's own hints specialise the code. So AMD's for tensors within 2 GiB, which no signature
    records, never applies."""
    leaves = list(variant.leaves())
    return _Source(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, _types(variant.parameters))),
        {path: leaf.value for path, leaf in leaves if isinstance(leaf, Const)},
        {
            path: [["tt.divisibility", leaf.divisor]]
            for path, leaf in leaves
            if isinstance(leaf, Word) and leaf.divisor > 1
        },
    )


_OPTIONS = {
    "enable_fp_fusion": True,  # As PyTorch's kernels are built. Triton's default is due to change.
    "debug": True,  # Keeps `tl.device_assert`, which stops at a bad index as PyTorch's kernels do...
    "sanitize_overflow": False,  # ...without the checks on integer arithmetic that it would bring.
}


@contextlib.contextmanager
def _math_from(folders: Sequence[str]) -> Iterator[None]:
    """Not every vendor's compiler replaces the generic libdevice, whose functions are empty, by its own."""
    functions = {}
    for folder in reversed(folders):
        with contextlib.suppress(ImportError):
            functions = vars(importlib.import_module(f"triton.language.extra.{folder}.libdevice"))
    shared = {name: value for name, value in functions.items() if name in vars(libdevice) and name[0] != "_"}
    generic = dict(vars(libdevice))
    vars(libdevice).update(shared)
    try:
        yield
    finally:
        vars(libdevice).update(generic)


def _compile(variant: Variant, target: GPUTarget, warps: int) -> CompiledKernel:
    options = {"num_warps": warps, "num_stages": variant.stages, **_OPTIONS}
    options["enable_reflect_ftz"] = hasattr(variant.body, "flushes")  # PyTorch keeps subnormal numbers.
    try:
        return triton.compile(_source(variant), target=target, options=options)
    except Exception as error:  # Each vendor's compiler has errors of its own.
        raise CompileError(f"{variant.name} does not compile: {type(error).__name__}: {error}") from error


def compile_variant(
    variant: Variant, target: GPUTarget, math: Sequence[str] = (), warps: int | None = None
) -> CompiledKernel:
    """Compile for any target, present or not."""
    with _mended_front_end(), _math_from(math):
        return _compile(variant, target, warps or variant.warps)


def compile_variants(
    warps: Mapping[Variant, int],
    target: GPUTarget,
    math: Sequence[str],
    guard: Callable[[], contextlib.AbstractContextManager[object]],
) -> list[CompiledKernel]:
    """One thread each, inside `guard`. LLVM and the assembler, which take most of the time, run without the GIL."""

    def guarded(variant: Variant) -> CompiledKernel:
        with guard():
            return _compile(variant, target, warps[variant])

    with _mended_front_end(), _math_from(math):
        if len(warps) > 1:
            for variant in warps:
                _source(variant).hash()  # Hashing takes a lock in each function that it reaches, in no fixed order.
            with contextlib.suppress(RuntimeError), ThreadPoolExecutor(MAX_THREADS) as threads:  # At exit none starts.
                return list(threads.map(guarded, warps))
        return list(map(guarded, warps))


def hash_compiler() -> None:
    """A process's first compilation spends up to seconds on this. Those that it forks afterwards are spared."""
    (triton.runtime.cache if RELEASE >= (3, 5) else triton.compiler.compiler).triton_key()


def written_at(compiled: CompiledKernel) -> float:
    """When a kernel entered Triton's cache, or 0 if that is not known."""
    if RELEASE >= (3, 5):
        files = getattr(compiled, "metadata_group", {})
    else:
        files = triton.runtime.cache.get_cache_manager(compiled.hash).get_group(f"{compiled.src.name}.json") or {}
    try:
        return max(map(os.path.getmtime, files.values()), default=0)
    except FileNotFoundError:
        return 0


def _ir(variant: Variant, inline: bool) -> str:
    target = GPUTarget("cuda", 90, 32) if "nvidia" in backends else current_target()
    backend, context, stages = make_backend(target), ir.context(), dict[str, Callable[..., ir.module]]()
    options = backend.parse_options(_OPTIONS)
    ir.load_dialects(context)
    backend.load_dialects(context)
    tools = backend.get_codegen_implementation(options), backend.get_module_map(), context
    with _mended_front_end():
        module = _source(variant).make_ir(*[target] * (RELEASE >= (3, 5)), options, *tools)
    if not inline:
        return str(module)
    backend.add_stages(stages, options, _source(variant).language)
    return stages["ttir"](module, {}).str_nodebug()


def front_end(variant: Variant) -> str:
    """The kernel in Triton's own IR, which is the same for every target and takes a fraction of the time."""
    return _ir(variant, inline=False)


def inlined_ir(variant: Variant) -> str:
    """As `front_end`, in one function and without names or lines. It is all that the later stages get."""
    return _ir(variant, inline=True)
