"""The names of composite ops in `include` and `exclude`, against the calls that PyTorch really dispatches."""

import functools

import pytest
import torch
from torch.nn import functional as F

import tritops
from tests.support import BACKEND, DEVICE, ON_GPU, randn, setting
from tritops.dispatch import selection, switch
from tritops.dispatch.leaves import COMPOSITES


def call(function, *shapes, **options):
    """A program: it makes tensors of these shapes, and returns the call."""
    return lambda: functools.partial(function, *(randn(*shape).requires_grad_() for shape in shapes), **options)


def classes():
    return torch.tensor([0, 2], device=DEVICE)


ROWS, LINE, IMAGE, VOLUME = (2, 4), (2, 2, 4), (2, 2, 4, 4), (2, 2, 4, 4, 4)
SPACES = {1: LINE, 2: IMAGE, 3: VOLUME}
PRODUCTS = [(ROWS, (4, 3)), (LINE, (2, 4, 3)), (ROWS, (4,)), ((2,), ROWS), ((4,), (4,))]
UNARY = "absolute arccos arccosh arcsin arcsinh arctan arctanh negative square argsort fix rand_like randn_like norm"
BINARY = "arctan2 divide true_divide greater_equal greater less_equal less multiply not_equal subtract"
PROGRAMS = {
    **{name: [call(getattr(torch, name), ROWS)] for name in UNARY.split()},
    **{name: [call(getattr(torch, name), ROWS, ROWS)] for name in BINARY.split()},
    **{
        name: [call(lambda *both, name=name: getattr(torch, name)(both), ROWS, ROWS)]
        for name in ("concat", "concatenate", "stack", "hstack", "vstack")
    },
    **{name: [call(getattr(F, name), ROWS, dim=1)] for name in ("softmax", "softmin", "log_softmax", "normalize")},
    **{name: [call(getattr(F, name), ROWS)] for name in ("relu6", "selu")},
    **{name: [call(getattr(torch, name), size=(3,), device=DEVICE)] for name in ("rand", "randn")},
    **{f"dropout{n}d": [call(getattr(F, f"dropout{n}d"), shape)] for n, shape in SPACES.items()},
    **{f"conv{n}d": [call(getattr(F, f"conv{n}d"), shape, shape)] for n, shape in SPACES.items()},
    **{f"conv_transpose{n}d": [call(getattr(F, f"conv_transpose{n}d"), s, s)] for n, s in SPACES.items()},
    **{f"max_pool{n}d": [call(getattr(F, f"max_pool{n}d"), SPACES[n], kernel_size=2)] for n in (1, 2)},
    **{
        f"adaptive_avg_pool{n}d": [call(getattr(F, f"adaptive_avg_pool{n}d"), s, output_size=3)]
        for n, s in SPACES.items()
    },
    "adaptive_max_pool1d": [call(F.adaptive_max_pool1d, LINE, output_size=3)],
    "avg_pool1d": [call(F.avg_pool1d, LINE, kernel_size=2)],
    "interpolate": [
        call(F.interpolate, SPACES[n], scale_factor=2, mode=mode)
        for n, linear in {1: "linear", 2: "bilinear", 3: "trilinear"}.items()
        for mode in ("nearest", "nearest-exact", linear)
    ],
    "nll_loss": [call(lambda x: F.nll_loss(x, classes()), ROWS)],
    "cross_entropy": [call(lambda x: F.cross_entropy(x, classes()), ROWS)],
    "cross_entropy_loss": [call(lambda x: torch.ops.aten.cross_entropy_loss(x, classes()), ROWS)],
    "dropout": [call(F.dropout, ROWS), call(lambda x: F.dropout(x * 2, inplace=True), ROWS)],
    "feature_dropout": [call(torch.feature_dropout, LINE, p=0.5, train=True)],
    "alpha_dropout": [call(F.alpha_dropout, ROWS, training=True)],
    "matmul": [call(torch.matmul, *shapes) for shapes in PRODUCTS],
    "linear": [
        call(F.linear, ROWS, (3, 4), (3,)),
        call(F.linear, ROWS, (3, 4)),
        call(F.linear, ROWS, (4,)),
        call(F.linear, (4,), (4,)),
        call(lambda x, weight: F.linear(x.mT, weight.detach()), LINE, (3, 2)),
    ],
    "einsum": [call(lambda a, b: torch.einsum("ij,kj->ik", a, b), ROWS, ROWS)],
    "layer_norm": [call(lambda x, weight: F.layer_norm(x, [4], weight), ROWS, (4,))],
    "rms_norm": [call(lambda x, weight: F.rms_norm(x, [4], weight), ROWS, (4,))],
    "group_norm": [call(F.group_norm, LINE, num_groups=2)],
    "batch_norm": [call(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), IMAGE, (2,), (2,))],
    "instance_norm": [call(F.instance_norm, IMAGE)],
    "weight_norm": [call(torch._weight_norm, ROWS, (2, 1))],
    "vector_norm": [call(torch.linalg.vector_norm, ROWS)],
    "embedding": [call(lambda weight: F.embedding(classes(), weight), (3, 4))],
    "pad": [call(F.pad, ROWS, pad=(1, 1))],
    "unique": [call(lambda x: x.detach().unique(), ROWS)],
    "clip": [call(torch.clip, ROWS, min=0)],
    "contiguous": [call(lambda x: x.t().contiguous(), ROWS)],
    "to": [call(lambda x: x.to(torch.float16), ROWS)],
}
# What the whole program shares, which no name stands for unless it is all that the op does.
SHARED = """_to_copy clone copy_ fill_ zero_ sum mean add addcmul sub mul div neg pow sqrt rsqrt reciprocal sgn sign abs
    where masked_fill eq ne ge gt le lt logical_* clamp* arange sort""".split()
