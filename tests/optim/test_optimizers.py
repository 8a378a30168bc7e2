"""torch.optim's own optimizers, unchanged, on our kernels."""

import copy
from math import inf

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import tritops
from tests.optim.optim_support import settings_of
from tests.support import DEVICE, ON_GPU, assert_values, on, randn, served, tensor

FUSED = {torch.optim.Adam: "_fused_adam_", torch.optim.AdamW: "_fused_adamw_", torch.optim.SGD: "_fused_sgd_"}


def with_grads(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def adam_step(params, kind=torch.optim.Adam, **settings):
    optimizer = kind(params, lr=0.1, fused=True, **settings)
    with served(FUSED[kind]):
        optimizer.step()
    return optimizer


def train(kind, settings, params, grads):
    params = [param.clone() for param in params]
    optimizer = kind(params, **copy.deepcopy(settings))
    for step in grads:
        with_grads(params, [grad.to(param.dtype, copy=True) for param, grad in zip(params, step)])
        optimizer.step()
    return params, [{k: v for k, v in optimizer.state[p].items() if k != "step"} for p in params]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_pytorchs_optimizer_table:
        table = [
            pytest.param(info.optim_cls, settings, way, id=f"{info.optim_cls.__name__}-{way}-{index}")
            for info in optim_db
            for way in ("foreach", "fused")
            if way in info.supported_impls and (way == "foreach" or info.optim_cls in FUSED)
            for index, settings in settings_of(info, metafunc.config)
        ]
        metafunc.parametrize("kind, settings, implementation", table)


def test_pytorchs_optimizer_table(kind, settings, implementation, request):
    is_full = ON_GPU or request.config.getoption("--full")
    params = [randn(3, 5), randn(1), randn(2, 2100)][: 2 + is_full]
    grads = [[torch.randn_like(param) for param in params] for _ in range(2 + is_full)]
    settings = {**settings, implementation: True}
    try:
        expected = train(kind, settings, params, grads)
    except (RuntimeError, ValueError, AssertionError) as error:
        with on("_f*"), pytest.raises(type(error)):
            train(kind, settings, params, grads)
        return
    with on(["_foreach_*", *FUSED.values()]):
        results = train(kind, settings, params, grads)
    torch.testing.assert_close(results, expected)
    assert any(record.served for record in tritops.stats().values())
    assert implementation != "fused" or not any(record.handed_back for record in tritops.stats().values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", FUSED)
def test_fused_steps_in_other_dtypes(kind, dtype):
    params = [randn(4100, dtype=dtype)]
    grads = [[randn(4100, dtype=dtype).abs() + 0.5]]
    settings = {"lr": 0.1, "weight_decay": 0.1, **({"momentum": 0.9} if kind is torch.optim.SGD else {"amsgrad": True})}
    wide = train(kind, settings, [params[0].double()], grads)[0][0]
    with served(FUSED[kind]):
        result = train(kind, {**settings, "fused": True}, params, grads)[0][0]
    torch.testing.assert_close(result, wide.to(dtype))


@pytest.mark.parametrize("sizes", [[4, 0], [0 if index in (29, 35) else 3 for index in range(80)]])
def test_empty_members(sizes):
    params = [torch.ones(size, device=DEVICE) for size in sizes]
    adam_step(with_grads(params, [torch.ones_like(param) for param in params]))
    assert_values(torch.cat(params), [0.9] * sum(sizes))


def test_misaligned_views_leave_their_neighbours():
    buffer = torch.ones(5000, device=DEVICE)
    adam_step(with_grads([buffer[1:4100]], [torch.ones(5000, device=DEVICE)[3:4102]]))
    assert_values(buffer, [1] + [0.9] * 4099 + [1] * 900)


def test_a_gradient_in_another_layout():
    param = torch.zeros(2, 2, device=DEVICE)
    adam_step(with_grads([param], [tensor([[1, 1], [-1, -1]]).t()]))
    assert_values(param.flatten(), [-0.1, 0.1, -0.1, 0.1])


@pytest.mark.parametrize("kind, value, mean", [(torch.optim.Adam, 0.9, 0.15), (torch.optim.AdamW, 0.85, 0.1)])
def test_the_two_kinds_of_decay(kind, value, mean):
    [param] = with_grads([tensor([1])], [tensor([1])])
    optimizer = adam_step([param], kind, weight_decay=0.5)
    assert_values(torch.cat([param, optimizer.state[param]["exp_avg"]]), [value, mean])


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("grad", [8, inf])
def test_a_scaled_step_unscales_once_or_is_skipped(grad, by_hand):
    [param] = with_grads([tensor([1, 1])], [tensor([grad, 8])])
    optimizer, scaler = torch.optim.Adam([param], 0.1, fused=True), torch.amp.GradScaler(DEVICE, init_scale=4)
    scaler.scale(tensor(0))
    with served("_fused_adam_", "_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"):
        if by_hand:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    state = optimizer.state[param]
    found = torch.stack([param[1], state["exp_avg"][1], state["step"], tensor(scaler.get_scale())])
    assert_values(found, [1, 0, 0, 2] if grad == inf else [0.9, 0.2, 1, 4])
    assert grad == inf or param.grad[1] == 2


def test_each_parameter_has_its_own_step_count():
    def run(**settings):
        params = with_grads([tensor([1]), tensor([1])], [tensor([1]), None])
        optimizer = torch.optim.Adam(params, 0.1, **settings)
        optimizer.step()
        with_grads(params, [tensor([3]), tensor([2])])
        optimizer.step()
        return params

    with served("_fused_adam_"):
        results = run(fused=True)
    torch.testing.assert_close(results, run(foreach=False))


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_captured_step_follows_a_tensor_learning_rate(warm):
    [param] = with_grads([torch.ones(11 + warm, device=DEVICE)], [torch.ones(11 + warm, device=DEVICE)])
    lr, graph = tensor(0.1), torch.cuda.CUDAGraph()
    optimizer = torch.optim.Adam([param], lr, fused=True, capturable=True)
    if not warm:
        optimizer.step()
    with served("_fused_adam_"):
        if warm:
            optimizer.step()
        with torch.cuda.graph(graph):
            optimizer.step()
        for _ in range(6):  # Other addresses evict every cached table.
            adam_step(with_grads([torch.ones_like(param)], [torch.ones_like(param)]))
    graph.replay()
    lr.fill_(0.01)
    graph.replay()
    assert_values(param, [0.79] * len(param))


@pytest.mark.gpu
def test_a_step_on_a_side_stream_waits_for_that_stream():
    [param] = with_grads([torch.ones(77, device=DEVICE)], [torch.zeros(77, device=DEVICE)])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        param.grad.fill_(1)
        adam_step([param])
    torch.cuda.synchronize()
    assert_values(param, [0.9] * 77)
