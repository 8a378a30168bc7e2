"""Softmax, norms and losses over rows, and batch norm."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import Run
from tritops.runtime.dtypes import opmath

IMAGES = Shapes(((2, 3, 5, 5), (3, 16, 27, 27)), ((2, 8, 16, 16), (128, 256, 14, 14), (128, 64, 112, 112)))
PIXELS = Shapes(((2, 3, 5, 5), (3, 5, 47, 47)), ((2, 8, 16, 16), (16, 21, 512, 512), (8, 150, 256, 256)))
SCORES = Shapes(((3, 5), (9, 3901)), ((32, 128), (4096, 1024), (1024, 50257)))
NLL_LOSS = ("nn.functional.nll_loss",)

add("linalg_vector_norm", entries=("linalg.vector_norm",))
# The logarithm of a sum near 1 has that sum's relative error as its absolute one.
add("_log_softmax", slack=lambda arguments, result: 4 * epsilon(result.dtype))


@recipe("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(make: Inputs) -> NamedArguments:
    forward = torch.log_softmax if "log" in make.name else torch.softmax
    return {"input_dtype": make.dtype, "output": forward(make.values(*make.shape), -1)}


@recipe("native_layer_norm*")
@recipe("_fused_rms_norm*", entries=("nn.functional.rms_norm",))
def row_norm(make: Inputs) -> NamedArguments:
    *rows, width = make.shape
    saved = make.dtype if make.device == "cpu" and "layer" in make.name else opmath(make.dtype)
    statistics = {"mean": make.values(*rows, 1, dtype=saved), "rstd": make.positive(*rows, 1, dtype=saved)}
    return {"normalized_shape": [width], "weight": make.values(width), "bias": make.values(width), **statistics}


@recipe("native_batch_norm*", "_native_batch_norm*", shapes=IMAGES)
@recipe(
    "cudnn_batch_norm*", shapes=IMAGES, dtypes=(torch.float16, torch.float32), entries=("nn.functional.batch_norm",)
)
@recipe("miopen_batch_norm*", shapes=IMAGES, entries=("nn.functional.batch_norm",))
def batch_norm(make: Inputs) -> NamedArguments:
    channels, dtype = make.shape[1], opmath(make.dtype)
    by_channel = {name: make.terms(channels, dtype=dtype) for name in ("weight", "bias", "running_mean", "save_mean")}
    by_channel |= {name: make.positive(channels, dtype=dtype) for name in ("running_var", "save_var", "save_invstd")}
    return {**by_channel, "reserveSpace": make.values(0, dtype=torch.uint8)}


@recipe("nll_loss_*", entries=NLL_LOSS, unread=("self",))  # It is read at one element a row.
def nll_loss(make: Inputs) -> NamedArguments:
    labels = {"target": make.indices(make.shape[-1], *make.shape[:-1]), "reduction": 1, "ignore_index": -100}
    return {**labels, "grad_output": make.single(1, make.dtype), "total_weight": make.single(8, make.dtype)}


def _any_unreduced_total(ours: Run, stock: Run) -> Run:
    """Without a reduction PyTorch leaves the total weight unwritten."""
    if stock.result[0].ndim:
        stock.result[1].data.copy_(ours.result[1])
    return stock


@recipe("nll_loss2d_forward", shapes=PIXELS, entries=NLL_LOSS, unread=("self",), reconcile=_any_unreduced_total)
@recipe("nll_loss2d_backward", shapes=PIXELS, entries=NLL_LOSS, unread=("self",), transposes=False)
def nll_loss2d(make: Inputs) -> NamedArguments:
    batch, classes, *sides = make.shape
    return nll_loss(make) | {"self": -make.positive(*make.shape), "target": make.indices(classes, batch, *sides)}


@recipe("multi_margin_loss*", shapes=SCORES, dtypes=(torch.float32, torch.float64))
def multi_margin_loss(make: Inputs) -> NamedArguments:
    return nll_loss(make) | {"self": make.terms(*make.shape), "p": 1, "margin": 1}


@recipe(
    "multilabel_margin_loss*",
    shapes=SCORES,
    dtypes=(torch.float32, torch.float64),
    entries=("nn.functional.multilabel_margin_loss",),
)
def multilabel_margin_loss(make: Inputs) -> NamedArguments:
    x, target = make.terms(*make.shape), make.indices(make.shape[-1], *make.shape)
    target[..., 3:] = -1
    _, is_target = torch.ops.aten.multilabel_margin_loss_forward(x, target, 1)
    return nll_loss(make) | {"self": x, "target": target, "is_target": is_target}


@recipe(
    "_batch_norm_with_update",
    "batch_norm_backward",
    shapes=IMAGES,
    entries=("_batch_norm_with_update",),
    transposes=False,
)
@recipe("batch_norm_*", shapes=IMAGES)
def batch_norm_part(make: Inputs) -> NamedArguments:
    """The statistics of four ranks, for the ops that gather them."""
    channels, dtype = make.shape[1], opmath(make.dtype)
    shape = (4, channels) if "gather" in make.name else (channels,)
    saved = {name: make.terms(*shape, dtype=dtype) for name in ("mean", "sum_dy", "sum_dy_xmu")}
    counts = make.indices(100, 4) + 2
    count = {"counts": counts.to(dtype), "count": 64 if "gather" in make.name else counts.int()}
    flags = dict.fromkeys(("update", "input_g", "weight_g", "bias_g"), True)
    others = {"invstd": make.positive(*shape, dtype=dtype), "reserve": make.values(0, dtype=torch.uint8)}
    return batch_norm(make) | saved | count | flags | others


# The steps, the sequences, the classes and the most labels.
ALIGNMENTS = Shapes(((6, 2, 4, 2), (12, 3, 9, 5)), ((50, 16, 28, 20), (800, 32, 32, 200), (400, 32, 5000, 60)))


def _any_unused_alphas(ours: Run, stock: Run) -> Run:
    """The CPU writes none past a sequence's steps or states, where CUDA's are -inf."""
    (_, _, steps, lengths, *_), _ = stock.arguments
    for alphas, time, labels in zip(stock.result[1].data, steps, lengths):
        alphas[time:] = alphas[:, 2 * labels + 1 :] = -torch.inf
    return stock


@recipe("_ctc_loss", shapes=ALIGNMENTS, dtypes=(torch.float32,), reconcile=_any_unused_alphas)
@recipe("_ctc_loss_backward", shapes=ALIGNMENTS, dtypes=(torch.float32,))
def ctc_loss(make: Inputs) -> NamedArguments:
    steps, size, classes, longest = make.shape
    x, labels = make.terms(steps, size, classes).log_softmax(-1), make.indices(classes - 1, size, longest) + 1
    lengths = {
        "input_lengths": [steps - sequence % 3 for sequence in range(size)],
        "target_lengths": [longest - sequence % 2 for sequence in range(size)],
    }
    losses, alphas = torch.ops.aten._ctc_loss(x, labels, **lengths)
    saved = {"grad": make.terms(size), "neg_log_likelihood": losses, "log_alpha": alphas}
    return {"log_probs": x, "targets": labels, "blank": 0, **lengths, **saved}