SHARED_OPS = set(selection.names(SHARED))
# Which of these PyTorch calls depends on the device, on cuDNN and on tracing.
CHOSEN = {"_native_batch_norm_legit", "cudnn_batch_norm", "cudnn_batch_norm_backward"}
CHOSEN |= set(selection.names("native_batch_norm*" if ON_GPU else "native_dropout*"))
VENDORS_OWN = {op.name for op in selection.aten_ops() if op.backends}
WORKING = set(tritops.list_ops()) - SHARED_OPS


def dispatched(name, ops):
    """The ops of ours that the forward passes and the backward passes reach."""
    forward, backward = set(), set()
    calls = [program() for program in PROGRAMS[name]]
    with switch.applied(setting().only(*ops)):
        for function in calls:
            tritops.reset_stats()
            result = function()
            forward |= set(tritops.stats())
            if result.requires_grad:
                tritops.reset_stats()
                result.backward(torch.ones_like(result))
                backward |= set(tritops.stats())
    return forward, backward


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_name_stands_for_what_pytorch_calls(name):
    leaves = COMPOSITES[name]
    reached = dispatched(name, [*WORKING, *leaves.forward, *leaves.backward])
    if "mv" in leaves.forward:  # Only PyTorch's own `mv` goes on to another op.
        reached = [first | second for first, second in zip(reached, dispatched(name, ["addmv_"]))]
    for called, listed in zip(reached, leaves):
        assert set(listed) - CHOSEN - VENDORS_OWN <= called and called - SHARED_OPS <= set(listed)
    assert reached[0] & set(leaves.forward)
    if not ON_GPU:  # There, what PyTorch's kernels call in turn varies with the vendor's libraries.
        assert dispatched(name, WORKING - set(selection.names(name))) == (set(), set())


def test_the_table_hides_no_op_and_names_only_ours():
    known = set(tritops.list_ops())
    assert not [name for name in COMPOSITES if {name, f"{name}_"} & known]
    assert {leaf for leaves in COMPOSITES.values() for leaf in leaves.forward + leaves.backward} <= known | VENDORS_OWN


def test_include_and_exclude_take_these_names():
    x = randn(2, 4).requires_grad_()
    with tritops.enabled(["Softmax", "aten::layer_norm"], "layer_norm", backend=BACKEND):
        F.layer_norm(x, [4]).softmax(1)[0, 0].backward()
    assert {name for name, record in tritops.stats().items() if record.served} == {"_softmax", "_softmax_backward_data"}


def test_a_leaf_or_a_glob_means_leaves_alone():
    assert selection.names("gelu") == ["gelu", "gelu_"] and selection.names("_softmax") == ["_softmax"]
    assert selection.names("*dropout") == ["_fused_dropout", "native_dropout"]
    with pytest.raises(ValueError, match=r"did you mean .*cross_entropy\?"):
        selection.names("crossentropy")
