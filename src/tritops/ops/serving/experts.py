"""A whole layer of gated experts as one plan: sort, a grouped product that gates its sums, another, and a sum."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import combination, grouped, grouping
from tritops.engines.gemm.matmul import MATMUL
from tritops.engines.gemm.tiling import BATCH, COLUMNS, MIN_DOT_SIDE, ROWS
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.activations import GATES, check_activation, glu_in_torch
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, checked_op, expect
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Tensor

PARAMETERS = (
    "Tensor up, Tensor down, Tensor? weights, Tensor indices, str activation, Tensor? expert_map, Tensor? up_bias, "
    "Tensor? down_bias"
)


class Layer(NamedTuple):
    """The arguments after the tokens. Their tensors are a planner's or PyTorch's."""

    up: Any
    down: Any
    weights: Any
    indices: Any
    activation: str
    expert_map: Any
    up_bias: Any
    down_bias: Any


def _check(x: Any, *arguments: Any) -> None:
    layer = Layer(*arguments)
    check_activation(layer.activation)
    expect("hidden_states", x, ACTIVATION_DTYPES, ("tokens", "width"))
    tokens, width = x.shape
    expect("w2", layer.down, [x.dtype], ("experts", width, "inner width"))
    experts, _, inner = layer.down.shape
    expect("w1", layer.up, [x.dtype], (experts, 2 * inner, width))
    expect("topk_ids", layer.indices, INDICES, (tokens, "top k"))
    expect("topk_weights", layer.weights, ACTIVATION_DTYPES, layer.indices.shape)
    expect("expert_map", layer.expert_map, INDICES, ("all experts",))
    expect("w1_bias", layer.up_bias, [x.dtype], (experts, 2 * inner))
    expect("w2_bias", layer.down_bias, [x.dtype], (experts, width))
    if 0 in (experts, width, inner, layer.indices.shape[1]):
        raise ValueError("only the number of tokens may be zero")


def _in_torch(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """It waits for the device. Fake tensors have no values, and need only the result's layout."""
    layer, total = Layer(*arguments), x.new_zeros(x.shape, dtype=torch.float32)
    if x.untyped_storage().device.type == "meta":
        return total.to(x.dtype)

    def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        return torch.addmm(rows.new_zeros(()) if bias is None else bias[expert].float(), rows, weight[expert].float().T)

    names = range(len(layer.up)) if layer.expert_map is None else layer.expert_map.tolist()
    with torch.autocast(x.device.type, enabled=False):
        for index, expert in enumerate(names):
            token, slot = torch.where(layer.indices == index)
            if len(token) and 0 <= expert < len(layer.up):
                rows = glu_in_torch(linear(x[token].float(), layer.up, layer.up_bias, expert), layer.activation)
                rows = linear(rows.to(x.dtype).float(), layer.down, layer.down_bias, expert).to(x.dtype).float()
                total.index_add_(0, token, rows if layer.weights is None else rows * layer.weights[token, slot, None])
    return total.to(x.dtype)


def _in_place_in_torch(x: torch.Tensor, *arguments: Any) -> None:
    x.copy_(_in_torch(x, *arguments))


def _sort(plan: Builder, layer: Layer) -> grouping.Grouping:
    """The pairs that a map sends to other devices follow the last group, so no product is spent on them."""
    indices, experts = layer.indices, layer.up.shape[0]
    require(indices.numel < INT32_LIMIT, "too many tokens")
    shapes = [indices.numel], indices.shape, [experts + bool(layer.expert_map)]
    pairs = grouping.Grouping(*(plan.empty(shape, torch.int32) for shape in shapes))
    grouping.sort(plan, pairs, indices, layer.expert_map and pointwise.contiguous(plan, layer.expert_map))
    return pairs._replace(ends=pairs.ends.narrow(0, 0, experts))


def _apply(plan: Builder, result: Tensor, x: Tensor, layer: Layer) -> Tensor:
    if not x.numel:
        return result
    tokens, places, ends = _sort(plan, layer)
    experts, width, inner = layer.down.shape
    if tokens.numel <= experts * MIN_DOT_SIDE // 2:
        # Reading the weights is then all the work, and narrow, deep tiles spread that evenly over the cores.
        plan.prefer(MATMUL, columns=64, depth=128)
    up, down = (weight.permute((BATCH, COLUMNS, ROWS)) for weight in (layer.up, layer.down))
    activated, rows = (plan.empty((tokens.numel, size), x.dtype) for size in (inner, width))
    grouped.product(plan, activated, x, up, layer.up_bias, ends, tokens, GATES[layer.activation])
    grouped.product(plan, rows, activated, down, layer.down_bias, ends, None)
    combination.forward(plan, result, rows, places, layer.weights)
    return result


@checked_op(f"fused_experts(Tensor x, {PARAMETERS}) -> Tensor", _check, _in_torch)
def fused_experts(plan: Builder, x: Tensor, *arguments: Any) -> Tensor:
    return _apply(plan, plan.output(x.shape, x.dtype), x, Layer(*arguments))


@checked_op(f"fused_experts_(Tensor(a!) x, {PARAMETERS}) -> ()", _check, _in_place_in_torch)
def fused_experts_(plan: Builder, x: Tensor, *arguments: Any) -> None:
    _apply(plan, x, x, Layer(*arguments))
