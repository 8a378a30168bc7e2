"""The Apex and TransformerEngine stand-ins: their flags, their formulas, and the calls that Megatron-LM makes."""

import contextlib
import copy
from math import inf

import pytest
import torch

import tritops
from tests.support import DEVICE, ON_GPU, assert_values, on, randn, tensor
from tritops.compat import apex
from tritops.compat import transformer_engine as te

apply = apex.multi_tensor_applier


@pytest.fixture(autouse=True)
def _backend(_clean_slate):
    with contextlib.nullcontext() if ON_GPU else on([]):
        yield


def flag(value=0):
    return tensor([value], torch.int32)


def adam_lists(dtype=torch.float32, grad=1.0):
    return [[tensor([grad], dtype)], [tensor([1], dtype)], [tensor([0])], [tensor([0])]]


def test_scale_casts_flags_its_input_and_never_skips():
    found, source, target = flag(), [tensor([8, inf], torch.half), randn(2, 3)], [tensor([0, 0]), randn(6)]
    apply(apex.multi_tensor_scale, found, [source, target], 0.25)
    assert found == 1 and target[0].tolist() == [2, inf] and torch.equal(target[1], source[1].flatten() / 4)
    for before in (0, 1):
        found, same = flag(before), [tensor([3e38, 1])]
        apply(te.multi_tensor_scale_tensor, found, [same, same], tensor([4]))
        assert found == before and same[0].tolist() == [inf, 4]
    assert tritops.stats()["apex_scale_"].served == 3


def test_norms():
    found, tensors = flag(), [tensor([3, 4]), tensor([]), tensor([12], torch.bfloat16), tensor([0] * 5000 + [84])]
    total, each = apply(apex.multi_tensor_l2norm, found, [tensors], True)
    assert_values(total, [85]), assert_values(each, [5, 0, 12, 84])
    total, each = apply(apex.multi_tensor_unscale_l2norm, found, [tensors], tensor([0.5]), None)
    assert_values(total, [42.5])
    assert each.shape == (0,) and tensors[0][0] == 3 and found == 0
    assert apply(apex.multi_tensor_l2norm, found, [[tensor([1e30])]], False)[0] == inf and found == 1


@pytest.mark.parametrize(
    "mode, corrected, value, mean", [(0, 1, 0.9, 0.15), (1, 1, 0.85, 0.1), (1, 0, 0.95 - 0.01 / 0.001**0.5, 0.1)]
)
def test_adam_modes_ignore_the_flag(mode, corrected, value, mean):
    lists = adam_lists()
    apply(apex.multi_tensor_adam, flag(1), lists, 0.1, 0.9, 0.999, 1e-8, 1, mode, corrected, 0.5)
    assert_values(torch.cat([lists[0][0], lists[1][0], lists[2][0]]), [1, value, mean])


def test_masters_and_remainders_hold_the_same_weight():
    param, grad = randn(3000, dtype=torch.bfloat16), randn(3000, dtype=torch.bfloat16)
    mastered, split = ([[grad], [param.clone()], [param.float() * 0], [param.float() * 0]] for _ in range(2))
    master, remainder = param.float(), torch.zeros_like(param, dtype=torch.int16)
    for step in (1, 2, 3):
        settings = 1e-3, 0.9, 0.999, 1e-8, step, 1, 1, 0.1
        apply(te.multi_tensor_adam, flag(), [*mastered, [master]], *settings)
        apply(te.multi_tensor_adam_param_remainder, flag(), [*split, [remainder]], *settings)
    assert torch.equal(mastered[1][0], master.bfloat16()) and not torch.equal(master, param.float())
    assert torch.equal(split[1][0].float().view(torch.int32) + remainder, master.view(torch.int32))


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("value, grad, weight", [(0, 2, 0.9), (1, 8, 1), (2, 2, 0.9)])
def test_capturable_adam_unscales_in_place_and_skips_for_one(value, grad, weight, master):
    lists = adam_lists(torch.half, 8) + [[tensor([1])]] if master else adam_lists(grad=8)
    op = apex.multi_tensor_adam_capturable_master if master else apex.multi_tensor_adam_capturable
    apply(op, flag(value), lists, tensor(0.1), 0.9, 0.999, 1e-8, flag(1), 1, 1, 0.0, tensor([0.25]))
    assert_values(lists[0][0], [grad]), assert_values(lists[1][0], [weight])
    assert_values(lists[4 if master else 1][0], [weight])


