"""Attention. A shape is the batch, the heads, the length and the width of a head."""

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import Arguments, Run
from tritops.harness.recipes.products import allows_tf32
from tritops.runtime.dtypes import opmath

HEADS = Shapes(((1, 2, 5, 8), (1, 2, 150, 64)), ((16, 12, 128, 64), (8, 12, 1024, 64), (2, 16, 4096, 128)))
HALVES = torch.bfloat16, torch.float16


def _without_dropout(arguments: Arguments) -> bool:
    """Neither side shows its mask."""
    args, kwargs = arguments
    named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args)) | kwargs
    return not named.get("dropout_p")


def _rounded_weights(arguments: Arguments, result: Tensor) -> Tensor | float:
    """Our weights are rounded to the operands' dtype, and the gradient of a weight of 1 is a difference of equals."""
    args, _ = arguments
    if not result.numel() or not all(x.numel() for x in args[:3]):
        return 0
    largest, query, key, value = (
        x.detach().nan_to_num(0, 0, 0).abs().max().to(result.device, opmath(x.dtype)) for x in (result, *args[:3])
    )
    return torch.finfo(result.dtype).eps * largest + 16 * epsilon(result.dtype) * value * query.maximum(key)


@recipe(
    "scaled_dot_product_attention", shapes=HEADS, comparable=_without_dropout, tf32=allows_tf32, slack=_rounded_weights
)
def attention(make: Inputs) -> NamedArguments:
    def operand() -> Tensor:
        return make.terms(*make.shape) if make.varied else make.values(*make.shape) * 4 - 2

    return {"query": operand(), "key": operand(), "value": operand(), "is_causal": True}


def _rounded_weights_of_layer(arguments: Arguments, result: Tensor) -> Tensor | float:
    (_grad, _result, _saved, _for_bias, *forward_args), _ = arguments
    return _rounded_weights((tuple(forward_args), {}), result)


def _rounded_weights_after_one(arguments: Arguments, result: Tensor) -> Tensor | float:
    """The operands follow a gradient, or an `out`."""
    (_first, *forward_args), _ = arguments
    return _rounded_weights((tuple(forward_args), {}), result)


add("attention", "decode_attention", "varlen_attention", tf32=allows_tf32, slack=_rounded_weights)
add("varlen_attention_into", tf32=allows_tf32, slack=_rounded_weights_after_one)
add("attention_backward", "varlen_attention_backward", tf32=allows_tf32, slack=_rounded_weights_of_layer)


def _same_unset_seed(ours: Run, stock: Run) -> Run:
    """Without dropout, neither side writes the seed and the offset that it returns."""
    return stock._replace(result=(*stock.result[:6], *ours.result[6:8], *stock.result[8:]))


# After cuDNN has refused a layout once, PyTorch crashes on it.
@recipe(
    "_scaled_dot_product_cudnn_*",
    transposes=False,
    shapes=HEADS,
    dtypes=HALVES,
    reconcile=_same_unset_seed,
    slack=_rounded_weights,
)
def cudnn_attention(make: Inputs) -> NamedArguments:
    return {**attention(make), "compute_log_sumexp": True}


@recipe("_scaled_dot_product_cudnn_*_backward", shapes=HEADS, dtypes=HALVES, slack=_rounded_weights_after_one)
def cudnn_attention_backward(make: Inputs) -> NamedArguments:
    given, (*_, length, width) = attention(make), make.shape
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    unseen = torch.ones(length, length, dtype=torch.bool, device=make.device).triu(1)
    scores = (query @ key.mT / width**0.5).masked_fill_(unseen, -torch.inf)
    saved = {"out": (scores.softmax(-1) @ value).to(make.dtype), "logsumexp": scores.logsumexp(-1, keepdim=True)}
    seeds = dict.fromkeys(("philox_seed", "philox_offset"), make.single(0, torch.int64))
    absent = dict.fromkeys(("attn_bias", "cum_seq_q", "cum_seq_k"))
    lengths = {"max_q": length, "max_k": length}
    return {**given, **saved, **seeds, **absent, **lengths, "grad_out": make.terms(*make.shape), "dropout_p": 0.0}
