"""Softmax, norms and losses over rows, and batch norm."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.runtime.dtypes import opmath

IMAGES = Shapes(((2, 3, 5, 5), (3, 16, 27, 27)), ((2, 8, 16, 16), (128, 256, 14, 14), (128, 64, 112, 112)))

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


@recipe("nll_loss_*", entries=("nn.functional.nll_loss",), unread=("self",))  # It is read at one element a row.
def nll_loss(make: Inputs) -> NamedArguments:
    labels = {"target": make.indices(make.shape[-1], *make.shape[:-1]), "reduction": 1, "ignore_index": -100}
    return {**labels, "grad_output": make.single(1, make.dtype), "total_weight": make.single(8, make.dtype)}