@pytest.mark.parametrize(
    "found, nesterov, first, after, weight, velocity",
    [
        (0, False, True, False, 0.75, 2.5),
        (0, False, False, True, 0.8, 1.5),
        (0, True, False, False, 0.6625, 1.75),
        (2, True, True, True, 1, 1),
    ],
)
def test_sgd(found, nesterov, first, after, weight, velocity):
    lists = [[tensor([8], torch.half)], [tensor([1])], [tensor([1])], [tensor([1], torch.half)]]
    apply(apex.multi_tensor_sgd, flag(found), lists, 0.5, 0.5, 0.5, 0.1, nesterov, first, after, 0.25)
    assert_values(torch.cat([lists[1][0], lists[2][0]]), [weight, velocity]), assert_values(lists[3][0], [weight])


@pytest.mark.parametrize("applier", [apex.multi_tensor_applier, te.multi_tensor_applier])
def test_bad_lists_raise_before_any_write(applier):
    x, target = tensor([1]), tensor([7])
    bad = {
        "equally long": [[x], [target, target]],
        "tensor 1 has 1 elements in one list and 2": [[x, x], [target, randn(2)]],
        "expected 2 tensor lists": [[target]],
        "float32, float16 or bfloat16": [[x, x.double()], [target, x.double()]],
        "overlap": [[x, x], [target, target]],
    }
    for message, lists in bad.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            applier(apex.multi_tensor_scale, flag(), lists, 2.0)
    with pytest.raises(ValueError, match="noop_flag must be one int32"):
        applier(apex.multi_tensor_scale, tensor([0]), [[x], [target]], 2.0)
    assert target == 7


def test_transformer_engines_applier_drops_empty_tensors():
    assert te.multi_tensor_applier(te.multi_tensor_l2norm, flag(), [[tensor([])]], True) is None
    assert te.multi_tensor_applier(te.multi_tensor_l2norm, flag(), [[tensor([]), tensor([2])]], True)[1].tolist() == [2]


def train(optimizer, steps=range(3), name="grad"):
    [params] = [group["params"] for group in optimizer.param_groups]
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            setattr(param, name, randn(*param.shape, dtype=torch.bfloat16).to(param.dtype))
        optimizer.step()
        optimizer.zero_grad()
    return params


@pytest.mark.parametrize(
    "ours, stock, extra",
    [
        (apex.FusedAdam, torch.optim.AdamW, {}),
        (apex.FusedAdam, torch.optim.AdamW, {"capturable": True}),
        (te.FusedAdam, torch.optim.Adam, {"adam_w_mode": False}),
        (apex.FusedSGD, torch.optim.SGD, {}),
    ],
)
def test_optimizers_follow_torch_optim(ours, stock, extra):
    params = [randn(5), randn(3, 700)]
    settings = {"lr": 0.01, "weight_decay": 0.1} | (
        {"momentum": 0.9, "nesterov": True} if "SGD" in stock.__name__ else {}
    )
    torch.testing.assert_close(
        train(ours(copy.deepcopy(params), **settings, **extra)), train(stock(params, **settings))
    )


