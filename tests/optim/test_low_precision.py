"""Stochastically rounded bf16 weights, and block-wise 8-bit moments."""

import copy
import functools
import io
import pickle
import runpy
from math import inf, nan
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.optim import optim_support
from tests.optim.optim_support import kernels
from tests.optim.test_formulas import close, exact, params_of, set_grads, train
from tests.support import DEVICE, examples
from tritops import optim
from tritops.compat import apex
from tritops.ops.optim import rounding

BF16, INT8 = torch.bfloat16, torch.int8
BOTH = {"stochastic_rounding": True, "moment_dtype": INT8}
device = optim_support.device

KINDS = {
    "AdamW": optim.AdamW,
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True),
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.9),
    "Lamb": optim.Lamb,
    "NovoGrad": optim.NovoGrad,
    "Lion": optim.Lion,
}
each = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def make_params(device, dtype=BF16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in ((3, 100), (), (0,))]


def everything(optimizer):
    return [params_of(optimizer), optimizer.state_dict()["state"]]


def decoded(optimizer, param, key):
    state = optimizer.state[param]
    return rounding.torch_dequantize(state[f"{key}_codes"], state["moment_scales"][int(key == "exp_avg_sq")])


def assert_agree(ours, fallback):
    """Their fp32 values differ in the last bits, so that now and then one is rounded up and the other down."""
    for param, other in zip(params_of(ours), params_of(fallback), strict=True):
        mine, theirs = ours.state[param] | {"": param}, fallback.state[other] | {"": other}
        assert mine.keys() == theirs.keys()
        for key, expected in theirs.items():
            if expected.dtype.itemsize > 2:
                close(mine[key], expected)
            else:
                bits = torch.int16 if expected.is_floating_point() else expected.dtype
                distance = (mine[key].cpu().view(bits).int() - expected.view(bits).int()).abs()
                assert (distance <= 1).all() and distance.sum() <= 1 + expected.numel() // 500, key


def second_step(kind, params, **options):
    """An optimizer that has taken one step in PyTorch's ops, and a copy of it for `params`."""
    tritops.reset_stats()
    fallback = train(kind([param.to("cpu", copy=True).contiguous() for param in params], lr=0.01, **options), [0])
    ours = kind([param.copy_(other) for param, other in zip(params, params_of(fallback))], lr=0.01, **options)
    ours.load_state_dict(fallback.state_dict())
    train(fallback, [1])
    assert not tritops.stats()
    return ours, fallback


@each
@pytest.mark.parametrize("options", [{"stochastic_rounding": True}, BOTH], ids=["bf16", "int8"])
def test_the_kernel_agrees_with_the_fallback(kind, options):
    ours, fallback = second_step(kind, make_params(DEVICE), **options)
    with kernels():
        assert_agree(train(ours, [1]), fallback)


@examples(8)
@given(
    st.sampled_from([(BF16, BOTH), (torch.float32, {}), (torch.float64, {}), (torch.half, {"master_weights": True})]),
    st.lists(st.tuples(st.sampled_from([0, 1, 128, 129, 512, 700]), st.sampled_from("cto")), min_size=1, max_size=2),
)
def test_codes_of_any_shapes_strides_and_dtypes(storage, members):
    """A member is contiguous, transposed or at an odd offset. Its blocks are those of the contiguous one."""
    layouts = {"c": lambda x: x[1:].clone().view(-1, 2), "t": lambda x: x[1:].view(2, -1).t()}
    layouts["o"] = lambda x: x[1:].view(-1, 2)
    torch.manual_seed(0)
    params = [layouts[layout](torch.randn(2 * rows + 1, device=DEVICE).to(storage[0])) for rows, layout in members]
    ours, fallback = second_step(optim.AdamW, params, **{"moment_dtype": INT8} | storage[1])
    with kernels():
        assert_agree(train(ours, [1]), fallback)


