"""Optimizers lose nothing: weights that are written, checkpoints, settings that change, and memory."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.optim import optim_support
from tests.optim.optim_support import kernels
from tests.support import DEVICE, on
from tritops import TritopsWarning, optim
from tritops.compat import apex
from tritops.compat import transformer_engine as te

BF16 = torch.bfloat16
device = optim_support.device
exact = functools.partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)

KINDS = {
    "Adam": optim.Adam,
    "AdamW": optim.AdamW,
    "SGD": optim.SGD,
    "plain SGD": optim.SGD,
    "Apex FusedAdam": apex.FusedAdam,
    "TE FusedAdam": te.FusedAdam,
    "TE remainders": te.FusedAdam,
    "FusedSGD": apex.FusedSGD,
}
# A gradient of 1 moves a weight by the learning rate in each of these.
MASTERED = {
    "Adam": functools.partial(optim.Adam, master_weights=True),
    "SGD": functools.partial(optim.SGD, master_weights=True),
    "Apex FusedAdam": functools.partial(apex.FusedAdam, master_weights=True, capturable=True),
    "TE FusedAdam": functools.partial(te.FusedAdam, master_weights=True),
    "TE remainders": functools.partial(te.FusedAdam, master_weights=True, store_param_remainders=True),
}
STATEFUL = {
    "Adam": optim.Adam,
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "Adagrad": optim.Adagrad,
    "NovoGrad": optim.NovoGrad,
    "8-bit Lion": functools.partial(optim.Lion, moment_dtype=torch.int8),
    "TE FusedAdam": te.FusedAdam,
    "FusedSGD": functools.partial(apex.FusedSGD, momentum=0.9),
}


def each(kinds):
    """Every optimizer on our kernels, and those of tritops.optim also on a device with no backend."""
    cases = [(name, "kernels") for name in kinds] + [("Adam", "no backend"), ("SGD", "no backend")]
    table = [pytest.param(kinds[name], where, id=f"{name}-{where}") for name, where in cases]
    return pytest.mark.parametrize("kind, device", table, indirect=["device"])


def ones(device, dtype=torch.float32):
    return nn.Parameter(torch.ones(4, dtype=dtype, device=device))


def step(optimizer, times=1):
    for _ in range(times):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.ones_like(param)
        optimizer.step()
    return optimizer


# ---- Weights that are written


@each(MASTERED)
def test_weights_written_by_any_route_survive(kind, device):
    model = nn.ParameterList(ones(device, BF16) for _ in range(6))
    optimizer, five = step(kind(model.parameters(), lr=0.125), 2), torch.full_like(model[0], 5)
    with torch.no_grad():
        model[0].copy_(five)
        model[1].data.copy_(five)
        model[2].data = five.clone()
        model.load_state_dict({"3": five}, strict=False)
        torch.utils.swap_tensors(model[4], nn.Parameter(five.clone()))
        model[5][1:3] = 5
    step(optimizer)
    assert [param.tolist() for param in model] == [[4.875] * 4] * 5 + [[0.625, 4.875, 4.875, 0.625]]


@each(MASTERED)
def test_weights_written_before_or_after_a_checkpoint_is_loaded_survive(kind, device):
    before, after = params = [ones(device, BF16), ones(device, BF16)]
    checkpoint, optimizer = copy.deepcopy(step(kind(params, lr=0.125)).state_dict()), kind(params, lr=1.0)
    before.data.fill_(5)
    optimizer.load_state_dict(checkpoint)
    after.data.fill_(5)
    step(optimizer)
    assert before.tolist() == after.tolist() == [4.875] * 4


@each(MASTERED)
def test_pruned_weights_stay_zero(kind, device):
    """After this step the master lies just under the parameter, so its remainder is negative."""
    param = ones(device, BF16)
    optimizer = step(kind([param], lr=1e-3))
    param.data[:2] = torch.tensor([0.0, -0.0])
    optimizer.param_groups[0]["lr"] *= 0
    step(optimizer)
    assert param.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("kind", [MASTERED["Adam"], MASTERED["TE FusedAdam"]], ids=["Adam", "TE FusedAdam"])
@settings(max_examples=8)
@given(st.sampled_from([BF16, torch.half]), st.sampled_from([1, 700, 2049]), st.booleans(), st.integers(0, 1))
def test_elements_that_are_not_written_keep_their_fp32_bits(kind, dtype, rows, transposed, offset):
    start = torch.randn(2 * rows + 1, device=DEVICE).to(dtype)[offset:][: 2 * rows]
    param = start.view(2, rows).t() if transposed else start.view(rows, 2)
    with kernels():
        optimizer = step(kind([param], lr=1e-3))
        master, written = optimizer.state[param]["master_param"], param.abs() > 0.5
        expected = torch.where(written, param.clamp(-0.5, 0.5), master)
        param.clamp_(-0.5, 0.5)
        optimizer.param_groups[0]["lr"] = 0.0
        step(optimizer)
    exact((master, param), (expected, expected.to(dtype)))


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_weights_that_distributed_checkpoint_loads_survive(with_optimizer, device, tmp_path):
    """`get_state_dict` takes an empty step, which makes masters from the weights that are about to be replaced."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def build(value):
        model = nn.ParameterDict({"weight": nn.Parameter(torch.full((4,), value, dtype=BF16, device=device))})
        optimizer = MASTERED["SGD"](model.parameters(), lr=0.125, momentum=1e-9)
        weights, state = get_state_dict(model, optimizer)
        return model, optimizer, {"model": weights} | ({"optimizer": state} if with_optimizer else {}), state

    model, optimizer, loaded, state = build(1.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(build(5.0)[2], checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=state)
    step(optimizer)
    assert model.weight.tolist() == [4.875] * 4


def test_a_model_that_is_cast_in_mid_run_gets_masters(device):
    model = nn.ParameterList([ones(device)])
    optimizer = step(MASTERED["SGD"](model.parameters(), lr=2.0**-10), 2)
    model.to(BF16)
    step(optimizer, 4)
    assert model[0].tolist() == [1 - 2.0**-8] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Adam", "SGD", "Apex FusedAdam"])
def test_weights_written_between_replays_survive(name):
    param, graph = ones(DEVICE, BF16), torch.cuda.CUDAGraph()
    with kernels():
        optimizer = step(MASTERED[name]([param], lr=0.125))
        with torch.cuda.graph(graph):
            optimizer.step()
    graph.replay()
    param.data[0] = 5
    graph.replay()
    assert param.tolist() == [4.875, 0.625, 0.625, 0.625]


# ---- Checkpoints


@each(STATEFUL)
def test_a_checkpoint_loads_whole(kind, device):
    params = [ones(device, BF16) for _ in range(3)]
    first = step(kind([{"params": params[:2], "name": "body"}, {"params": []}], lr=0.125))
    first.param_groups[1]["params"].append(params[2])
    extra = {"average": torch.full((4,), 1.001), "history": [torch.arange(3), {"seen": 2}]}
    first.state[params[0]].update(extra, note="text")
    first.state[params[2]]["frozen"] = first.state["epoch"] = 7
    second = kind([{"params": params[:2]}, {"params": params[2:]}], lr=1.0)
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]
    assert second.state[params[0]].pop("note") == first.state[params[0]].pop("note")
    exact(second.state_dict()["state"], first.state_dict()["state"])
    assert second.state[params[0]]["average"].device == params[0].device
    step(second, 3)
    assert params[2][0] < 1 and second.state["epoch"] == 7
    exact(second.state[params[0]]["average"], extra["average"])


