"""Whatever a fused function reads may change, and whatever cannot be traced runs as it was written."""

import concurrent.futures
import contextvars
import dataclasses
import functools
import gc
import os
import random
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritops
from tests.fusion.comparing import explained
from tests.support import DEVICE, ON_GPU, fused_by_us, on, randn
from tritops.fusion import calls, traces

SCALE, COUNT = 2.0, 0
VARIABLE = contextvars.ContextVar("variable", default=1)


def helper(x, power=2):
    return x**power


@dataclasses.dataclass
class Options:
    shift: float = 1.0


class Layer(nn.Module):
    offset = 0

    def __init__(self):
        super().__init__()
        self.weight, self.activation, self.options = nn.Parameter(randn(4)), nn.SiLU(), Options()
        self.register_buffer("mean", randn(4))
        self.factors, self.table, self.scale2, self.which = [1.0], {"bias": randn(4)}, 1.5, 2

    @property
    def shift(self):
        return self.options.shift

    def forward(self, x):
        x = helper(self.activation(x * self.weight - self.mean) + self.shift) * self.factors[-1] + self.table["bias"]
        x = x * getattr(self, "absent", 1) * getattr(self, f"scale{self.which}") * VARIABLE.get()
        x = x * int(os.environ.get("LAYER_SCALE", "1"))
        return torch.tanh(x / SCALE).mul(2 if self.training else 3) + self.offset


def retyped(module, kind):
    module.__class__ = kind