def test_codes_on_a_device_without_tables():
    ours, fallback = second_step(
        optim.AdamW, [torch.ones(size, dtype=BF16, device=DEVICE) for size in (3, 2500)], **BOTH
    )
    with tritops.enabled([], backend="enflame", rehearse=True):
        assert_agree(train(ours, [1]), fallback)
    assert tritops.stats()["optim_adam_"] == tritops.OpStats(1)


def test_small_updates_count_on_average_with_noise_of_their_own(device):
    """The weight and the momentum each lie a quarter of the way from 1 to the next bf16 value."""
    param = torch.ones(4096, dtype=BF16, device=device)
    optimizer = optim.SGD([param], 2**-9, momentum=2**-9, stochastic_rounding=True)
    optimizer.state[param].update(step=1, momentum_buffer=-param)
    param.grad = -param
    optimizer.step()
    went_up = torch.stack([param > 1, optimizer.state[param]["momentum_buffer"] < -1]).float()
    four_deviations = 4 * 4096**-0.5
    assert ((went_up.mean(1) - 0.25).abs() < four_deviations * (3 / 16) ** 0.5).all()
    assert went_up.corrcoef()[0, 1].abs() < four_deviations and set(param.tolist()) == {1, 1 + 2**-7}


def test_codes_are_near_and_right_on_average(device):
    """The blocks differ in magnitude, and each has a large first gradient, followed by equal ones."""
    param, sizes = torch.zeros(8, 256, device=device), 10.0 ** torch.arange(-8, 8, 2, device=device)[:, None]
    param.grad = torch.tensor([-1.0] + [0.3] * 255, device=device) * sizes
    optimizer = optim.Adam([param], betas=(0.0, 0.0), moment_dtype=INT8)
    optimizer.step()
    for key, power, spacing in ("exp_avg", 1, 2 / (127 * 0.3**0.5)), ("exp_avg_sq", 2, 4 / (255 * 0.3**0.5)):
        error = decoded(optimizer, param, key) / param.grad**power - 1
        assert error.abs().max() < spacing and error.mean().abs() < 4 * (spacing / 2) / error.numel() ** 0.5


def test_a_small_second_moment_beside_a_large_one_does_not_vanish(device):
    param = torch.zeros(256, device=device)
    param.grad = torch.tensor([1e4, 0] + [1e-3] * 254, device=device)
    optimizer = optim.Adam([param], moment_dtype=INT8)
    optimizer.step()
    assert (decoded(optimizer, param, "exp_avg_sq") > 0).tolist() == (param.grad != 0).tolist()


@pytest.mark.parametrize("value", [inf, nan])
def test_a_moment_that_is_not_finite_stays_so_and_spoils_only_its_block(value, device):
    param = torch.zeros(300, device=device)
    param.grad = torch.tensor([value] + [1] * 299, device=device)
    optimizer = optim.Adam([param], moment_dtype=INT8)
    optimizer.step()
    assert decoded(optimizer, param, "exp_avg").isfinite().tolist() == [False] * 256 + [True] * 44


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Lamb])
def test_a_skipped_step_changes_nothing(kind, device):
    optimizer, scaler = train(kind(make_params(device), 0.1, **BOTH), [0]), optim.GradScaler(device)
    before = copy.deepcopy(everything(optimizer))
    set_grads(optimizer, 1, scaler.scale(torch.tensor(inf, device=device)).item())
    scaler.step(optimizer)
    exact(everything(optimizer), before)