@pytest.mark.parametrize(
    "kind, options, switched_off",
    [
        (optim.Adam, {"amsgrad": True}, {"amsgrad": False}),
        (optim.SGD, {"momentum": 0.9}, {"momentum": 0}),
        (optim.Adam, {"master_weights": True}, {}),
        (optim.Adam, {"moment_dtype": torch.float32}, {}),
    ],
)
def test_state_that_the_settings_do_not_ask_for_is_kept(kind, options, switched_off, device):
    param = ones(device, BF16)
    first, second = step(kind([param], lr=1e-3, **options)), kind([param])
    first.param_groups[0].update(switched_off)
    second.load_state_dict(first.state_dict())
    exact(second.state[param], first.state[param])
    assert step(second).state[param]["step"] == 2


def test_adam_takes_the_step_count_of_a_fused_adams_group():
    param, other = ones(DEVICE), ones(DEVICE)
    with kernels():
        optimizer = optim.AdamW([param])
        optimizer.load_state_dict(step(te.FusedAdam([param], 0.1), 2).state_dict())
        step(optimizer), step(te.FusedAdam([other], 0.1), 3)
    torch.testing.assert_close(param, other)


@pytest.mark.parametrize("kind", [apex.FusedAdam, te.FusedAdam])
@pytest.mark.parametrize("decoupled", [False, True])
def test_a_fused_adams_weight_decay_is_kept_or_refused(kind, decoupled):
    with kernels():
        first = step(kind([param := ones(DEVICE)], 0.1, weight_decay=0.5, adam_w_mode=decoupled), 2)
        checkpoint, second = copy.deepcopy(first.state_dict()), optim.Adam([other := copy.deepcopy(param)])
        second.load_state_dict(checkpoint)
        step(first), step(second)
    torch.testing.assert_close(other, param)
    if not decoupled:
        with pytest.raises(ValueError, match="adam_w_mode=False; load it into Adam"):
            optim.AdamW([other]).load_state_dict(checkpoint)
    del checkpoint["param_groups"][0]["decoupled_weight_decay"]
    with pytest.raises(ValueError, match="does not say how its weights decay"):
        second.load_state_dict(checkpoint)
    for optimizer in optim.AdamW([other]), optim.Adam([other], decoupled_weight_decay=True):
        optimizer.load_state_dict(checkpoint)
        assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_moments_that_have_lost_their_parameter_or_count_are_refused():
    with kernels():
        optimizer = step(apex.FusedAdam([ones(DEVICE)]))
    checkpoint = optimizer.state_dict()
    with pytest.raises(ValueError, match="its state is under '0'"):
        optimizer.load_state_dict(checkpoint | {"state": {"0": checkpoint["state"][0]}})
    del checkpoint["param_groups"][0]["step"]
    with pytest.raises(ValueError, match="step count is missing"):
        optimizer.load_state_dict(checkpoint)


