"""Switching leaves no trace: beside torch.compile, signals, threads, forks and other libraries' overrides."""

import contextlib
import functools
import gc
import inspect
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch
import triton.language as tl

import tritops
from tests.support import BACKEND, DEVICE, on, run_python, tensor
from tritops.compat import flag_gems
from tritops.dispatch import custom_ops, python_route, selection, supervision, switch
from tritops.engines.elementwise import pointwise
from tritops.runtime.execution import interpreter
from tritops.runtime.process import signals

KEY = DEVICE.upper()
PROBED = ["abs", "neg", "sign"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]
_sizes = itertools.count(7001)
_ranks = itertools.count(7)  # A new size may be served without planning, and a new rank never is.


def serving():
    x = tensor([])
    tritops.reset_stats()
    x.abs(), x.neg(), x.sign()
    return sorted(tritops.stats())


def kernels():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in PROBED]


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


class Alarm(OSError):
    pass


def ring(number, frame):
    raise Alarm


def ring_without_arguments(number, frame):
    del number, frame
    raise Alarm


def ring_once(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    raise Alarm


def test_the_compilers_dispatcher_forgets_our_kernels(executor):
    """`_to_copy` has no kernel of its own at the device's key, so a remembered one would crash."""

    def convert():
        with torch._dispatch.python.enable_python_dispatcher():
            return tensor([1.5]).to(torch.int32).item()

    with on("_to_copy"):
        assert convert() == 1 and torch.ops.aten._to_copy.default._dispatch_cache
    assert not torch.ops.aten._to_copy.default._dispatch_cache and convert() == 1


def test_compiling_before_and_after_disable():
    x = tensor([1, 1, 1])
    tritops.enable(backend=BACKEND)
    first = torch.compile(lambda x: x + torch.tensor([1.0, 2, 3], device=DEVICE) * 2, backend="aot_eager")(x)
    tritops.disable()
    second = torch.compile(lambda x: x - torch.tensor([3.0, 2, 1], device=DEVICE) * 2, backend="aot_eager")(x)
    assert (first.tolist(), second.tolist()) == ([3, 5, 7], [-5, -3, -1])


@pytest.mark.parametrize(
    "handler, error",
    [
        *((handler, Alarm) for handler in (ring, ring_without_arguments, ring_once, functools.partial(ring))),
        (signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_a_signal_during_planning_reaches_the_program(handler, error, executor, monkeypatch):
    x = torch.ones([1] * next(_ranks), device=DEVICE)
    with on("neg"), handling(signal.SIGUSR1, handler):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(pointwise, "IterationSpace", lambda *_: signal.raise_signal(signal.SIGUSR1))
            x.neg()
        assert x.neg().sum() == -len(x)
    assert tritops.stats()["neg"] == tritops.OpStats(1)


def test_no_alarm_is_lost_wherever_it_lands(executor, request):
    gc.disable()  # Python itself drops an exception that lands in a collector's callback, and Hypothesis has one.
    request.addfinalizer(gc.enable)
    with on("exp"), handling(signal.SIGVTALRM, ring):
        for attempt in range(40):
            with pytest.raises(Alarm):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + attempt * 1e-4)
                for _ in range(100_000):
                    torch.empty(0, next(_sizes), device=DEVICE).exp()
    assert not tritops.stats()["exp"].handed_back


def test_work_that_a_signal_meets_is_finished_first():
    done = []

    def work():
        time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.02)
        done.append(True)

    with handling(signal.SIGUSR1, ring), pytest.raises(Alarm):
        signals.uninterrupted(work)
    assert done


@contextlib.contextmanager
def interrupted_at(step, files=(switch.__file__, signals.__file__, threading.__file__)):
    """Raise, as Ctrl-C would, at the main thread's `step`th call or return within these files."""
    steps = itertools.count()

    def profile(frame, event, argument):
        watched = frame.f_code.co_filename in files and event != "c_call"
        yields = frame.f_code.co_flags & inspect.CO_GENERATOR and event != "c_return"  # No handler runs in a yield.
        if watched and not yields and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_any_point_leaves_all_or_nothing(executor):
    setting, stock = switch.resolve(PROBED, None, BACKEND, True, False), kernels()

    def block():
        with switch.Block(lambda: switch.applied(setting)):
            pass

    for toggle, outcomes in (functools.partial(switch.apply, setting), [[], PROBED]), (block, [[]]):
        for step in itertools.count():
            finished = False
            with contextlib.suppress(KeyboardInterrupt), interrupted_at(step):
                toggle()
                finished = True
            assert serving() in outcomes and bool(serving()) == (switch.current() is not None)
            tritops.disable()
            assert kernels() == stock and signals.uninterrupted(threading.get_ident) != threading.get_ident()
            if finished:
                break
        assert step > 10  # Python's release decides how many there are.


def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(signals._thread, "start_new_thread", refuse)
    assert signals.uninterrupted(lambda: 7) == 7


def test_ctrl_c_in_the_interpreter_reaches_the_program_and_restores_the_language():
    def attributes():
        """Triton puts back an inherited one as the class's own, and Python makes `__annotations__` when it is read."""
        return {name: inspect.getattr_static(tl.tensor, name) for name in dir(tl.tensor) if name != "__annotations__"}

    x, stock = torch.ones(2), attributes()
    with tritops.enabled("neg", backend="interpreter"):
        x.neg()
        for step in itertools.count(0, 23):
            with contextlib.suppress(KeyboardInterrupt), interrupted_at(step, [interpreter.__file__]):
                x.neg()
                break
            assert attributes() == stock
    assert step > 500


@pytest.mark.parametrize("launcher", ["driver", "triton"])
def test_switching_inside_a_compiled_function(monkeypatch, launcher):
    monkeypatch.setenv("TRITOPS_LAUNCH", launcher)
    monkeypatch.setenv("TRITOPS_BACKEND", BACKEND)

    def blocks(x):
        with tritops.enabled("neg"):
            x = x.neg()
        with flag_gems.use_gems(include="abs"):
            x = x.abs()
        return x.sign()

    def switches(x):
        tritops.enable("neg")
        flag_gems.only_enable(["abs"])
        x = x.neg().abs()
        tritops.disable()
        return x.sign()

    for function in (blocks, switches) * 2:
        tritops.reset_stats()
        assert torch.compile(function, backend="aot_eager")(tensor([2])).item() == 1
        assert sorted(tritops.stats()) == ["abs", "neg"] and not serving()


def test_a_block_is_reused_and_nested():
    block = tritops.enabled("neg", backend=BACKEND)
    with block:
        with block, in_another_thread(block):
            pass
        assert serving() == ["neg"]
    assert not serving() and block(serving)() == ["neg"] and not serving()


@pytest.mark.parametrize("names", [True, torch.add])
def test_ops_are_named_by_strings(names):
    with pytest.raises(TypeError, match="named by strings"):
        tritops.enable(names, backend=BACKEND)


def test_a_supervised_program_cannot_switch_its_way_out(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITOPS_BACKEND", BACKEND)
    seen, start = [], switch.resolve("neg", None, None, False, False)

    def observer(call):
        seen.append(call.op.name)
        return call.serve()

    with supervision.supervised(start, PROBED, "sign", observer):
        assert serving() == ["neg"]
        tritops.enable()
        assert serving() == ["abs", "neg"]
        with tritops.enabled("abs"):
            assert serving() == ["abs"]
        flag_gems.enable(record=True, path=tmp_path / "log"), flag_gems.only_enable(["sign"])
        assert serving() == ["abs", "neg"] and len((tmp_path / "log").read_text().splitlines()) == 2
        tritops.disable()
        assert not serving()
        tritops.fused.silu_and_mul(tensor([1]), tensor([1]))
    assert seen == ["neg", "abs", "neg", "abs", "abs", "neg", "gated"]
    with on("sign"):
        assert serving() == ["sign"]


def test_threads_that_reach_our_own_ops_together_install_them_once(monkeypatch):
    custom_ops.install()
    installs, ops = [], selection.custom_ops()
    monkeypatch.setattr(selection, "custom_ops", lambda: (installs.append(1), time.sleep(0.1), ops)[-1])
    with switch.applied(python_route.observed(switch.resolve([], None, BACKEND, True, False), lambda x: x.serve())):
        threads = [threading.Thread(target=custom_ops.install) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(installs) == 1


def test_a_failed_install_restores_the_setting_before():
    def install(target, op):
        if op.name == "sign":
            raise MemoryError
        return python_route.install(target, op)

    setting = switch.resolve(PROBED, None, BACKEND, True, False)
    with on("neg"):
        with pytest.raises(MemoryError):
            switch.apply(switch.Setting(setting.target, install, setting.ops))
        assert serving() == ["neg"]


@contextlib.contextmanager
def in_another_thread(block):
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with block:
            entered.set(), leave.wait()

    (thread := threading.Thread(target=hold)).start()
    entered.wait()
    try:
        yield
    finally:
        leave.set(), thread.join()


def test_blocks_of_two_threads_overlap():
    with contextlib.ExitStack() as other:
        with on("abs"):
            other.enter_context(in_another_thread(on("neg")))
            assert serving() == ["neg"]
        assert serving() == ["neg"]
    assert not serving()


def test_enable_outlasts_another_threads_block_but_not_its_own():
    with in_another_thread(on("neg")):
        tritops.enable("abs", backend=BACKEND)
    assert serving() == ["abs"]
    with on("neg"):
        tritops.disable()
        assert not serving()
    assert serving() == ["abs"]


def test_a_child_forked_during_a_toggle_can_toggle():
    setting, inside = switch.resolve(PROBED, None, "interpreter", True, False), threading.Event()

    def slowly(target, op):
        inside.set(), time.sleep(0.01)
        return setting.install(target, op)

    (
        thread := threading.Thread(target=switch.apply, args=[switch.Setting(setting.target, slowly, setting.ops)])
    ).start()
    inside.wait()
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(60)
            tritops.disable(), tritops.enable("neg", backend="interpreter")
            status = torch.ones(2).abs().neg().tolist() != [-1, -1] or list(tritops.stats()) != ["neg"]
        finally:
            os._exit(status)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def another_library():
    """It overrides `neg`, and falls back on the kernel that it found."""
    calls, below = [], torch.library.get_kernel("aten::neg", KEY)

    def neg(keys, x):
        calls.append(x)
        return below.call_boxed(keys, x)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", neg, KEY, with_keyset=True, allow_override=False)
        yield calls


def negate_twice():
    """One call that we serve, and one that we hand back."""
    assert tensor([1]).neg().item() == -1 and tensor([1]).chalf().neg().item() == -1


def test_the_kernel_below_ours_is_removed(executor):
    stock = kernels()
    with another_library() as calls:
        tritops.enable("neg", backend=BACKEND)
        negate_twice()
    negate_twice(), negate_twice()
    assert len(calls) == 1 and tritops.stats()["neg"] == tritops.OpStats(3, {"unsupported dtype": 3})
    tritops.disable()
    assert kernels() == stock


def test_a_kernel_above_ours_still_has_one_to_fall_back_on(executor):
    stock = kernels()
    tritops.enable("neg", backend=BACKEND)
    with another_library() as calls:
        tritops.disable()
        negate_twice()
        assert len(calls) == 2 and not tritops.stats()
        with on("neg"):
            negate_twice()
        assert len(calls) == 4 and tritops.stats()["neg"].served == 1
    assert not serving()
    with on("neg"):
        assert serving() == ["neg"]
    assert kernels() == stock


def test_ctrl_c_while_the_ops_are_imported_and_no_device_is_started():
    output = run_python(
        """
        import multiprocessing, os, signal, sys, torch, tritops
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits none.
        class Interrupter:
            def find_spec(self, name, *rest):
                if name == "tritops.ops.reduction.softmax":
                    os.kill(os.getpid(), signal.SIGINT)
        sys.meta_path.insert(0, Interrupter())
        try:
            tritops.enable()
        except KeyboardInterrupt:
            print("interrupted")
        tritops.enable()
        tritops.optim, tritops.fused
        assert not torch.cuda.is_initialized()
        def work():
            print("child", (torch.ones(2, device=DEVICE) + 1).tolist(), tritops.stats()["add"].served, flush=True)
        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
        worker.join()
        """
    )
    assert "interrupted" in output and "child [2.0, 2.0] 1" in output, output