@each
@pytest.mark.parametrize("options, version", [({"stochastic_rounding": True}, 1), (BOTH, 2)], ids=["bf16", "int8"])
def test_resuming_is_exact(kind, options, version, where="cpu"):
    first, file = train(kind(make_params(where), lr=0.01, **options), range(2)), io.BytesIO()
    torch.save(first.state_dict(), file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    second, third = kind(copy.deepcopy(params_of(first)), **options), pickle.loads(pickle.dumps(first))
    second.load_state_dict(checkpoint)
    assert checkpoint["tritops_version"] == version
    expected = everything(train(first, [2, 3]))
    exact([everything(train(other, [2, 3])) for other in (second, third)], [expected] * 2)


def test_resuming_is_exact_on_our_kernels():
    with kernels():
        test_resuming_is_exact(optim.AdamW, BOTH, 2, DEVICE)


@pytest.mark.parametrize("route", ["checkpoint", "state"])
def test_moments_go_from_floats_to_codes_and_back(route):
    [param, *_] = params = make_params("cpu", torch.float32)
    stock, narrow, wide = torch.optim.Adam(params), optim.Adam(params, moment_dtype=INT8), optim.Adam(params)
    exp_avg = train(stock, [0]).state[param]["exp_avg"].clone()
    for source, target in (stock, narrow), (narrow, wide):
        if route == "checkpoint":
            target.load_state_dict(source.state_dict())
        else:
            target.state, scaler = source.state, optim.GradScaler("cpu")
            set_grads(target, 0, scaler.scale(torch.tensor(inf)).item())
            scaler.step(target)
        assert ("exp_avg" in target.state[param]) != ("exp_avg_codes" in target.state[param]) == (target is narrow)
    assert wide.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"} and wide.state_dict()["tritops_version"] == 1
    close(wide.state[param]["exp_avg"], exp_avg, rtol=0, atol=exp_avg.abs().max() / 127)


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("moment_scales", None, "moment_scales must be .* missing"),
        ("moment_scales", torch.ones(3, 2), r"moment_scales must be torch.float32 of shape \(3, 1\)"),
        ("exp_avg_sq_codes", torch.ones((), dtype=INT8), "exp_avg_sq_codes must be torch.uint8"),
        ("exp_avg_codes", torch.ones(2, dtype=INT8), r"exp_avg_codes must be torch.int8 of shape \(\)"),
    ],
)
def test_damaged_codes_are_refused_and_change_nothing(key, value, cause):
    optimizer = train(optim.Adam(make_params("cpu"), **BOTH), [0])
    damaged = copy.deepcopy(optimizer.state_dict())
    before = copy.deepcopy(everything(train(optimizer, [1])))
    damaged["state"][1][key] = value
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(damaged)
    exact(everything(optimizer), before)


def test_an_optimizer_that_knows_no_codes_refuses_them():
    checkpoint = train(KINDS["SGD"](params := make_params("cpu"), **BOTH), [0]).state_dict()
    with pytest.raises(ValueError, match="format 2"):
        apex.FusedSGD(params, lr=0.1, momentum=0.9).load_state_dict(checkpoint)


@pytest.mark.parametrize(
    "kind, dtype, options, cause",
    [
        (optim.Adam, BF16, {"stochastic_rounding": True, "master_weights": True}, "only one of them"),
        (optim.Lion, torch.half, {"stochastic_rounding": True}, "float16 ones need master_weights"),
        (optim.RMSprop, BF16, {"moment_dtype": INT8, "centered": True}, "8 bits are too few"),
    ],
)
def test_what_cannot_work_is_refused(kind, dtype, options, cause):
    params = make_params("cpu", dtype)
    with pytest.raises(ValueError, match=cause):
        train(kind(params, **options), [0])
    exact(params, make_params("cpu", dtype))


def test_training_converges_as_in_fp32_where_plain_bf16_does_not(pytestconfig):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "low_precision.py"))
    steps = 1000 if pytestconfig.getoption("--full") else 80
    *rounded, plain = (example["train"](*storage, steps, DEVICE) for storage in example["FORMATS"].values())
    assert max(rounded) - min(rounded) < 0.01 and plain > max(rounded) + 0.1


def test_adagrad_shares_all_of_its_state():
    weight = torch.ones(300, dtype=torch.bfloat16, requires_grad=True)
    optimizer = optim.Adagrad([weight], master_weights=True, moment_dtype=torch.int8)
    optimizer.share_memory()
    assert len(optimizer.state[weight]) == 4 and all(x.is_shared() for x in optimizer.state[weight].values())