@pytest.mark.parametrize("remainders", [False, True])
def test_megatrons_precision_aware_optimizer_resumes(remainders):
    def build(param):
        options = {"master_weights": True, "use_decoupled_grad": True, "store_param_remainders": remainders}
        return te.FusedAdam(params=[param], lr=1e-3, weight_decay=0.01, capturable=False, adam_w_mode=True, **options)

    param = randn(300, dtype=torch.bfloat16)
    [expected] = train(torch.optim.AdamW([param.float()], 1e-3))
    first, second = build(param), build(param)
    first.initialize_state(param)
    train(first, range(2), "decoupled_grad")
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(second, [2], "decoupled_grad")
    master = second.get_unscaled_state(param, "master_param")
    torch.testing.assert_close(
        (param.float().view(torch.int32) + master).view(torch.float32) if remainders else master, expected
    )
    assert second.param_groups[0]["step"] == 3 and param.decoupled_grad is None


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_capturable_optimizer_obeys_the_scaler(unscale_first):
    param, scaler = tensor([1]), torch.amp.GradScaler(DEVICE, 4.0)
    optimizer = apex.FusedAdam([param], 0.1, capturable=True)
    for grad in (inf, 1):
        param.grad = scaler.scale(tensor([grad]))
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update()
    assert_values(torch.cat([param, optimizer.state[param]["exp_avg"]]), [0.9, 0.1])
    assert scaler.get_scale() == 2


@pytest.mark.parametrize(
    "kind, option",
    [
        (apex.FusedAdam, {"amsgrad": True}),
        (apex.FusedAdam, {"master_weights": True}),
        (te.FusedAdam, {"master_weight_dtype": torch.half}),
        (te.FusedAdam, {"exp_avg_dtype": torch.uint8}),
    ],
)
def test_an_option_that_we_lack_names_itself(kind, option):
    with pytest.raises(RuntimeError, match=next(iter(option))):
        kind([randn(1)], **option)


def test_bad_lists_raise_the_vendors_error_too():
    with pytest.raises(RuntimeError, match="equally long"):
        te.multi_tensor_applier(te.multi_tensor_scale, flag(), [[randn(1)], []], 2.0)


def test_the_functions_only_write_a_parameter_that_has_a_master():
    lists = [*adam_lists(torch.bfloat16), [tensor([5])]]
    apply(te.multi_tensor_adam, flag(), lists, 0.125, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
    assert lists[1][0] == 4.875


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("kind, counts", [(apex.FusedAdam, [2, 2, 0]), (te.FusedAdam, [2, 2, 2])])
def test_groups_without_gradients_count_steps_as_in_the_source(kind, counts, capturable):
    used, idle = tensor([1]), tensor([1])
    optimizer = kind([{"params": [used]}, {"params": [idle]}, {"params": []}], capturable=capturable)
    used.grad = tensor([1])
    optimizer.step(), optimizer.step()
    assert [int(group.get("step", 0)) for group in optimizer.param_groups] == counts
    assert idle == 1 and (idle in optimizer.state) == (kind is te.FusedAdam)


def test_megatron_saves_and_loads_an_fp32_parameter_among_half_ones():
    """It loads placeholders, with int16 masters for all parameters and a plain step count, and then sets the state."""
    params = [tensor([1], torch.bfloat16), tensor([1])]
    first, second = (te.FusedAdam(params, 0.125, master_weights=True, store_param_remainders=True) for _ in range(2))
    for param in params:
        param.grad = torch.ones_like(param)
    first.step()
    saved = [{key: first.get_unscaled_state(param, key) for key in first.state[param]} for param in params]
    assert_values(saved[1]["master_param"], [0.875])
    blank = {"exp_avg": tensor([9]), "exp_avg_sq": tensor([9]), "master_param": tensor([9], torch.int16)}
    second.load_state_dict({"state": {0: blank, 1: blank}, "param_groups": first.state_dict()["param_groups"]})
    for param, state in zip(params, saved):
        for key, value in state.items():
            second.set_scaled_state(param, key, value)
    second.step()
    assert_values(torch.cat(params), [0.75, 0.75])


@pytest.mark.parametrize("kind", [apex.FusedAdam, te.FusedAdam])
def test_megatron_allocates_state_by_loading_unwritten_memory_before_the_first_step(kind):
    param = tensor([1])
    optimizer, unwritten = kind([param], 0.125), {"exp_avg": tensor([9]), "exp_avg_sq": tensor([-9])}
    optimizer.load_state_dict({"state": {0: unwritten}, "param_groups": optimizer.state_dict()["param_groups"]})
    for moment in optimizer.state[param].values():
        moment.zero_()
    param.grad = tensor([1])
    optimizer.step()
    assert_values(param, [0.875])
    assert optimizer.param_groups[0]["step"] == 1


def test_a_decoupled_gradient_of_another_size_is_refused_before_any_write():
    first, later = tensor([1]), tensor([1])
    optimizer = te.FusedAdam([{"params": [first]}, {"params": [later]}], 0.1, use_decoupled_grad=True)
    first.decoupled_grad, later.decoupled_grad = tensor([1]), tensor([1, 1])
    with pytest.raises(RuntimeError, match="decoupled_grad has 2"):
        optimizer.step()
    assert first == 1 and not optimizer.state


def test_megatrons_arguments_for_a_captured_optimizer():
    param = tensor([1])
    optimizer = te.FusedAdam([param], 0.1, capturable=True, store_param_remainders=True)
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0]["step"] = 0
    optimizer.load_state_dict(checkpoint)
    param.grad = tensor([1])
    optimizer.step()
    assert_values(param, [0.9])


