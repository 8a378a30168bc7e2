"""FlagGems' directly called ops, and `pointwise_dynamic`."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from triton.language.extra import libdevice

import tritops
from tests.compat.calls import axpy
from tests.engines.test_properties import shapes, views
from tests.support import BACKEND, DEVICE, examples, fused_by_us, randn, served, tensor
from tritops.compat import flag_gems
from tritops.compat.gems import arguments
from tritops.dispatch import switch
from tritops.runtime import torch_private


@pytest.fixture(autouse=True)
def _vendor(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", BACKEND)


DIRECT = {
    "add": ("add", lambda f, x: f(x, 2, alpha=3), lambda x: x + 6),
    "mul_": ("mul_", lambda f, x: f(x.clone(), x), torch.square),
    "pow_tensor_scalar": ("pow", lambda f, x: f(x, 3), lambda x: x**3),
    "where_self": ("where", lambda f, x: f(x > 0, x, -x), torch.abs),
    "sum_dim": ("sum", lambda f, x: f(x, [1], True), lambda x: x.sum(1, True)),
    "var_dim": ("var", lambda f, x: f(x, 1), lambda x: x.var(1)),
    "var": ("var", lambda f, x: f(x, 0), lambda x: x.var(0)),
    "cumsum": ("cumsum", lambda f, x: f(x), lambda x: x.cumsum(1)),
    "softmax": ("_softmax", lambda f, x: f(x, 0), lambda x: x.softmax(0)),
    "log_softmax_out": ("_log_softmax", lambda f, x: f(x, 1, out=x.clone()), lambda x: x.log_softmax(1)),
    "layer_norm": ("native_layer_norm", lambda f, x: f(x, [8], x[0])[0], lambda x: F.layer_norm(x, [8], x[0])),
    "batch_norm": (
        "native_batch_norm",
        lambda f, x: f(x, training=True)[0],
        lambda x: F.batch_norm(x, None, None, training=True),
    ),
    "instance_norm": ("native_batch_norm", lambda f, x: f(x[None]), lambda x: F.instance_norm(x[None])),
    "cross_entropy_loss": (
        "_log_softmax",
        lambda f, x: f(x, x.argmax(1), None, "sum"),
        lambda x: F.cross_entropy(x, x.argmax(1), reduction="sum"),
    ),
    "rms_norm": (None, lambda f, x: f(x / 999, [8], x[0]), lambda x: F.rms_norm(x / 999, [8], x[0], 1e-5)),
}


@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_call_is_ours_and_leaves_tritops_off(name):
    (leaf, call, expected), x = DIRECT[name], randn(5, 8)
    result = call(getattr(flag_gems, name), x)
    assert switch.current() is None and (leaf is None or tritops.stats()[leaf].served == 1)
    torch.testing.assert_close(result, expected(x))


# Calls that fit FlagGems' signatures and not ATen's. `x` is (4, 4), and `i` has its rows' indices.
SPELLINGS = {
    "index_add": ("index_add", lambda f, x, i: f(x, 0, i, x, 2), lambda x, i: x.index_add(0, i, x, alpha=2)),
    "baddbmm": ("baddbmm", lambda f, x, i: f(x, x[None], x.T[None], 6, 2), lambda x, i: (6 * x + 2 * x @ x.T)[None]),
    "logcumsumexp": ("_logcumsumexp", lambda f, x, i: f(inp=x, dtype=None), lambda x, i: x.logcumsumexp(1)),
    "randint": ("random_", lambda f, x, i: f(1, (4,), generator=None, out=None), lambda x, i: i * 0),
    "randint_like": ("random_", lambda f, x, i: f(i, high=1), lambda x, i: i * 0),
    "addcdiv": ("addcdiv", lambda f, x, i: f(x, x, x, 3), lambda x, i: x + 3),
    "div_mode": ("div", lambda f, x, i: f(x, 2, "floor"), lambda x, i: x // 2),
    "aminmax": ("aminmax", lambda f, x, i: f(x, 1, True, out=None)[1], lambda x, i: x.amax(1, True)),
    "scatter": ("scatter", lambda f, x, i: f(x, 1, i[None], x, None), lambda x, i: x.scatter(1, i[None], x)),
    "amax": ("amax", lambda f, x, i: f(x, None), lambda x, i: x.max()),
    "roll": ("roll", lambda f, x, i: f(x, 1, dims=None), lambda x, i: x.roll(1)),
    "sum_dim": ("sum", lambda f, x, i: f(inp=x, keepdim=True), lambda x, i: x.sum().view(1, 1)),
    "argmax": ("argmax", lambda f, x, i: f(x, 0, dtype=None), lambda x, i: x.argmax(0)),
    "avg_pool2d": ("avg_pool2d", lambda f, x, i: f(x[None], 2, None), lambda x, i: F.avg_pool2d(x[None], 2)),
    "sub": ("sub", lambda f, x, i: f(B=x, A=x.T, alpha=2), lambda x, i: x.T - 2 * x),
    "clamp": ("clamp", lambda f, x, i: f(x, maxi=0), lambda x, i: x.clamp(max=0)),
    "polygamma": ("polygamma", lambda f, x, i: f(A=x.exp(), n=1), lambda x, i: x.exp().polygamma(1)),
    "nonzero": ("nonzero", lambda f, x, i: f(i, as_tuple=False), lambda x, i: i.nonzero()),
    "arange": ("arange", lambda f, x, i: f(end=4, device=None), lambda x, i: i.flip(0)),
    "conv2d": (
        "convolution",
        lambda f, x, i: f(x[None, None], x[None, None], None, 2, 1),
        lambda x, i: F.conv2d(x[None, None], x[None, None], None, 2, 1),
    ),
    "upsample_nearest1d": (
        "upsample_nearest1d",
        lambda f, x, i: f(input=x[None], output_size=[8]),
        lambda x, i: x[None].repeat_interleave(2, 2),
    ),
    "binary_cross_entropy": (
        "binary_cross_entropy",
        lambda f, x, i: f(x.sigmoid(), x.T.sigmoid(), None, "none"),
        lambda x, i: F.binary_cross_entropy(x.sigmoid(), x.T.sigmoid(), reduction="none"),
    ),
    "nll_loss_forward": ("nll_loss_forward", lambda f, x, i: f(x, i)[0], F.nll_loss),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_flag_gems_signatures_bind(name):
    (leaf, call, expected), x, i = SPELLINGS[name], randn(4, 4), tensor([3, 2, 1, 0], torch.int64)
    with served(leaf):
        result = call(getattr(flag_gems, name), x, i)
    torch.testing.assert_close(result, expected(x, i))


def test_out_goes_by_position():
    x, i = randn(1, 4, 4), tensor([[[3, 2, 1, 0]] * 4], torch.int64)
    outs = [torch.empty_like(x) for _ in range(3)]
    with served("exp", "bmm", "gather"):
        results = flag_gems.exp_out(x, outs[0]), flag_gems.bmm_out(x, x, outs[1]), flag_gems.gather(x, 2, i, outs[2])
    assert all(result is out for result, out in zip(results, outs))
    torch.testing.assert_close(outs, [x.exp(), x @ x, x.flip(2)])


def test_a_call_that_fits_no_signature_raises_and_writes_nothing():
    x, y = randn(4), tensor([1, 2, 3, 4])
    for error, words, call in [
        (TypeError, "exp.. takes at most 1", lambda: flag_gems.exp(x, y)),
        (TypeError, "two values for A", lambda: flag_gems.sub(x, A=y)),
        (TypeError, "two values for out", lambda: flag_gems.exp_out(x, y, out=y)),
        (ValueError, "reduction must be", lambda: flag_gems.cross_entropy_loss(x, y, reduction="avg")),
        (RuntimeError, "aten::atan2", lambda: flag_gems.atan2(y=y, x=x)),
        (RuntimeError, "aten::nonzero", lambda: flag_gems.nonzero(x, as_tuple=True)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert y.tolist() == [1, 2, 3, 4]


def test_a_new_tensor_is_on_the_backends_device_unless_another_is_named():
    signature = arguments.signature("eye", torch_private.schemas("eye"))
    found = [signature.arrange([3], named, lambda: "cuda")[1] for named in ({}, {"device": None}, {"device": "cpu"})]
    assert [each["device"] for each in found] == ["cuda", "cuda", "cpu"]


def test_a_direct_call_follows_the_setting_and_has_a_gradient():
    x = randn(4).requires_grad_()
    flag_gems.enable(unused=["exp"])
    flag_gems.exp(flag_gems.neg(x)).sum().backward()
    assert tritops.stats()["neg"].served and "exp" not in tritops.stats()
    torch.testing.assert_close(x.grad, -(-x).exp())


@pytest.mark.parametrize("name", ["linalg_svd", "max_unpool3d", "chunk_gated_delta_rule", "__wrapped__", "nothing"])
def test_a_name_that_is_not_offered_points_to_the_table(name):
    with pytest.raises(AttributeError, match=rf"flag_gems\.{name}; docs/flag-gems\.md"):
        getattr(flag_gems, name)


@flag_gems.pointwise_dynamic(
    num_outputs=3, promotion_methods=[((0,), "INT_TO_FLOAT"), (0, "ALWAYS_BOOL"), (0, "BOOL_TO_LONG")]
)
@triton.jit
def three_results(x):
    return x.to(tl.float32) / 2, x != 0, x


@examples(20)
@given(st.data(), shapes(0), st.sampled_from([2, -0.5]))
def test_pointwise_dynamic_broadcasts_and_promotes(data, shape, alpha):
    dtypes = st.sampled_from([torch.float32, torch.float64, torch.int32])
    x, y = data.draw(views(shape, st.just(torch.float32))), data.draw(views(shape[1:], dtypes))
    with fused_by_us("user_pointwise"):
        result = axpy(x, y, alpha)
    torch.testing.assert_close(result, torch.add(x, y, alpha=alpha))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16], ids=str)
def test_each_result_has_its_own_promotion(dtype):
    x = tensor([0, 1], dtype)
    with fused_by_us("user_pointwise"):
        results = three_results(x)
    torch.testing.assert_close(results, (x / 2, x != 0, x.long() if dtype is torch.bool else x))


power, tanh = libdevice.pow, libdevice.tanh


@triton.jit
def cube(x):
    return power(x, 3)


@flag_gems.pointwise_dynamic(promotion_methods=[(0, "DEFAULT")])
@triton.jit
def renamed(x):
    return tanh(cube(x)) + power(2.0, x)


def test_a_libdevice_function_may_have_another_name():
    x, body = randn(9), power.__code__
    with fused_by_us("user_pointwise"):
        result = renamed(x)
    torch.testing.assert_close(result, (x**3).tanh() + 2**x)
    assert libdevice.pow is power and power.__code__ is body and power.__kwdefaults__ is None


def test_outputs_are_written_in_place_and_counted_as_changed():
    x, flags = tensor([1, 2]), tensor([False, False], torch.bool)
    with fused_by_us("user_pointwise"):
        assert axpy.instantiate(1)(x, x, 2, out0=x) is x
        assert three_results(x, out1=flags)[1] is flags
    assert x.tolist() == [3, 6] and flags.all() and x._version == 1


def test_bad_calls_write_nothing():
    x = torch.arange(4.0, device=DEVICE)
    with fused_by_us():
        for error, words, inputs, named in [
            (ValueError, "a tensor, a tensor, a number", (x, 1, 1), {}),
            (ValueError, "out0 by name", (x, x, 1), {"out": x}),
            (RuntimeError, "broadcast", (x, x[:3], 1), {"out0": x}),
            (RuntimeError, r"shape \(4,\), not \(3,\)", (x, x, 1), {"out0": x[:3]}),
            (RuntimeError, "overlap", (x[1:], x[1:], 1), {"out0": x[:3]}),
        ]:
            with pytest.raises(error, match=words):
                axpy(*inputs, **named)
        tritops.reset_stats()
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [{}, {"promotion_methods": [(0, "WIDEST")]}, {"promotion_methods": [(3, "DEFAULT")]}],
    ids=["none", "kind", "position"],
)
def test_a_bad_promotion_is_refused(options):
    with pytest.raises(ValueError, match="promotion"):
        flag_gems.pointwise_dynamic(axpy._function.formula, **options)


def test_an_op_hides_no_builtin_of_its_name():
    assert flag_gems.any is flag_gems.ops.any and flag_gems.all is flag_gems.fused.all
    assert not {"any", "all"} & vars(flag_gems).keys()


def test_a_number_keeps_the_precision_of_doubles():
    x = tensor([0, 0], torch.float64)
    with fused_by_us("user_pointwise"):
        assert [axpy(x + 1, x + 1, alpha)[0].item() for alpha in (0.1, 1e300)] == [1.1, 1e300]
