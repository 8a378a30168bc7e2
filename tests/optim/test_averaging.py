"""AveragedModel beside PyTorch's."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import swa_utils
from torch.utils._python_dispatch import TorchDispatchMode

import tritops
from tests.optim import optim_support
from tests.optim.optim_support import kernels
from tests.support import DEVICE, examples
from tritops import optim
from tritops.optim.averaging import AveragedModel

BF16 = torch.bfloat16
device = optim_support.device


def network(device, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device, dtype)
    model[2].weight = model[0].weight
    return model


@torch.no_grad()
def train(model):
    for x in (*model.parameters(), *model.buffers()):
        x.add_(torch.rand_like(x) if x.is_floating_point() else 1)


def floats(model):
    return {key: x for key, x in model.state_dict().items() if x.is_floating_point() or key == "n_averaged"}


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.9])
def test_it_follows_pytorch(device, decay, use_buffers):
    model = network(device)
    function = swa_utils.get_ema_avg_fn(decay) if decay else swa_utils.get_swa_avg_fn()
    ours = AveragedModel(model, use_buffers=use_buffers, decay=decay)
    stock = swa_utils.AveragedModel(model, device, function, use_buffers=use_buffers)
    ours.module[0].bias.data.fill_(math.nan)  # The first update copies.
    for _ in range(3):
        train(model), ours.update_parameters(model), stock.update_parameters(model)
    torch.testing.assert_close(floats(ours), floats(stock))
    assert ours.module[1].num_batches_tracked == 3
    torch.testing.assert_close(ours(x := torch.randn(3, 4, device=device)), stock(x))


@examples(12)
@given(
    st.lists(st.lists(st.integers(0, 21), max_size=3), min_size=1, max_size=3),
    st.lists(st.sampled_from([torch.float16, BF16, torch.float32, torch.float64]), min_size=2, max_size=2),
    st.sampled_from([None, 0.0, 0.3, 0.99, 1.0]),
    st.booleans(),
)
def test_any_shapes_strides_and_dtypes(shapes, dtypes, decay, has_gaps):
    tensors = [torch.randn(*shape, 2, device=DEVICE).to(dtypes[0]) for shape in shapes]
    model = nn.ParameterList([x[..., 1] if has_gaps else x.transpose(0, -1) for x in tensors])
    ours, history = AveragedModel(model, decay=decay).to(dtypes[1]), []
    with kernels():
        for _ in range(3):
            train(model), ours.update_parameters(model)
            history.append([x.detach().to(torch.float64, copy=True) for x in model])
    shares = [1 / 3] * 3 if decay is None else [decay**2, decay * (1 - decay), 1 - decay]
    for index, values in enumerate(zip(*history)):
        exact = ours.state_dict()[f"module.{index}"]
        torch.testing.assert_close(exact, sum(share * x for share, x in zip(shares, values)).to(exact.dtype))
        assert exact.itemsize >= 4 and torch.equal(ours.module[index], exact.to(dtypes[1]))


def test_pytorchs_ema_functions_take_our_kernel_and_others_run_as_given():
    model = network(DEVICE)
    custom = AveragedModel(model, avg_fn=lambda average, weight, count: average + 1)
    for skip in (False, True, False):
        custom.update_parameters(model, torch.tensor(skip))
    torch.testing.assert_close(custom.module[0].bias, model[0].bias + 1)
    for function in {"avg_fn": swa_utils.get_ema_avg_fn(0.7)}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)}:
        tritops.reset_stats()
        with kernels():
            (ours := AveragedModel(model, **function)).update_parameters(model)
        assert ours.decay == 0.7


def test_a_half_precision_average_moves_and_follows_writes(device):
    model = nn.ParameterList([torch.ones(2, device=device, dtype=BF16)])
    ours = AveragedModel(model, decay=0.9999)
    ours.update_parameters(model)
    model[0].data.fill_(3)
    for _ in range(30):
        ours.update_parameters(model)
    ours.module[0].data[1] = 3
    ours.update_parameters(model)
    expected = torch.tensor([3 - 2 * 0.9999**31, 3], device=device)
    torch.testing.assert_close(ours.state_dict()["module.0"], expected)
    assert ours.module[0].tolist() == [1 + 2**-7, 3]


def test_an_overflowed_step_is_left_out(device):
    model = network(device, BF16)
    ours, optimizer, scaler = AveragedModel(model), optim.SGD(model.parameters(), 0.5), optim.GradScaler(device, 2.0)
    for factor in (math.inf, 1, math.inf):
        before = copy.deepcopy(ours.state_dict())
        optimizer.zero_grad(), train(model)
        scaler.scale(model(torch.randn(3, 4, device=device, dtype=BF16)).sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
        ours.update_parameters(model, skip=optimizer.step_skipped)
        after = ours.state_dict() if factor > 1 else ours.module.state_dict()
        torch.testing.assert_close(after, before if factor > 1 else model.state_dict(), rtol=0, atol=0)
    assert ours.n_averaged == 1


@pytest.mark.parametrize("route", ["state_dict", "prefix", "nested", "deepcopy", "pickle"])
def test_resuming_is_exact(device, route):
    model = network(device, BF16)
    ours, resumed = (AveragedModel(model, use_buffers=True, decay=0.999) for _ in range(2))
    for _ in range(2):
        train(model), ours.update_parameters(model)
    if route == "state_dict":
        resumed.load_state_dict(ours.state_dict())
    elif route == "prefix":
        with pytest.warns(FutureWarning, match="Positional"):
            nn.Sequential(resumed).load_state_dict(ours.state_dict(None, "0."))
    elif route == "nested":
        nn.Sequential(resumed).load_state_dict(nn.Sequential(ours).state_dict())
    elif route == "deepcopy":
        resumed = copy.deepcopy(ours)
    else:
        torch.save(ours, file := io.BytesIO())
        resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    train(model), ours.update_parameters(model), resumed.update_parameters(model)
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_either_side_loads_the_others_checkpoint(device):
    model = network(device, BF16)
    ours, stock = AveragedModel(model), swa_utils.AveragedModel(model)
    for source, target in (ours, stock), (stock, ours):
        for _ in range(2):
            train(model), source.update_parameters(model)
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target.module.state_dict(), source.module.state_dict(), rtol=0, atol=0)
    assert ours.n_averaged == 4


CHANGES = {
    "parameter": lambda model, ours: setattr(model[0], "bias", nn.Parameter(model[0].bias + 5)),
    "buffer": lambda model, ours: setattr(model[1], "running_var", model[1].running_var + 5),
    "data": lambda model, ours: setattr(model[0].bias, "data", model[0].bias.data + 5),
    "submodule": lambda model, ours: model.__setitem__(1, nn.BatchNorm1d(4, device=model[0].bias.device)),
    "removed": lambda model, ours: (model.__delitem__(1), ours.module.__delitem__(1)),
    "average": lambda model, ours: setattr(ours.module[0], "bias", nn.Parameter(model[0].bias + 5)),
    "dtype": lambda model, ours: (model.to(BF16), ours.module.to(BF16)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_updates_is_noticed(change):
    model = network(DEVICE)
    ours = AveragedModel(model, use_buffers=True, decay=0.75)
    with kernels():
        train(model), ours.update_parameters(model)
        CHANGES[change](model, ours)
        before = copy.deepcopy(floats(ours.module))
        train(model), ours.update_parameters(model)
    for key, x in floats(model).items():
        torch.testing.assert_close(ours.state_dict()[f"module.{key}"], 0.75 * before[key].float() + 0.25 * x.float())


def test_a_steady_update_walks_no_module_and_reads_no_value(monkeypatch):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            calls.append(overload.name())
            return overload(*args, **(kwargs or {}))

    model, calls = nn.Sequential(*(nn.Linear(2, 2, device=DEVICE) for _ in range(5))), []
    ours = AveragedModel(model)
    with kernels():
        ours.update_parameters(model)
        monkeypatch.setattr(nn.Module, "named_modules", None)
        with Recording():
            ours.update_parameters(model)
    assert calls == ["tritops::optim_average_", "aten::add_.Tensor"]


def test_it_does_not_keep_the_model_alive():
    ours = AveragedModel(model := network("cpu"))
    ours.update_parameters(model)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_bad_input_raises_before_anything_is_written():
    model = network("cpu")
    for arguments in {"decay": 1.5}, {"decay": math.nan}, {"decay": 0.5, "avg_fn": swa_utils.get_swa_avg_fn()}:
        with pytest.raises(ValueError, match="decay"):
            AveragedModel(model, **arguments)
    (ours := AveragedModel(model)).update_parameters(model)
    before = copy.deepcopy(ours.state_dict())
    train(model)
    with pytest.raises(ValueError, match="one element"):
        ours.update_parameters(model, torch.zeros(2))
    with pytest.raises(ValueError, match="has 4 parameters"):
        ours.update_parameters(model[:2])
    model[2].bias.data = torch.ones(1)
    with pytest.raises(ValueError, match=r"module\.2\.bias has shape"):
        ours.update_parameters(model)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_captured_update_counts_and_skips():
    model, graph = nn.ParameterList([torch.ones(3, device=DEVICE, dtype=BF16)]), torch.cuda.CUDAGraph()
    ours, skip = AveragedModel(model), torch.tensor(False, device=DEVICE)
    with kernels():
        ours.update_parameters(model, skip)
        with torch.cuda.graph(graph):
            ours.update_parameters(model, skip)
    for value in (2, 100, 6):
        model[0].data.fill_(value), skip.fill_(value == 100), graph.replay()
    assert ours.module[0].tolist() == [3] * 3 and ours.n_averaged == 3


def test_a_decay_in_the_devices_place_and_a_model_without_values_are_named():
    with pytest.raises(TypeError, match=r"decay=0\.999"):
        AveragedModel(model := network(DEVICE), 0.999)
    averaged = AveragedModel(model)
    with pytest.raises(ValueError, match="meta device"):
        averaged.update_parameters(network("meta"))
    assert averaged.n_averaged == 0
