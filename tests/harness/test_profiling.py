"""The profile of `tritops run --profile`. On a GPU the profiler slows its process for good, so programs run apart."""

import textwrap

import pytest

from tests.support import run_python, setting
from tritops.harness.profiling import attribution
from tritops.harness.profiling.profiler_private import Call, Launch, Trace, has_device_kernel
from tritops.reports.calls import DeviceTimes, Unserved

SECOND = 10**9


def test_device_work_goes_to_the_op_that_asked_for_it(monkeypatch):
    setting()  # This registers the ops.
    monkeypatch.setattr(attribution, "has_device_kernel", lambda name, key: has_device_kernel(name, "CPU"))
    calls = [
        Call(1, 0, 50, "aten::conv2d", 1),
        Call(1, 1, 49, "aten::convolution", 2),
        Call(1, 2, 48, "aten::cudnn_convolution", 3),
        Call(1, 50, 90, "aten::fft_rfft", 4),
        Call(1, 51, 89, "aten::_fft_r2c", 5),
        Call(1, 52, 60, "aten::fill_", 6),
        Call(1, 90, 95, "aten::view", 7),
        Call(2, 3, 9, "other::kernel", 8),  # Another thread's, during the convolution.
    ]
    launches = [Launch(call, n * SECOND) for call, n in [(3, 1), (5, 2), (5, 4), (6, 8), (8, 16), (0, 32)]]
    attribution.add(times := DeviceTimes(), Trace(calls[::-1], launches, False), "CUDA")
    assert times == DeviceTimes({"convolution": 1, "fill_": 8}, {"_fft_r2c": Unserved(1, 6)}, 48)


def profile(program, checks):
    """Cycles are short here, so that a brief program has many."""
    start = """
        import os, threading, time, torch, tritops
        from tritops.dispatch import switch
        from tritops.harness.profiling import attribution, profiler

        profiler.CYCLE_SECONDS, profiler.PATIENCE_SECONDS, cycles, add = 0.05, 2, [], attribution.add
        attribution.add = lambda times, trace, key: (cycles.append(len(trace.calls)), add(times, trace, key))
        x = torch.rand(8, device=DEVICE, requires_grad=True)
        tritops.enable("neg")
        with profiler.profiled(switch.current().target.platform) as times:
    """
    parts = textwrap.dedent(start), textwrap.indent(textwrap.dedent(program), "    "), textwrap.dedent(checks)
    return run_python("\n".join([*parts, "print('checked')"]))


def test_cycles_lose_no_call_and_may_end_inside_a_labelled_block():
    program = """
        with torch.profiler.record_function("training"):
            count = 0
            while len(cycles) < 10:
                torch.fft.rfft(x.view(2, 4).neg()).real.sum().backward()
                count += 1
    """
    checks = """
        assert times.without_kernel["_fft_r2c"].calls == count and times.ops["neg"] > 0, (times, count)
        assert times.ended_early is None and not {"view", "empty", "as_strided"} & {*times.without_kernel}, times
        assert max(cycles) < sum(cycles) / 2, cycles
    """
    assert "checked" in profile(program, checks)


@pytest.mark.parametrize("how", ["own()", "(thread := threading.Thread(target=own)).start(), thread.join()"])
def test_a_program_may_run_its_own_profiler(how):
    program = f"""
        def own():
            with torch.profiler.profile() as theirs, torch.profiler.record_function("mine"):
                time.sleep(0.2), x.cos()
            names.update(event.name for event in theirs.events())

        names = set()
        torch.fft.rfft(x)
        {how}
        torch.fft.rfft(x)
    """
    checks = """
        assert {"mine", "aten::cos"} <= names and "aten::_fft_r2c" not in names, names
        assert times.without_kernel["_fft_r2c"].calls == 1 and "profiler of its own" in times.ended_early, times
    """
    assert "checked" in profile(program, checks)


def test_no_cycle_begins_inside_an_op():
    program = """
        library = torch.library.Library("mine", "DEF")
        library.define("wait(float seconds) -> ()")
        library.impl("wait", lambda s: [time.sleep(s / 50) for _ in range(50)] and None, "CompositeExplicitAutograd")
        torch.ops.mine.wait(0.3)
        assert times.ended_early is None
        torch.ops.mine.wait(3.0)
    """
    assert "checked" in profile(program, "assert 'too long' in times.ended_early, times")


def test_a_forked_process_records_nothing():
    program = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        if not (child := os.fork()):
            y, before = torch.ones(1), resident()
            for _ in range(200_000):
                y.view(1)
            os._exit(resident() - before > 10_000_000)
        status = os.waitpid(child, 0)[1]
    """
    assert "checked" in profile(program, "assert status == 0 and times.ended_early is None, (status, times)")
