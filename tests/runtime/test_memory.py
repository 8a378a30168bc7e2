"""What the library caches on a device lies in memory of its own, never in a pool of the user's."""

import gc

import pytest
import torch

import tritops
from tests.support import DEVICE, on, randn, served, setting
from tritops.runtime.execution.platform import Interpreter


def test_evicted_tables_are_used_again(monkeypatch):
    """Each call has a table of its own, and together they would fill several chunks."""
    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    platform, reserved = type(setting().target.platform), []
    monkeypatch.setattr(platform, "reserve", lambda *a, real=platform.reserve: reserved.append(a) or real(*a))
    if platform is Interpreter:
        monkeypatch.setattr(platform, "launch", lambda *_: None)
    members = list(randn(1300, 4))
    with served("_foreach_mul_"):
        for first in range(900):
            torch._foreach_mul_(members[first : first + 400], 2)
    assert len(reserved) <= 1


@pytest.mark.gpu
def test_a_memory_pool_can_be_freed(executor):
    members, pool = [randn(size) for size in (3, 77_777, 501)], torch.cuda.MemPool()
    expected, identity = torch.stack(torch._foreach_norm(members)), pool.id
    with served("_foreach_norm"):
        with torch.cuda.use_mem_pool(pool):
            torch._foreach_norm(members)
        assert pool.snapshot() and not any(segment["active_size"] for segment in pool.snapshot())
        del pool
        gc.collect(), torch.cuda.empty_cache()
        assert identity not in [segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()]
        torch.testing.assert_close(torch.stack(torch._foreach_norm(members)), expected)


@pytest.mark.gpu
def test_reduce_overhead_mode(executor):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).to(DEVICE), randn(8, 64)

    def function(x):
        y = model(x)
        return y.square().mean() + torch.ops.tests.total_norm([y.detach(), x * 2])

    expected = torch.autograd.grad(loss := function(x), list(model.parameters())), loss
    torch._dynamo.reset()
    with on():
        compiled = torch.compile(function, mode="reduce-overhead")
        for _ in range(4):  # A warm-up, a recording and replays.
            model.zero_grad()
            (loss := compiled(x)).backward()
            torch.testing.assert_close(
                ([param.grad for param in model.parameters()], loss), expected, atol=1e-4, rtol=1e-4
            )
    assert tritops.stats()["_foreach_norm"].served >= 2


@torch.library.custom_op("tests::total_norm", mutates_args=())
def total_norm(members: list[torch.Tensor]) -> torch.Tensor:
    """The compiler cannot see into it, so our kernel runs while its graph's pool is open."""
    return torch.stack(torch._foreach_norm(members)).sum()


total_norm.register_fake(lambda members: members[0].new_empty(()))