def test_transformer_engines_state_accessors():
    param, narrow = tensor([1], torch.bfloat16), torch.bfloat16
    optimizer = te.FusedAdam([param], 0.125, master_weights=True, exp_avg_dtype=narrow, exp_avg_sq_dtype=narrow)
    optimizer.set_scaled_state(param, "master_param", tensor([5.001]))
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert_values(optimizer.get_unscaled_state(param, "master_param"), [4.876])
    assert optimizer.get_unscaled_state(param, "exp_avg", skip_unscale=True) is optimizer.state[param]["exp_avg"]
    widened = optimizer.get_unscaled_state(param, "exp_avg"), optimizer.state_dict()["state"][0]["exp_avg"]
    assert [x.dtype for x in (*widened, optimizer.state[param]["exp_avg"])] == [torch.float32, torch.float32, narrow]
    with pytest.raises(ValueError, match=r"keeps master_param as torch\.float32"):
        optimizer.set_scaled_state(param, "master_param", tensor([1], torch.int16))
    optimizer.initialize_state(param, False)
    assert [x.item() for x in optimizer.state[param].values()] == [0, 0, 4.875]


def test_fused_sgd_takes_its_rate_from_the_groups():
    param = tensor([1])
    with pytest.raises(ValueError, match="required optimization parameter lr"):
        apex.FusedSGD([param])
    optimizer = apex.FusedSGD([{"params": [param], "lr": 0.25}])
    param.grad, optimizer.most_recent_scale = tensor([4]), 4.0
    optimizer.step()
    assert param == 0.75 and optimizer.most_recent_scale == 1


@pytest.mark.parametrize(
    "kind, options, kept",
    [
        (apex.FusedSGD, {}, False),
        (apex.FusedAdam, {"set_grad_none": False}, False),
        (te.FusedAdam, {}, False),
        (te.FusedAdam, {"set_grad_none": False}, True),
    ],
)
def test_zero_grad_does_what_the_source_does(kind, options, kept):
    param = tensor([1])
    param.grad = tensor([1])
    kind([param], 0.1, **options).zero_grad()
    assert param.grad == 0 if kept else param.grad is None


def test_apexs_step_refuses_its_retired_arguments():
    param = tensor([1])
    param.grad, optimizer = tensor([1]), apex.FusedAdam([param], 0.1)
    with pytest.raises(RuntimeError, match="takes no grads"):
        optimizer.step(scale=2.0)
    optimizer.step(None, grads=None, scale=None)
    assert_values(param, [0.9])
