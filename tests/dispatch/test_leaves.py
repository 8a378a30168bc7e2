"""The names of composite ops in `include` and `exclude`, against the calls that PyTorch really dispatches."""

import collections
import contextlib
import functools
import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.testing._internal.common_methods_invocations import op_db

import tritops
from tests.support import BACKEND, DEVICE, ON_GPU, randn, setting
from tritops.dispatch import selection, switch
from tritops.dispatch.leaves import COMPOSITES
from tritops.harness import operator_set
from tritops.runtime.torch_private import TorchDispatchMode


def call(function, *shapes, **options):
    """A program: it makes tensors of these shapes, and returns the call."""
    return lambda: functools.partial(function, *(randn(*shape).requires_grad_() for shape in shapes), **options)


def classes():
    return torch.tensor([0, 2], device=DEVICE)


def pixel_classes():
    return torch.ones(2, 4, 4, dtype=torch.int64, device=DEVICE)


def with_classes(loss):
    return [call(lambda x: loss(x, classes()), ROWS), call(lambda x: loss(x, pixel_classes()), IMAGE)]


def bags(weight, scales=None, **options):
    return F.embedding_bag(classes()[None], weight, mode="sum", per_sample_weights=scales, **options)


def fake_quantized(function, shape, *axis):
    def quantize(x):
        scale, zero = torch.ones(shape, device=DEVICE), torch.zeros(shape, device=DEVICE, dtype=torch.int32)
        return function(x, scale, zero, *axis, 0, 255)

    return call(quantize, ROWS)


