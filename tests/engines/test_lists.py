"""The multi-tensor engine, through AMP's ops, norms and foreach arithmetic."""

import threading
import weakref
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.oracle import check
from tests.support import DEVICE, ON_GPU, assert_values, on, randn, served, tensor

aten = torch.ops.aten
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def unscale(grads, inverse_scale, flag=0.0):
    found_inf, inverse_scale = tensor([flag]), tensor(inverse_scale)
    with served(UNSCALE):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, inverse_scale)
    return found_inf.item()


@st.composite
def members(draw, dtypes=(torch.float32, torch.float16, torch.float64)):
    """Empty, misaligned, transposed and gapped members, around the length of a chunk."""
    tensors = []
    for size in draw(st.lists(st.sampled_from([0, 1, 6, 1022, 1024, 1026, 3072]), min_size=1, max_size=5)):
        base = randn(2 * size + 4, dtype=draw(st.sampled_from(dtypes)))
        layouts = base[:size], base[1 : size + 1], base[: 2 * size : 2], base[: size // 2 * 2].view(2, size // 2).t()
        tensors.append(layouts[draw(st.integers(0, 3))])
    return tensors


@given(members(), st.sampled_from([0.25, 1.0]), st.sampled_from([1.0, inf, nan]))
def test_unscale_matches_pytorch(grads, inverse_scale, last):
    if grads[-1].numel():
        grads[-1][(-1,) * grads[-1].ndim] = last
    overload = aten._amp_foreach_non_finite_check_and_unscale_.default
    assert check(overload, grads, tensor([0]), tensor(inverse_scale), real_tiles=True) == "served"


@given(members(), st.sampled_from([1, 2, inf]))
def test_norms_match_pytorch(tensors, order):
    outcome = check(aten._foreach_norm.Scalar, tensors, order, real_tiles=True)
    assert outcome == ("raised" if order == inf and not all(x.numel() for x in tensors) else "served")


@given(members())
def test_foreach_forms_match_pytorch(tensors):
    others, scalars = [torch.randn_like(x) for x in tensors], [0.5 + index for index in range(len(tensors))]
    calls = [
        (aten._foreach_mul_.Scalar, 0.3),
        (aten._foreach_mul_.Tensor, tensor(0.3)),
        (aten._foreach_mul_.ScalarList, scalars),
        (aten._foreach_mul_.List, tensors),
        (aten._foreach_addcmul.ScalarList, others, others, scalars),
        (aten._foreach_copy_.default, [x.float() for x in others]),
    ]
    for overload, *rest in calls:
        assert check(overload, tensors, *rest, real_tiles=True) == "served"


def test_the_flag_tests_the_input_and_is_never_cleared():
    grad = tensor([3e38])
    assert unscale([grad], 4.0) == 0
    assert_values(grad, [inf])
    assert unscale([tensor([1])], 4.0, flag=1.0) == 1


def test_a_tiny_inverse_scale_is_not_rounded_to_fp16():
    grad = tensor([60000], torch.float16)
    unscale([grad], 2.0**-26)
    assert_values(grad, [0.000894])


def test_unscale_takes_bf16():
    grad = tensor([8, inf], torch.bfloat16)
    assert unscale([grad], 0.25) == 1
    assert_values(grad, [2, inf])


@pytest.mark.parametrize("scale, streak, found_inf", [(4, 0, 0), (4, 2, 0), (4, 2, 1), (3e38, 2, 0), (0.1, 1, 1)])
def test_update_scale_matches_pytorch(scale, streak, found_inf):
    state = tensor(scale), tensor(streak, torch.int32), tensor([found_inf])
    assert check(aten._amp_update_scale_.default, *state, 2.1, 0.3, 3) == "served"


def test_norms_of_empty_members():
    with served("_foreach_norm"):
        norms = torch._foreach_norm([tensor(values) for values in ([3, 4], [], [], [5, 12])])
    assert_values(torch.stack(norms), [5, 0, 0, 13])


def test_a_long_list_takes_one_launch_for_each_pass(launches, request):
    """Apex needs a launch for every 110 members."""
    count, norm = (5000, 141.42136) if ON_GPU or request.config.getoption("--full") else (400, 40)
    ones = list(torch.ones(count, 4, device=DEVICE))
    with served("_foreach_norm", real_tiles=True):
        norms = torch._foreach_norm(ones)
    assert_values(torch.stack(norms).norm(), norm)
    assert len(launches) == 2


def test_results_are_never_in_a_cached_buffer():
    x = tensor([3, 4])
    with served("_foreach_norm"):
        first, second = torch._foreach_norm([x]), torch._foreach_norm([x.mul_(2)])
    assert (first[0], second[0]) == (5, 10)


def test_addresses_may_move_and_come_back():
    places = [[tensor([1, 2]), tensor([3])] for _ in range(7)]
    with served("_foreach_mul_"):
        for place in places * 2 + places[-2:]:
            torch._foreach_mul_(place, 2)
    assert [place[1].item() for place in places] == [12] * 5 + [24] * 2


def test_the_cache_keeps_no_tensor_alive():
    x = randn(5)
    storage = weakref.ref(x.untyped_storage())
    with served("_foreach_mul_"):
        torch._foreach_mul_([x], 2)
        del x
        assert storage() is None


def test_a_tensor_that_is_listed_twice_is_handed_back():
    x = tensor([1])
    with on("_foreach_mul_"):
        torch._foreach_mul_([x, x], 2)
    assert tritops.stats()["_foreach_mul_"].reasons == {"operands overlap": 1}


def test_lists_of_unequal_length_raise_and_write_nothing():
    x = tensor([1])
    with on("_foreach_mul_"), pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_mul_([x], [x, x])
    assert x == 1


def test_foreach_advances_version_counters():
    y = randn(3).requires_grad_().exp()
    with served("_foreach_mul_"), torch.no_grad():
        torch._foreach_mul_([y], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_threads_share_a_plan_but_not_their_addresses():
    lists = [[tensor([0, 0]), tensor([0])] for _ in range(6)]

    def work(tensors, amount):
        for _ in range(20):
            torch._foreach_add_(tensors, amount)

    threads = [threading.Thread(target=work, args=(tensors, 4.0 + k)) for k, tensors in enumerate(lists)]
    with served("_foreach_add_"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [tensors[1].item() for tensors in lists] == [20 * (4 + k) for k in range(6)]
    assert tritops.stats()["_foreach_add_"].served == 120


@pytest.mark.gpu
def test_a_member_past_two_to_the_31():
    huge = torch.zeros(2**31 + 1, dtype=torch.bfloat16, device=DEVICE)
    huge[-1] = 1.5
    with served("_foreach_mul_", "_foreach_norm"):
        torch._foreach_mul_([huge], 2)
        assert torch._foreach_norm([huge])[0] == 3


@pytest.mark.gpu
def test_new_addresses_do_not_wait_for_the_device():
    places = [list(torch.ones(20_000, 4, device=DEVICE)) for _ in range(3)]
    with served("_foreach_mul_"):
        torch._foreach_mul_(places[0], 2)
        torch._foreach_mul_(places[1], 2)
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        torch._foreach_mul_(places[2], 2)
        assert not torch.cuda.current_stream().query()
    assert (torch.stack(places[2]) == 2).all()


@pytest.mark.gpu
def test_extra_memory_is_under_a_hundredth_of_the_list():
    tensors = [randn(size) for size in [1 << 22, 768] * 10]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with served("_foreach_norm", "_fused_adam_"):
        torch._foreach_norm(tensors[:10])
        settings = {
            "lr": 0.1,
            "beta1": 0.9,
            "beta2": 0.9,
            "weight_decay": 0,
            "eps": 1,
            "amsgrad": False,
            "maximize": False,
        }
        torch._fused_adam_(*(tensors[k : k + 4] for k in range(0, 16, 4)), [], [tensor(1)] * 4, **settings)
    unscale(tensors, 0.5)
    assert torch.cuda.max_memory_allocated() - before < sum(x.nbytes for x in tensors) / 100