CHANGES = {
    "training": lambda layer, patch: layer.eval(),
    "parameter": lambda layer, patch: setattr(layer, "weight", nn.Parameter(randn(4))),
    "parameter's shape": lambda layer, patch: setattr(layer.weight, "data", randn(3, 1)),
    "dtype": lambda layer, patch: layer.double().weight.data.mul_(2),
    "buffer": lambda layer, patch: layer.mean.add_(1),
    "submodule": lambda layer, patch: setattr(layer, "activation", nn.Tanh()),
    "submodule's class": lambda layer, patch: retyped(layer.activation, nn.ReLU),
    "nested attribute": lambda layer, patch: setattr(layer.options, "shift", 3.0),
    "list's item": lambda layer, patch: layer.factors.__setitem__(0, 3.0),
    "list's length": lambda layer, patch: layer.factors.append(3.0),
    "dictionary": lambda layer, patch: layer.table.update(bias=0.5),
    "new attribute": lambda layer, patch: setattr(layer, "absent", 4),
    "computed name": lambda layer, patch: setattr(layer, "scale2", 4),
    "class attribute": lambda layer, patch: patch.setattr(Layer, "offset", 4),
    "shadowed class attribute": lambda layer, patch: setattr(layer, "offset", 4),
    "property": lambda layer, patch: patch.setattr(Layer, "shift", 4),
    "global": lambda layer, patch: patch.setitem(globals(), "SCALE", 7.0),
    "global function": lambda layer, patch: patch.setitem(globals(), "helper", torch.abs),
    "code": lambda layer, patch: patch.setattr(helper, "__code__", (lambda x, power: x - power).__code__),
    "default": lambda layer, patch: patch.setattr(helper, "__defaults__", (1,)),
    "torch's function": lambda layer, patch: patch.setattr(torch, "tanh", torch.sin),
    "functional": lambda layer, patch: patch.setattr(F, "silu", lambda x, inplace: x.cos()),
    "class's forward": lambda layer, patch: patch.setattr(nn.SiLU, "forward", lambda self, x: x.cos()),
    "environment": lambda layer, patch: patch.setenv("LAYER_SCALE", "3"),
    "context variable": lambda layer, patch: VARIABLE.set(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, monkeypatch, executor):
    def check():
        fused, x = tritops.fuse(layer := Layer()), randn(3, 4)
        with fused_by_us("fused"):
            before = fused(x)
        CHANGES[change](layer, monkeypatch)
        with fused_by_us("fused"):
            after = fused(x)
        torch.testing.assert_close(after, layer(x))
        assert not torch.allclose(after.float(), before)

    contextvars.copy_context().run(check)


@pytest.mark.parametrize(
    "owner, name, replace",
    [
        (torch.Tensor, "mul", lambda stock: torch.Tensor.add),
        (torch.Tensor, "mul", lambda stock: lambda *args: stock(*args) + 1),
        (F, "silu", lambda stock: lambda *args, **kwargs: stock(*args, **kwargs) + 1),
    ],
)
def test_a_wrapper_on_pytorchs_own_function_runs_once(owner, name, replace, monkeypatch):
    fused, x = tritops.fuse(layer := Layer()), randn(3, 4)
    with on([]):
        fused(x)
        monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
        with pytest.warns(tritops.TritopsWarning, match="has been replaced"):
            assert torch.equal(fused(x), layer(x))


def test_a_setting_and_an_attribute_of_a_tensor():
    def function(x):
        return x.sin() * (torch.get_float32_matmul_precision() == "highest") * getattr(x, "scale", 1) + 1

    fused, x = tritops.fuse(function), randn(4)
    with fused_by_us("fused"):
        fused(x)
        try:
            torch.set_float32_matmul_precision("high")
            assert fused(x).tolist() == [1] * 4
        finally:
            torch.set_float32_matmul_precision("highest")
        x.scale = 3
        with pytest.warns(tritops.TritopsWarning, match="set on a tensor"):
            assert torch.equal(fused(x), function(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda self: getattr(self, self.which),
        lambda self: getattr(self, "gain{}".format(self.index)),  # noqa: UP032
        lambda self: getattr(self, self.which.lower()),
        lambda self: dataclasses.astuple(self.options)[0],
        lambda self: self.optimizer.param_groups[0]["lr"],
    ],
)
def test_values_that_are_read_indirectly_tell_modules_apart(read):
    class Gain(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.which, self.index, self.gain1, self.options = "gain1", 1, gain, Options(gain)
            self.optimizer = torch.optim.SGD([randn(1)], gain)

        def forward(self, x):
            return x.sin() * read(self)

    for gain in 2.0, 5.0:
        with fused_by_us("fused"):
            torch.testing.assert_close(tritops.fuse(Gain(gain))(x := randn(3)), x.sin() * gain)


def test_a_forward_that_is_replaced_and_put_back(monkeypatch):
    fused, x = tritops.fuse(layer := Layer()), randn(3, 4)
    with fused_by_us("fused"):
        with monkeypatch.context() as scope:
            scope.setattr(Layer, "forward", lambda self, x: x.cos() * 2)
            fused(x)
        torch.testing.assert_close(fused(x), layer(x))


def test_closures_that_are_passed_once_are_let_go():
    fused, references = tritops.fuse(lambda x, function: function(x).sin()), []
    with fused_by_us("fused"):
        for _ in range(9):
            references.append(weakref.ref(bias := randn(3)))
            fused(randn(3), (lambda bias: lambda x: x + bias)(bias))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= calls.MAX_CLOSURES


def test_closure_values_and_arguments_that_are_functions():
    def function(x, activation, *, by):
        return activation(x * scale + bias) * by

    def halve(x):
        return x / scale

    fused, x = tritops.fuse(function), randn(3, 4)
    for number, activation, by in (1, torch.sin, 0.0), (2, torch.sin, -0.0), (2.5, halve, 1), (2, halve, 1):
        scale, bias = number, randn(4)
        with fused_by_us("fused"):
            found = fused(x, activation, by=by)
        torch.testing.assert_close(found, expected := function(x, activation, by=by))
        assert torch.equal(found.signbit(), expected.signbit())


def test_equal_modules_share_a_trace_and_unequal_ones_do_not(monkeypatch):
    layers, x, made = [Layer() for _ in range(3)], randn(3, 4), []
    layers[0].options.shift = layers[1].options.shift = 5.0
    layers[2].options.shift = 6.0
    monkeypatch.setattr(traces, "Trace", lambda *args, trace=traces.Trace: made.append(1) or trace(*args))
    for layer in layers:
        with fused_by_us("fused"):
            torch.testing.assert_close(tritops.fuse(layer)(x), layer(x))
    assert len(made) == 2


def test_values_that_never_settle_end_in_the_plain_function():
    fused, x = tritops.fuse(lambda x, t: x.cos() / t), randn(3)
    with on([]), pytest.warns(tritops.TritopsWarning, match="values that keep changing"):
        for step in range(1, calls.MAX_RETRACES + 3):
            torch.testing.assert_close(fused(x, step / 7), x.cos() / (step / 7))
    assert tritops.stats()["fused"].served == calls.MAX_RETRACES


def assign_global(x, state):
    global COUNT
    COUNT += 1
    state.seen.append(COUNT - COUNT)
    return x.sin() * 2


def assign_attribute(x, state):
    state.last = x.sin() * 2
    state.count += 1
    return state.last


def swallow_errors(x, state):
    try:
        return x.sin() * float(x[0, 0])
    except Exception:
        return x.sin() * 2


@functools.cache
def angles(device):
    return torch.arange(4, device=device).cos()


def fork(x, state):
    with torch.random.fork_rng([x.device] * ON_GPU):
        return x.sin() * torch.randn_like(x)


def tag(x, state):
    (y := x.sin() * 2).tag = 1
    return y


class Reversal(torch.autograd.Function):
    strength = 1

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * -Reversal.strength


def double(x):
    return x * 2


UNTRACEABLE = [
    (fork, "fork_rng"),
    (lambda x, state: F.batch_norm(x.sin() * 2, state.total, state.total.exp(), training=True), "writes to"),
    (lambda x, state: x.sin() * torch.is_inference_mode_enabled(), "is_inference_mode_enabled"),
    (tag, "sets an attribute"),
    (lambda x, state: state.scripted(x) + x.sin() * 2, "ScriptFunction"),
    (lambda x, state: Reversal.apply(x.sin() * state.weight), "backward of an autograd.Function"),
    (lambda x, state: x.sin() * isinstance(x.shape[0], int), "asks for the type"),
    (lambda x, state: x.sin() * (type(x) is torch.Tensor), "asks for the type"),
    (lambda x, state: x.sin() * len(f"{x.shape[0]}"), "text of a size"),
    (lambda x, state: x.sin() * torch.backends.cuda.matmul.allow_tf32, "torch.backends"),
    (lambda x, state: x.sin() * 2 if x.sum() > 0 else x.cos() * 2, "values in a tensor"),
    (lambda x, state: x[x > 0].sin() * 2, "values in a tensor"),
    (swallow_errors, "values in a tensor"),
    (lambda x, state: state.seen.append(1) or x.sin() * 2, "changes a list"),
    (assign_attribute, "changes the attribute"),
    (assign_global, "assigns to a global"),
    (lambda x, state: print("once") or x.sin() * 2, "calls print"),
    (lambda x, state: x.sin() * random.random(), "module random"),
    (lambda x, state: x.sin() * np.random.rand(), "RandomState"),
    (lambda x, state: x.sin() * state.array[0], "ndarray"),
    (lambda x, state: x.sin() * (time.time() > 0), "module time"),
    (lambda x, state: torch.manual_seed(3) and x.sin() * 2, "manual_seed"),
    (lambda x, state: state.total.add_(x.sin()[0]) * 2, "writes to"),
    (lambda x, state: x.sin() * (state.total.grad is None), "grad"),
    (lambda x, state: x.sin() * angles(x.device), "cached function"),
    (lambda x, state: (x.t(), x.sin() * 2), "shares memory"),
    (lambda x, state: (x.sin() * 2).chunk(2), "shares memory"),
    (lambda x, state: types.SimpleNamespace(y=x.sin() * 2).y * state.hooked(x), "hook"),
]


@pytest.mark.parametrize("function, reason", UNTRACEABLE)
def test_what_cannot_be_traced_runs_once_for_each_call(function, reason, capsys):
    def run(wrap):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), angles.cache_clear()
        state = nn.Module()
        state.seen, state.count, state.array, state.total, state.hooked = [], 0, np.ones(1), randn(4), nn.Tanh()
        state.hooked.register_forward_hook(lambda *_: state.seen.append(2))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state.scripted, state.weight = torch.jit.trace(double, state.total), nn.Parameter(randn(4))
        state.scripted(randn(4, 4))
        called = wrap(function)
        return [called(randn(4, 4), state) for _ in range(2)], state.seen, state.count, state.total

    with on([]), pytest.warns(tritops.TritopsWarning, match=reason) as said:
        ours = run(tritops.fuse)
    printed = capsys.readouterr().out
    torch.testing.assert_close(ours, run(lambda function: function), rtol=0, atol=0)
    assert len(said) == 1 and printed == capsys.readouterr().out and not tritops.stats()


def test_arguments_that_cannot_be_traced():
    def append(x, found):
        found.append(x.sin() * 2)

    found, x = [], randn(3)
    with on([]):
        with pytest.warns(tritops.TritopsWarning, match="changes a list"):
            tritops.fuse(append)(x, found)
        with pytest.warns(tritops.TritopsWarning, match="is given a Options"):
            tritops.fuse(lambda x, options: x.sin() * options.shift)(x, Options())
        with pytest.warns(tritops.TritopsWarning, match="no plain one"):
            tritops.fuse(lambda x: x * 2 * 3)(x.to_sparse())
    assert len(found) == 1


def test_a_table_that_is_built_on_first_use_is_fused_from_the_second():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4, device=DEVICE)
            return x.sin() * self.table

    fused, x = tritops.fuse(Lazy()), randn(4)
    with fused_by_us("fused"), pytest.warns(tritops.TritopsWarning, match="table"):
        torch.testing.assert_close(fused(x), fused(x))
    assert "1 call fused" in str(explained(fused))


