"""Turns the arguments of one of FlagGems' functions into those of the ATen op that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def _each(names: str, value: T) -> dict[str, T]:
    return dict.fromkeys(names.split(), value)


# FlagGems' names for an op's main operand and for its second argument.
_MAIN = "A X a x inp input input_tensor in0 bias dst pooled prob tensor tensors".split()
_SECOND = "B Y b in1".split()
# Its names for other parameters. Each counts for the ops that have ATen's name and lack FlagGems'.
_NAMES = {
    **_each("maxi max_value", "max"),
    "cudnn_enable": "cudnn_enabled",
    "from_": "from",
    "gen": "generator",
    "mini": "min",
    "msg": "assert_msg",
    "n_samples": "num_samples",
    "pad_list": "pad",
    "scale_factors": "scales",
    "size": "n",
    "src": "source",
    "w_grad": "grad_w",
    "with_replacement": "replacement",
}

# The tables below go by the function's name, less a final `_` or `_out`.
_OWN_NAMES = {
    "baddbmm": {"A": "batch1", "B": "batch2"},
    "dot": {"y": "tensor"},
    "equal": {"y": "other"},
    "igammac": {"x": "other"},
}
# What FlagGems takes by position and ATen only by name, after how many arguments.
_BY_POSITION = {
    **_each("addbmm baddbmm", (3, "beta alpha")),
    "addcdiv": (3, "value"),
    "aminmax": (1, "dim keepdim"),
    "contiguous": (1, "memory_format"),
    "div_mode": (2, "rounding_mode"),
    "gather": (3, "out sparse_grad"),
    "index_add": (4, "alpha"),
    "round": (1, "decimals"),
    "scaled_dot_product_attention": (6, "scale enable_gqa"),
    "scatter": (4, "reduce"),
    "vector_norm": (4, "dtype"),
}
# FlagGems' defaults where ATen has another or none. Without an entry, a parameter that may be None is None.
_DEFAULTS: dict[str, Mapping[str, object]] = {
    **_each("_fused_rms_norm group_norm layer_norm native_layer_norm rms_norm", {"eps": 1e-5}),
    **_each("_upsample_bicubic2d_aa _upsample_bilinear2d_aa", {"align_corners": False}),
    **_each("upsample_bicubic2d upsample_bilinear2d", {"align_corners": False}),
    **_each("cumsum logcumsumexp", {"dim": 1}),
    **_each("dropout feature_dropout", {"train": True}),
    **_each("glu_backward nanmedian_dim", {"dim": -1}),
    **_each("log_softmax softmax", {"half_to_float": False}),
    **_each("mean_dim sum_dim", {"dim": None}),
    **_each("nll_loss_forward nll_loss2d_forward", {"reduction": 1, "ignore_index": -100}),
    **_each("nll_loss_backward nll_loss2d_backward", {"reduction": 1, "ignore_index": -100}),
    "_cdist_forward": {"p": 2.0},
    "_fused_adam": {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    | _each("amsgrad maximize", False),
    "_fused_rms_norm_backward": {"output_mask": (True, True)},
    "_scaled_dot_product_cudnn_attention": {"compute_log_sumexp": True},
    "alpha_dropout": {"p": 0.5, "train": True},
    "batch_norm": {"training": False, "momentum": 0.1, "eps": 1e-5},
    "batch_norm_backward": {"train": False, "eps": 1e-5},
    "cudnn_batch_norm_backward": {"epsilon": 1e-5},
    "geometric": {"p": 0.5},
    "im2col": {"dilation": 1, "padding": 0, "stride": 1},
    "instance_norm": {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": False},
    "leaky_relu_backward": {"negative_slope": 0.01, "self_is_result": False},
    "median_dim": {"dim": 0},
    "mse_loss_backward": {"reduction": 1},
    "norm": {"p": 2, "dim": ()},
    "softplus_backward": {"beta": 1.0, "threshold": 20.0},
}
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
# ATen lacks these, in some overloads or in all, so they are left out when they ask for nothing.
_UNUSED = {**_each("out dtype reduce", None), **_each("as_tuple requires_grad", False)}


@dataclass(frozen=True)
class Signature:
    """How a function's parameters differ from its op's. What fits neither is left for ATen to refuse."""

    name: str
    places: Sequence[str]  # ATen's names for the arguments that it gets by position.
    further: Sequence[str]  # The names of those that may follow them.
    before_out: int | None  # If `out` may go by position, how many arguments come before it.
    names: Mapping[str, str]
    defaults: Mapping[str, object]
    lists: Sequence[str]  # Those for which ATen takes an empty list in place of None.
    lengths: Mapping[str, int]  # Of the lists for which one int may stand.
    is_factory: bool  # It makes a tensor from numbers alone, by default on the backend's device.

    def arrange(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], device: Callable[[], str]
    ) -> tuple[list[Any], dict[str, Any]]:
        places, further = self.places, self.further
        if len(args) - 1 == self.before_out and isinstance(args[-1], torch.Tensor | None):
            places, further = places[: self.before_out], ["out"]
        if len(args) > (most := len(places) + len(further)):
            raise TypeError(f"{self.name}() takes at most {most} arguments by position, not {len(args)}")
        given = dict(zip((*places, *further), args))
        for keyword, value in kwargs.items():
            if (name := self.names.get(keyword, keyword)) in given:
                raise TypeError(f"{self.name}() got two values for {keyword}")
            given[name] = value
        given |= {name: value for name, value in self.defaults.items() if name not in given}
        given |= {name: () for name in self.lists if given.get(name, ()) is None}
        given |= {name: [given[name]] * count for name, count in self.lengths.items() if type(given.get(name)) is int}
        if isinstance(reduction := given.get("reduction"), str):
            if reduction not in _REDUCTIONS:
                raise ValueError(f"reduction must be one of {[*_REDUCTIONS]}, not {reduction!r}")
            given["reduction"] = _REDUCTIONS[reduction]
        if self.is_factory and given.get("device") is None and given.get("out") is None:
            given["device"] = device()
        positional = [given.pop(name) for name in places[: len(args) or int(places[0] in given)]]
        return positional, {k: value for k, value in given.items() if value is not _UNUSED.get(k, ...)}


def _places(schema: torch.FunctionSchema) -> list[str]:
    return [each.name for each in schema.arguments if not each.kwarg_only]


def signature(name: str, schemas: Sequence[torch.FunctionSchema]) -> Signature:
    """Of FlagGems' function of this name, given its op's overloads."""
    stem, parameters = name.removesuffix("_out").removesuffix("_"), [x for each in schemas for x in each.arguments]
    known = {each.name for each in parameters}
    optional = {each.name for each in parameters if isinstance(each.type, torch.OptionalType)}
    lists = {each.name for each in parameters if isinstance(each.type, torch.ListType)} - optional
    places = max(map(_places, schemas), key=len)
    count, further = _BY_POSITION.get(stem, (len(places), ""))
    outs = [len(_places(each)) for each in schemas if name.endswith("_out") and each.arguments[-1].name == "out"]
    spellings = {
        **dict.fromkeys(_MAIN, "self" if "self" in known else places[0]),
        **{keyword: second for keyword in _SECOND for second in places[1:2]},
        **{keyword: ours for keyword, ours in _NAMES.items() if ours in known},
    }
    names = {keyword: ours for keyword, ours in spellings.items() if keyword not in known} | _OWN_NAMES.get(stem, {})
    if {each.arguments[0].name for each in schemas} == {"input", "self"}:  # The overloads disagree, as in upsampling.
        names |= _each("input self", places[0])
    lengths = {each.name: length for each in parameters if (length := getattr(each, "N", None))}
    needed = [{x.name for x in each.arguments if not x.has_default_value()} for each in schemas]
    return Signature(
        name,
        places[:count],
        further.split(),
        min(outs, default=None),
        names,
        {**dict.fromkeys(optional.intersection(*needed)), **_DEFAULTS.get(stem, {})},
        sorted(lists & {"dim", "dims", "stride"}),
        {name: length for name, length in lengths.items() if name != "dim"},  # There an int picks its own overload.
        "device" in known and "self" not in known and "std" not in known,
    )