def damaged(checkpoint, state=None, group=None, drop=None):
    """The second parameter is the damaged one, so a load that goes one by one would already have changed the first."""
    checkpoint = copy.deepcopy(checkpoint)
    checkpoint["param_groups"][0].update({"lr": 9.0} | (group or {}))
    checkpoint["state"][0] = {key: value + 1 for key, value in checkpoint["state"][0].items()}
    checkpoint["state"][1].pop(drop, None)
    checkpoint["state"][1] = checkpoint["state"][1] | state if isinstance(state, dict) else state
    return checkpoint


@pytest.mark.parametrize(
    "kind, damage, cause",
    [
        (optim.Adam, {"drop": "step"}, "step count is missing"),
        (optim.Adam, {"state": {"step": torch.ones(2)}}, "step count is tensor"),
        (optim.Adam, {"state": {"step": -1}}, "step count is -1"),
        (optim.Adam, {"drop": "exp_avg_sq"}, "exp_avg_sq is missing"),
        (optim.Adam, {"group": {"amsgrad": True}}, "max_exp_avg_sq is missing"),
        (optim.Adam, {"group": {"bias_correction": False}}, "bias_correction=False"),
        (optim.Adam, {"state": [1]}, "parameter 1 is a list"),
        (MASTERED["Adam"], {"state": {"master_param": torch.ones(4).short()}}, "master_param is torch.int16"),
        (MASTERED["Adam"], {"state": {"master_param": torch.ones(5)}}, r"master_param is \(5,\)"),
        (MASTERED["TE remainders"], {"state": {"master_param": torch.ones(4)}}, "master_param is torch.float32"),
        (optim.Adam, {"group": {"params": [0, 0]}}, "parameter 0 twice"),
        (optim.Adam, {"group": {"betas": (0.9,)}}, "not a pair"),
        (optim.Adam, {"group": {"betas": (0.9, 2)}}, "beta is 2"),
        (optim.Adam, {"group": {"lr": "x"}}, "lr is 'x'"),
        (optim.Adam, {"state": {"exp_avg": torch.ones(4, device="meta")}}, "meta device"),
        (STATEFUL["SGD"], {"group": {"momentum": -1}}, "momentum is -1"),
        (STATEFUL["SGD"], {"group": {"lr": float("nan")}}, "lr is nan"),
        (te.FusedAdam, {"group": {"betas": 0.9}}, "not a pair"),
        (te.FusedAdam, {"drop": "exp_avg"}, "exp_avg is missing"),
        (te.FusedAdam, {"group": {"step": "x"}}, "step count is 'x'"),
        (STATEFUL["FusedSGD"], {"state": {"momentum_buffer": torch.ones(5)}}, r"momentum_buffer is \(5,\)"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(kind, damage, cause):
    with kernels():
        optimizer = step(kind([ones(DEVICE, BF16), ones(DEVICE, BF16)], lr=0.1))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(damaged(before, **{"state": {}} | damage))
    exact(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


# ---- Settings and state that change in mid-run


def changed_along_the_way(kind, device, start, changes):
    param = ones(device)
    optimizer = kind([param], lr=0.1, **start)
    for count, change in enumerate([{}, *changes]):
        for key, value in copy.deepcopy(change).items():
            if key == "momentum_buffer":
                optimizer.state[param][key] = value if value is None else torch.full_like(param, value)
            else:
                optimizer.param_groups[0][key] = value
        param.grad = torch.full_like(param, 1 / (1 + count) ** 2)
        optimizer.step()
    return param


@pytest.mark.parametrize(
    "name, start, changes",
    [
        ("SGD", {"dampening": 0.5}, [{"momentum": 0.9}]),
        ("SGD", {"dampening": 0.5}, [{}, {"momentum": 0.9}, {"momentum": 0}, {"momentum": 0.5, "maximize": True}]),
        ("SGD", {"dampening": 0.5, "momentum": 0.9}, [{}, {"momentum_buffer": None}, {"nesterov": True}]),
        ("SGD", {"dampening": 0.5}, [{"momentum": 0.9, "momentum_buffer": 3.0}]),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}, [{}, {"amsgrad": False}, {"amsgrad": True}]),
        ("Adam", {}, [{"weight_decay": 0.5}, {"decoupled_weight_decay": True, "betas": (0.5, 0.6), "eps": 1.0}]),
    ],
)
def test_changed_settings_act_as_in_torch_optim(name, start, changes, device):
    ours, stock = (changed_along_the_way(getattr(each, name), device, start, changes) for each in (optim, torch.optim))
    torch.testing.assert_close(ours, stock)


def test_amsgrad_can_be_switched_on(device):
    """torch.optim raises KeyError. Here the peak starts from the second moment."""
    optimizer = step(optim.Adam([param := ones(device)], 0.1), 2)
    optimizer.param_groups[0]["amsgrad"] = True
    state = step(optimizer).state[param]
    exact(state["max_exp_avg_sq"], state["exp_avg_sq"])


def test_state_taken_over_from_torch_optim_goes_on(device):
    for name, options in ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adam", {}):
        param, other = ones(device), ones(device)
        optimizer = getattr(optim, name)([param], 0.1, **options)
        optimizer.state = step(getattr(torch.optim, name)([param], 0.1, **options)).state
        step(optimizer), step(getattr(torch.optim, name)([other], 0.1, **options), 2)
        torch.testing.assert_close(param, other)


def test_state_left_on_another_device_is_named_and_nothing_is_written():
    params = [ones("cpu"), ones("cpu")]
    optimizer = step(optim.Adam(params, 0.125))
    optimizer.state[params[1]]["exp_avg"] = torch.empty(4, device="meta")
    before = copy.deepcopy(params)
    with pytest.raises(ValueError, match="its state on meta"):
        optimizer.step()
    exact(params, before)


# ---- Memory


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def replace_each(state):
    state.update({key: value.clone() for key, value in state.items()})


def swap_data(state):
    for value in state.values():
        value.data = value.clone()


@each(STATEFUL)
def test_state_and_gradients_that_are_let_go_are_freed_at_once(kind, device, no_collector):
    param = ones(device)
    optimizer = kind([param], lr=0.1)
    ways = [
        lambda: replace_each(optimizer.state[param]),
        lambda: swap_data(optimizer.state[param]),
        lambda: replace_each(optimizer.state_dict()["state"][0]),
        lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda: optimizer.state.pop(param),
        lambda: setattr(optimizer, "state", type(vars(optimizer)["state"])(dict)),
    ]
    for let_go in ways:
        step(optimizer)
        old = [weakref.ref(x.untyped_storage()) for x in optimizer.state[param].values()]
        step(optimizer, 2)
        old.append(weakref.ref(param.grad))
        optimizer.zero_grad()
        let_go()
        assert len(old) > 1 and not any(ref() is not None for ref in old)


@pytest.mark.parametrize("held", ["state", "entry"])
def test_state_changed_through_an_earlier_reference_is_freed_and_used(held, device, no_collector):
    optimizer = step(optim.SGD([param := ones(device)], lr=1.0, momentum=0.5))
    state = optimizer.state if held == "state" else {param: optimizer.state[param]}
    step(optimizer, 3)
    old, before = weakref.ref(state[param]["momentum_buffer"]), param.detach().clone()
    state[param]["momentum_buffer"] = torch.full_like(param, 6)
    assert old() is None
    step(optimizer)
    exact(param.detach(), before - 4)


def test_state_changed_behind_the_optimizers_back_is_used(device):
    optimizer = step(optim.SGD([param := ones(device)], lr=1.0, momentum=0.5), 3)
    before = param.detach().clone()
    vars(optimizer)["state"][param]["momentum_buffer"] = torch.full_like(param, 6)
    step(optimizer)
    exact(param.detach(), before - 4)


@pytest.mark.parametrize("kind", [optim.AdamW, apex.FusedAdam])
def test_the_negative_rate_that_ends_a_schedule_loads(kind):
    optimizer = kind([ones(DEVICE)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        optimizer.step()
        scheduler.step()
    (resumed := kind([ones(DEVICE)])).load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 1}, {"master_weights": True}, {"moment_dtype": torch.int8}, {"stochastic_rounding": 1}]
)
def test_an_option_of_the_whole_optimizer_gets_a_warning_in_a_group(option):
    optim.Adam([{"params": [ones(DEVICE)], **option}], **option)
    with pytest.warns(TritopsWarning, match=f"group's {next(iter(option))} has no effect"):
        optim.Adam([{"params": [ones(DEVICE)], **option}])


@pytest.mark.parametrize("kind", [apex.FusedAdam, apex.FusedSGD])
def test_a_later_group_on_two_devices_is_refused_before_anything_is_written(kind):
    first, *later = params = [ones(DEVICE), ones(DEVICE), ones("meta")]
    optimizer = kind([{"params": [first]}, {"params": later}], lr=0.1)
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="one device"):
        optimizer.step()
    assert torch.equal(first, ones(DEVICE)) and not optimizer.state


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("kind", [apex.FusedAdam, te.FusedAdam, apex.FusedSGD])
@pytest.mark.parametrize(
    "dtype, count, cause", [(torch.float64, 1, r"not torch\.float64"), (torch.float32, 2, "twice")]
)
def test_a_later_groups_wrong_or_repeated_parameter_is_refused_before_any_write(kind, dtype, count, cause):
    first, later = ones(DEVICE), ones(DEVICE).detach().to(dtype)
    optimizer = kind([{"params": [first]}, {"params": [later] * count}], lr=0.1)
    first.grad, later.grad = torch.ones_like(first), torch.ones_like(later)
    with on([]), pytest.raises(RuntimeError) as error:
        optimizer.step()
    assert torch.equal(first, ones(DEVICE)) and not optimizer.state
    assert not any("step" in group for group in optimizer.param_groups) and error.match(cause)


@pytest.mark.parametrize(
    "kind, key, value",
    [
        (optim.Adam, "betas", (0.9,)),
        (optim.Lamb, "betas", (0.9, None)),
        (optim.Lion, "betas", 0.9),
        (optim.Muon, "ns_coefficients", (1, 2, None)),
    ],
)
def test_a_later_groups_bad_coefficients_are_refused_before_any_write(kind, key, value):
    first, later = (torch.ones(2, 2, device=DEVICE) for _ in range(2))
    optimizer = kind([{"params": [first]}, {"params": [later]}], lr=0.1)
    optimizer.param_groups[1][key] = value
    first.grad, later.grad = torch.ones_like(first), torch.ones_like(later)
    with pytest.raises((TypeError, ValueError), match=f"{key} must be"):
        optimizer.step()
    assert torch.equal(first, torch.ones_like(first)) and not optimizer.state