def test_fusing_resumes_when_a_hook_is_removed():
    fused, x = tritops.fuse(layer := Layer()), randn(3, 4)
    with on([]):
        fused(x)
        with layer.activation.register_forward_hook(lambda module, inputs, y: y * 2), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.testing.assert_close(fused(x), layer(x))
        fused(x)
    assert tritops.stats()["fused"].served == 2


def test_threads_share_a_fused_function():
    fused, inputs = tritops.fuse(layer := Layer()), [randn(2 + k, 4) for k in range(8)]
    with fused_by_us("fused"), concurrent.futures.ThreadPoolExecutor(4) as threads:
        found = list(threads.map(fused, inputs))
    torch.testing.assert_close(found, [*map(layer, inputs)])


def test_nothing_of_the_users_is_kept():
    fused, x = tritops.fuse(Layer()), randn(3, 4)
    with fused_by_us("fused"):
        fused(x).sum().backward()
    references = [weakref.ref(each) for each in (fused, fused.weight, fused.activation, x)]
    del fused, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_after_repeated_calls_runs_unfused():
    fused, x = tritops.fuse(lambda x: (x * 2).relu()), randn(3, 4)
    with on([]):
        for _ in range(3):
            fused(x)
        with pytest.warns(tritops.TritopsWarning, match="no plain one"):
            result = fused(torch.nested.nested_tensor([x[0], x[1, :2]]))
    torch.testing.assert_close(result.unbind(), ((x[0] * 2).relu(), (x[1, :2] * 2).relu()))