ROWS, LINE, IMAGE, VOLUME = (2, 4), (2, 2, 4), (2, 2, 4, 4), (2, 2, 4, 4, 4)
SPACES = {1: LINE, 2: IMAGE, 3: VOLUME}
PRODUCTS = [(ROWS, (4, 3)), (LINE, (2, 4, 3)), (ROWS, (4,)), ((2,), ROWS), ((4,), (4,))]
GRIDS = [(IMAGE, (2, 3, 3, 2)), (VOLUME, (2, 3, 3, 3, 3))]
FILTERS = ["bilinear", "bicubic", *["lanczos"] * hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")]
UNARY = "absolute arccos arccosh arcsin arcsinh arctan arctanh negative square argsort fix rand_like randn_like norm"
UNARY += " fliplr flipud argwhere nanmean"
BINARY = "arctan2 divide true_divide greater_equal greater less_equal less multiply not_equal subtract"
PROGRAMS = {
    **{name: [call(getattr(torch, name), ROWS)] for name in UNARY.split()},
    **{name: [call(getattr(torch, name), ROWS, ROWS)] for name in BINARY.split()},
    **{
        name: [call(lambda *both, name=name: getattr(torch, name)(both), ROWS, ROWS)]
        for name in ("concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "row_stack")
    },
    **{name: [call(getattr(F, name), ROWS, dim=1)] for name in ("softmax", "softmin", "log_softmax", "normalize")},
    **{name: [call(getattr(F, name), ROWS)] for name in ("relu6", "selu", "celu", "logsigmoid", "pdist")},
    **{name: [call(getattr(torch, name), size=(3,), device=DEVICE)] for name in ("rand", "randn")},
    **{f"dropout{n}d": [call(getattr(F, f"dropout{n}d"), shape)] for n, shape in SPACES.items()},
    **{f"conv{n}d": [call(getattr(F, f"conv{n}d"), shape, shape)] for n, shape in SPACES.items()},
    **{f"conv_transpose{n}d": [call(getattr(F, f"conv_transpose{n}d"), s, s)] for n, s in SPACES.items()},
    **{f"max_pool{n}d": [call(getattr(F, f"max_pool{n}d"), SPACES[n], kernel_size=2)] for n in SPACES},
    **{
        f"adaptive_avg_pool{n}d": [call(getattr(F, f"adaptive_avg_pool{n}d"), s, output_size=3)]
        for n, s in SPACES.items()
    },
    "adaptive_max_pool1d": [call(F.adaptive_max_pool1d, LINE, output_size=3)],
    "avg_pool1d": [call(F.avg_pool1d, LINE, kernel_size=2)],
    "interpolate": [
        call(F.interpolate, SPACES[n], scale_factor=2, mode=mode)
        for n, linear in {1: "linear", 2: "bilinear", 3: "trilinear"}.items()
        for mode in ("nearest", "nearest-exact", "area", linear)
    ]
    + [call(F.interpolate, IMAGE, size=3, mode="bicubic")]
    + [call(F.interpolate, IMAGE, size=3, mode=mode, antialias=True) for mode in FILTERS],
    "grid_sample": [call(F.grid_sample, *shapes, align_corners=False) for shapes in GRIDS],
    "grid_sampler": [call(lambda *both: torch.grid_sampler(*both, 0, 0, False), *shapes) for shapes in GRIDS],
    "fold": [call(F.fold, (1, 4, 4), output_size=3, kernel_size=2)],
    "unfold": [call(F.unfold, IMAGE, kernel_size=2), call(lambda x: x.unfold(1, 2, 1), ROWS)],
    "max_unpool1d": [call(lambda x: F.max_unpool1d(x, classes()[None], 2), (1, 2))],
    "nll_loss": with_classes(F.nll_loss),
    "cross_entropy": with_classes(F.cross_entropy),
    "cross_entropy_loss": with_classes(torch.ops.aten.cross_entropy_loss),
    "ctc_loss": [call(lambda x: F.ctc_loss(x, classes()[None, 1:], [2], [1], reduction="sum"), (2, 1, 4))],
    "multilabel_margin_loss": [call(lambda x: F.multilabel_margin_loss(x, classes() - 1), (2,))],
    "multilabel_soft_margin_loss": [call(F.multilabel_soft_margin_loss, ROWS, ROWS)],
    "log_sigmoid": [call(torch.ops.aten.log_sigmoid, ROWS)],
    "prelu": [call(F.prelu, ROWS, (1,))],
    "rrelu": [call(lambda x: F.rrelu(x.detach(), training=True), ROWS)],
    "feature_alpha_dropout": [call(F.feature_alpha_dropout, LINE, training=True)],
    "tensordot": [call(torch.tensordot, ROWS, (4, 3), dims=1), call(torch.tensordot, ROWS, ROWS)],
    "inner": [call(torch.inner, ROWS, ROWS), call(torch.inner, (4,), (4,))],
    "cross": [call(torch.cross, (2, 3), (2, 3), dim=1)],
    "cdist": [call(torch.cdist, shape, shape) for shape in (ROWS, (26, 2), (2, 26, 2))],
    "cosine_similarity": [call(F.cosine_similarity, ROWS, ROWS)],
    "take_along_dim": [call(lambda x: x.take_along_dim(classes()), ROWS)],
    "logcumsumexp": [call(torch.logcumsumexp, ROWS, dim=1)],
    "fake_quantize_per_tensor_affine": [
        call(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), ROWS),
        fake_quantized(torch.fake_quantize_per_tensor_affine, ()),
    ],
    "fake_quantize_per_channel_affine": [fake_quantized(torch.fake_quantize_per_channel_affine, 2, 0)],
    "randint": [call(lambda: torch.randint(5, (3,), device=DEVICE))],
    "randint_like": [call(torch.randint_like, ROWS, high=5)],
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
    "embedding": [call(lambda weight: F.embedding(classes(), weight, max_norm=1), (3, 4))],
    "embedding_bag": [call(bags, (3, 4), (1, 2)), call(lambda weight: bags(weight.detach(), max_norm=1), (3, 4))],
    "pad": [call(F.pad, ROWS, pad=(1, 1))]
    + [call(F.pad, s, pad=(1, 1) * n, mode=mode) for n, s in SPACES.items() for mode in ("reflect", "replicate")],
    "unique": [call(lambda x, dim=dim: x.detach().unique(dim=dim), ROWS) for dim in (None, 0)],
    "clip": [call(torch.clip, ROWS, min=0)],
    "contiguous": [call(lambda x: x.t().contiguous(), ROWS)],
    "to": [call(lambda x: x.to(torch.float16), ROWS)],
}
# What the whole program shares, which no name stands for unless it is all that the op does.
SHARED = """_to_copy clone copy_ fill_ zero_ sum mean add addcmul sub mul div neg pow sqrt rsqrt reciprocal sgn sign abs
    where masked_fill eq ne ge gt le lt logical_* clamp* arange sort""".split()
SHARED_OPS = set(selection.names(SHARED))
# What one name's formulas, or PyTorch's own kernels for it, borrow from the rest of the program.
BORROWED = {
    "cdist": {"cat"},
    "embedding": {"linalg_vector_norm"},
    "embedding_bag": {"linalg_vector_norm", "index_select", "index_add_", "cumsum"},
    "fake_quantize_per_channel_affine": {"max", "min"},
    "logcumsumexp": {"exp", "log", "flip"},
    "multilabel_margin_loss": {"max", "min"},
    "multilabel_soft_margin_loss": {"rsub"},
    "nanmean": {"isnan"},
    "unique": {"cat", "equal"},
}
# Which of these PyTorch calls depends on the device, on cuDNN and on tracing.
CHOSEN = {"_native_batch_norm_legit", "cudnn_batch_norm", "cudnn_batch_norm_backward"}
CHOSEN |= set(selection.names("native_batch_norm*" if ON_GPU else "native_dropout*"))
CHOSEN |= set(selection.names(["cudnn_grid_sampler*", "*slow_conv*", "*conv_depthwise*", "*bag_dense_backward"]))
CHOSEN |= {"scatter_add", "scatter_add_"}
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
    leaves, working = COMPOSITES[name], WORKING - BORROWED.get(name, set())
    reached = dispatched(name, [*working, *leaves.forward, *leaves.backward])
    if "mv" in leaves.forward:  # Only PyTorch's own `mv` goes on to another op.
        reached = [first | second for first, second in zip(reached, dispatched(name, ["addmv_"]))]
    for called, listed in zip(reached, leaves):
        assert set(listed) - CHOSEN - VENDORS_OWN <= called and called - SHARED_OPS <= set(listed)
    assert reached[0] & set(leaves.forward)
    if not ON_GPU:  # There, what PyTorch's kernels call in turn varies with the vendor's libraries.
        assert dispatched(name, working - set(selection.names(name))) == (set(), set())


class Recorder(TorchDispatchMode):
    """Notes the ops that a call is made of, but for the element-wise ones."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if torch.Tag.pointwise not in overload.tags:
            self.names.add(overload.overloadpacket.__name__)
        return overload(*args, **(kwargs or {}))


@functools.cache
def reached_by_samples():
    """For each name of PyTorch's that is no op of ours, the ops of ours that its samples reach on the CPU."""
    found, ours = collections.defaultdict(set), set(tritops.list_ops())
    for info in op_db:
        name = info.name.rpartition(".")[2]
        if {name, f"{name}_"} & ours or info.name.startswith(
            ("masked.", "sparse.", "fft.", "jiterator", "torch.ops.", "_")
        ):
            continue
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        for sample in itertools.islice(info.sample_inputs("cpu", torch.float32, info.supports_autograd), 30):
            with Recorder() as recorder, contextlib.suppress(RuntimeError):
                result = info(sample.input, *sample.args, **sample.kwargs)
                if isinstance(result, torch.Tensor) and result.requires_grad:
                    result.sum().backward()
            if any("LAPACK" in (operator_set._out_of_scope(leaf) or "") for leaf in recorder.names):
                break
            found[name] |= recorder.names & (WORKING - BORROWED.get(name, set()))
    return found


def is_public(leaf):
    bare = leaf.removeprefix("linalg_").removeprefix("special_")
    functions = (getattr(each, bare, None) for each in (torch, torch.Tensor, F, torch.linalg, torch.special))
    return leaf[0] != "_" and any(function and function.__doc__ for function in functions)


@pytest.mark.filterwarnings("ignore")
def test_no_sample_reaches_an_op_that_its_name_leaves_out():
    around = {"constant_pad_nd", "amax", "amin"}  # For `padding="same"`, and for a matrix's norm.
    reached = {name: leaves - around for name, leaves in reached_by_samples().items() if name in COMPOSITES}
    assert len(reached) > 50
    assert not {name: missed for name, leaves in reached.items() if (missed := leaves - set(selection.names(name)))}


@pytest.mark.filterwarnings("ignore")
def test_a_name_is_known_if_it_reaches_an_op_that_users_never_call():
    # These are Python, or nearly so, around calls that have names of their own.
    programs = "multi_head_attention_forward linear_cross_entropy local_response_norm stft".split()
    programs += "upsample_nearest upsample_bilinear unfold_copy".split()
    unknown = {name: leaves for name, leaves in reached_by_samples().items() if name not in {*COMPOSITES, *programs}}
    assert not {name: hidden for name, leaves in unknown.items() if (hidden := [x for x in leaves if not is_public(x)])}


@pytest.mark.parametrize(
    "name, advice",
    [("lstm_cell", "_thnn_fused_lstm_cell,"), ("bessel_j0", "special_bessel_j0"), ("cov", r"tritops.stats\(\) lists")],
)
def test_any_other_name_is_told_where_to_look(name, advice):
    with pytest.raises(ValueError, match=advice):
        selection.names(name)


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
