"""native_dropout, whose masks no table can predict."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import DEVICE, on, randn, served


def dropout(x, p=0.25):
    return torch.native_dropout(x, p, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("p", [0.0, 0.1, 0.75])
def test_values_gradients_and_rate(p, dtype):
    x = randn(301, 200, dtype=dtype).t().requires_grad_()
    with served("native_dropout", "native_dropout_backward", real_tiles=True):
        y, kept = dropout(x, p)
        y.backward(torch.ones_like(y))
    assert y.stride() == kept.stride() == torch.empty_like(x).stride()
    torch.testing.assert_close(y, (x.double() * kept / (1 - p)).to(dtype))
    torch.testing.assert_close(x.grad, (kept.double() / (1 - p)).to(dtype))
    assert abs(kept.double().mean() - (1 - p)) <= 5 * (p * (1 - p) / x.numel()) ** 0.5


def test_neighbours_blocks_and_calls_are_independent():
    with served("native_dropout"):
        first, second = (dropout(randn(1 << 16), 0.5)[1] for _ in range(2))
    for other in (second, *(first.roll(shift) for shift in (1, 2, 4, 1024))):
        assert abs((first == other).double().mean() - 0.5) < 0.01


def test_a_seed_repeats_the_mask():
    x, masks = randn(1000), []
    with served("native_dropout"):
        for seed in (2**64 - 1, 2**64 - 1, 1):
            torch.manual_seed(seed)
            masks.append(dropout(x)[1])
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])


def test_other_generators_and_the_global_one_stay_apart():
    state = torch.get_device_module(DEVICE).get_rng_state if DEVICE != "cpu" else torch.get_rng_state
    before = state()
    with on():
        drawn = [torch.randn(9, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)) for _ in range(2)]
    assert torch.equal(*drawn) and torch.equal(before, state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(reentrant):
    x = torch.ones(1000, device=DEVICE, requires_grad=True)
    with served("native_dropout", "native_dropout_backward"):
        y = checkpoint(lambda x: dropout(x)[0], x, use_reentrant=reentrant)
        y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_again(monkeypatch):
    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    x, graph, masks = randn(1000), torch.cuda.CUDAGraph(), []
    with served("native_dropout"), torch.cuda.graph(graph):
        kept = dropout(x)[1]
    for seed in (3, None, 3):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        masks.append(kept.clone())
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])
