"""The native executor's keys, cache and concurrency, beside the Python executor that is its reference."""

import contextlib
import threading
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import tritops
from tests.engines.test_properties import shapes, views
from tests.support import BACKEND, DEVICE, on, randn, run_python, served, tensor
from tritops import backends
from tritops.dispatch import python_route, routes
from tritops.runtime.errors import HandBack
from tritops.runtime.planning import signature
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS, Op

aten = torch.ops.aten


class Spy(Target):
    """Records the signatures that reach Python, and hands every call back."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def plan(self, op, words):
        self.__dict__.setdefault("seen", []).append(list(words))
        return Plan(0)

    def plan_or_raise(self, op, words):
        raise NotImplementedError("so that no generic plan hides a signature")


def signatures(install, overload, calls):
    """The cache misses of some calls, each of which is a function of the overload."""
    spy = Spy(backends.connect(backends.choose(BACKEND)))
    restore = install(spy, OPS.get(overload.name()) or Op(overload._schema, None))
    try:
        for call in calls:
            with contextlib.suppress(RuntimeError, TypeError):
                call(overload)
    finally:
        restore()
    return spy.__dict__["seen"]


def native_install():
    install = routes._native_route(backends.connect(backends.choose(BACKEND)))
    assert install is not python_route.install
    return install


@pytest.fixture(params=["native", "python"])
def install(request):
    return native_install() if request.param == "native" else python_route.install


numbers = st.one_of(st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.sampled_from([0, 1, 0.5, 65504]))


@settings(max_examples=150)
@given(st.data(), shapes(max_rank=3), numbers)
def test_both_executors_build_the_same_key(data, shape, scalar):
    x = data.draw(views(shape))
    others = x, x.clone(), scalar, torch.tensor(scalar), x.flatten()[:1], x.cfloat(), torch._neg_view(x.float())
    others += x.cdouble().conj(), complex(scalar, 2), torch.tensor(complex(0.5, scalar))
    y = others[data.draw(st.integers(0, len(others) - 1))]
    overload, args, kwargs = [
        (aten.add_.Tensor, (x, y), {"alpha": scalar}),
        (aten.copy_.default, (x, y), {}),
        (aten.div.out_mode, (x, y), {"rounding_mode": "floor", "out": x}),
        (aten._foreach_mul_.ScalarList, ([x, x.clone(), x], [scalar, 1.5, 2]), {}),
        (aten.var.correction, (x, [0, -1]), {"correction": scalar}),
        (aten._to_copy.default, (x,), {"dtype": torch.half, "device": x.device, "memory_format": torch.channels_last}),
        (aten.sum.default, (x,), {"dtype": torch.cfloat}),
        (aten.normal_.default, (x, 1.5), {"generator": torch.Generator(data.draw(st.sampled_from(["cpu", DEVICE])))}),
    ][data.draw(st.integers(0, 7))]
    calls = [lambda overload: overload(*args, **kwargs)]
    assert signatures(native_install(), overload, calls)[0] == signatures(python_route.install, overload, calls)[0]


@contextlib.contextmanager
def setting(change, value, default):
    change(value)
    try:
        yield
    finally:
        change(default)


def test_calls_that_differ_in_one_respect_never_share_a_plan(install):
    base = randn(40)
    x, y = base[:4].view(2, 2), base[16:20].view(2, 2)

    def under(*change):
        def call(overload):
            with setting(*change):
                overload(x, y)

        return call

    seconds = [
        y,
        y.t(),
        base[17:21].view(2, 2),
        x,
        base[2:6].view(2, 2),
        y.half(),
        y[:1],
        y[0],
        y[0, 0],
        y.cfloat().conj(),
    ]
    seconds += [2, 2.0, True, 2.5, 1e39, float("nan"), torch.tensor(2.0, dtype=torch.float64), 2j, 2 + 0j]
    calls = [lambda overload, second=second: overload(x, second) for second in seconds]
    calls += [
        lambda overload: overload(x, y, alpha=2),
        under(torch.use_deterministic_algorithms, True, False),
        under(torch.set_float32_matmul_precision, "high", "highest"),
        under(torch.set_default_dtype, torch.float64, torch.float32),
    ]
    assert len(signatures(install, aten.add_.Tensor, calls * 2)) == len(calls)


def test_a_convolution_sees_whether_cudnn_may_use_tf32(install):
    x = randn(1, 1, 2, 2)

    def convolve(allowed, overload):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            overload(x, x, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)

    seen = signatures(install, aten.convolution.default, [partial(convolve, True), partial(convolve, False)])
    assert [signature.Flags.decode(words[0]).conv_tf32 for words in seen] == [True, False]


@pytest.mark.gpu
def test_other_devices_are_in_the_key(install):
    x, y = randn(4), randn(4).cpu()
    words = signatures(install, aten.copy_.default, [lambda overload: overload(x, y)])[0]
    with pytest.raises(HandBack, match="devices differ"):
        signature.Decoder(OPS["aten::copy_"], words[2:])


def test_copies_that_differ_in_a_lazy_bit_never_share_a_plan(install):
    x, y = randn(4).cfloat(), randn(4).cfloat()
    pairs = [(x, y), (x.conj(), y), (x, y.conj()), (x, torch._neg_view(y)), (x, torch._neg_view(y.conj()))]
    calls = [lambda overload, pair=pair: overload(*pair) for pair in pairs]
    assert len(signatures(install, aten.copy_.default, calls * 2)) == len(calls)


@given(st.lists(st.floats(3.5, 100), min_size=2, max_size=5))
def test_one_plan_serves_every_value_of_a_scalar(values):
    x = tensor([1], torch.float64)
    with served("mul"):
        assert [(x * value).item() for value in values] == values


def test_a_learning_rate_and_an_address_are_not_in_the_key(install):
    calls = [lambda overload, k=k: overload(randn(3), randn(3), alpha=1e-3 * k) for k in range(1, 9)]
    assert len(signatures(install, aten.add.Tensor, calls)) == 1


def program():
    torch.manual_seed(0)
    x, weight = randn(70, 520).requires_grad_(), randn(520).requires_grad_()
    hidden = torch.native_dropout(F.gelu(F.layer_norm(x, [520], weight) * 0.3), 0.1, True)[0]
    F.cross_entropy(torch.cat([hidden, x.cumsum(1)]), torch.arange(140, device=DEVICE)).backward()
    norm = torch.nn.utils.clip_grad_norm_([x, weight], 0.1, foreach=True)
    torch.optim.AdamW([x, weight], fused=True).step()
    return x, weight, norm


def test_the_executors_agree_bit_for_bit(monkeypatch):
    results, counts = [], []
    for native in "10":
        monkeypatch.setenv("TRITOPS_NATIVE", native)
        tritops.reset_stats()
        with on():
            results.append(program())
        counts.append({name: record.served for name, record in tritops.stats().items() if record.served})
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert counts[0] == counts[1] and len(counts[0]) > 15


@pytest.mark.parametrize("call", [lambda x: x + x, lambda x: x.softmax(0), lambda x: x.sum()])
def test_lengths_1_to_512_take_a_handful_of_kernels(call, launches):
    x = randn(512, dtype=torch.float16)
    with tritops.enabled(["add", "_softmax", "sum"], backend="nvidia", rehearse=True):
        for length in range(1, 513):
            call(x[:length])
    assert sum(record.served for record in tritops.stats().values()) == 512
    assert 1 <= len({launch.variant for launch in launches}) <= 3


def test_distinct_shapes_leave_memory_bounded():
    """Empty tensors have plans of the usual weight, and no launch to wait for."""
    output = run_python(
        """
        import os, resource, torch, tritops
        tritops.enable("add")
        peaks, shapes = [], 1_000_000 if DEVICE == "cuda" and os.environ.get("TRITOPS_NATIVE") != "0" else 200_000
        for size in range(shapes):
            x = torch.empty(0, size, device=DEVICE)
            x + x
            if size in (80_000, shapes - 1):
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert tritops.stats()["add"].served == shapes
        print(peaks[1] - peaks[0])
        """
    )
    assert int(output.split()[-1]) < 10_000  # Kilobytes.


def test_switching_while_other_threads_call():
    output = run_python(
        """
        import threading, torch, tritops
        stop, wrong = threading.Event(), []
        def work():
            x = torch.ones(8, device=DEVICE, requires_grad=True)
            while not stop.is_set():
                if torch.autograd.grad((x * x + 2**63).sum(), x)[0].tolist() != [2] * 8:
                    wrong.append(1)
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(150):
            with tritops.enabled(["add", "mul"]):
                stop.wait(0.002)
        stop.set()
        for thread in threads:
            thread.join()
        print("wrong", len(wrong), tritops.stats()["mul"].served > 0)
        """
    )
    assert output.strip().endswith("wrong 0 True") and "Traceback" not in output


def test_stats_are_exact_across_threads():
    empty, odd = tensor([]), tensor([1]).chalf()

    def work():
        for _ in range(500):
            empty + empty, odd + odd

    threads = [threading.Thread(target=work) for _ in range(4)]
    with on("add"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert tritops.stats()["add"] == tritops.OpStats(2000, {"unsupported dtype": 2000})


def test_forked_workers_and_exit_while_enabled():
    output = run_python(
        """
        import torch, tritops
        tritops.enable(["add", "mul"])
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        (x * x).sum().backward()
        class Squares(torch.utils.data.Dataset):
            __len__ = lambda self: 8
            __getitem__ = lambda self, index: torch.ones(2) * index + 1
        loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, multiprocessing_context="fork")
        print("total", sum((batch.to(DEVICE) + 0).sum().item() for batch in loader))
        """
    )
    assert "total 72.0" in output


def test_a_planner_that_fails_leaves_the_call_to_pytorch(monkeypatch):
    monkeypatch.setattr("tritops.engines.elementwise.pointwise.IterationSpace", lambda *arguments: 1 / 0)
    x = randn(3, 1, 4, 1, 5)
    with on("hypot"), pytest.warns(tritops.TritopsWarning, match="ZeroDivisionError"):
        result = torch.hypot(x, x)
    torch.testing.assert_close(result, x.abs() * 2**0.5)
    assert tritops.stats()["hypot"].reasons == {"planning failed": 1}
