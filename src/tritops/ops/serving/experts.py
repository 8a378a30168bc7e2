"""A whole layer of gated experts as one plan: a sort, two grouped products with a gate between them, and a sum."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import combination, grouped, grouping
from tritops.engines.gemm.matmul import MATMUL
from tritops.engines.gemm.tiling import BATCH, COLUMNS, MIN_DOT_SIDE, ROWS
from tritops.engines.language import Function
from tritops.engines.low_precision import scaled_matmul
from tritops.engines.low_precision.scaled_matmul import SCALE_BLOCK, Groups, Scaled
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving import quantization
from tritops.ops.serving.activations import GATES, check_activation, glu_in_torch, halves
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, checked_op, expect
from tritops.ops.serving.quantization import FP8, Scaling
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Tensor

PARAMETERS = (
    "Tensor up, Tensor down, Tensor? weights, Tensor indices, str activation, Tensor? expert_map, Tensor? up_bias, "
    "Tensor? down_bias, Tensor? up_scales, Tensor? down_scales"
)
_SCALING = Scaling(FP8, SCALE_BLOCK, floor=1e-10, bound=None, power_of_two=False, column_major=False)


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
    up_scales: Any  # With scales, the matrices are fp8 in square blocks, and the rows are quantized to match.
    down_scales: Any


def _check(x: Any, *arguments: Any) -> None:
    layer = Layer(*arguments)
    check_activation(layer.activation)
    expect("hidden_states", x, ACTIVATION_DTYPES, ("tokens", "width"))
    tokens, width = x.shape
    dtype = x.dtype if layer.up_scales is None else FP8
    expect("w2", layer.down, [dtype], ("experts", width, "inner width"))
    experts, _, inner = layer.down.shape
    expect("w1", layer.up, [dtype], (experts, 2 * inner, width))
    expect("topk_ids", layer.indices, INDICES, (tokens, "top k"))
    expect("topk_weights", layer.weights, ACTIVATION_DTYPES, layer.indices.shape)
    expect("expert_map", layer.expert_map, INDICES, ("all experts",))
    expect("w1_bias", layer.up_bias, [x.dtype], (experts, 2 * inner))
    expect("w2_bias", layer.down_bias, [x.dtype], (experts, width))
    if 0 in (experts, width, inner, layer.indices.shape[1]):
        raise ValueError("only the number of tokens may be zero")
    if (layer.up_scales is None) != (layer.down_scales is None):
        raise ValueError("w1_scale and w2_scale must be given together")
    if layer.up_scales is not None:
        if width % SCALE_BLOCK or inner % SCALE_BLOCK or layer.up_bias is not None or layer.down_bias is not None:
            raise ValueError(f"experts in fp8 must have widths that are multiples of {SCALE_BLOCK}, and no biases")
        outer_blocks, inner_blocks = width // SCALE_BLOCK, inner // SCALE_BLOCK
        expect("w1_scale", layer.up_scales, [torch.float32], (experts, 2 * inner_blocks, outer_blocks))
        expect("w2_scale", layer.down_scales, [torch.float32], (experts, outer_blocks, inner_blocks))


def _expert_in_torch(x: torch.Tensor, layer: Layer, expert: int) -> torch.Tensor:
    """In fp32, with the roundings of the plan."""

    def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, scales: Any) -> torch.Tensor:
        matrix = weight[expert].float()
        if scales is None:
            return torch.nn.functional.linear(
                rows.to(x.dtype).float(), matrix, bias if bias is None else bias[expert].float()
            )
        codes, by_row = quantization.in_torch(rows, _SCALING)
        matrix = matrix * scales[expert].repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
        return (codes.float() * by_row.repeat_interleave(SCALE_BLOCK, 1) @ matrix.T).to(x.dtype).float()

    rows = glu_in_torch(linear(x, layer.up, layer.up_bias, layer.up_scales), layer.activation)
    return linear(rows, layer.down, layer.down_bias, layer.down_scales).to(x.dtype).float()


def _in_torch(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """It waits for the device. Fake tensors have no values, and need only the result's layout."""
    layer, total = Layer(*arguments), x.new_zeros(x.shape, dtype=torch.float32)
    if x.untyped_storage().device.type == "meta":
        return total.to(x.dtype)
    names = range(len(layer.up)) if layer.expert_map is None else layer.expert_map.tolist()
    with torch.autocast(x.device.type, enabled=False):
        for index, expert in enumerate(names):
            token, slot = torch.where(layer.indices == index)
            if len(token) and 0 <= expert < len(layer.up):
                rows = _expert_in_torch(x[token], layer, expert)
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


def _products(plan: Builder, rows: Tensor, x: Tensor, layer: Layer, pairs: grouping.Grouping) -> None:
    """The first product gates its sums, so only half of them reach memory."""
    experts, _, inner = layer.down.shape
    if rows.shape[0] <= experts * MIN_DOT_SIDE // 2:
        # Reading the weights is then all the work, and narrow, deep tiles spread that evenly over the cores.
        plan.prefer(MATMUL, columns=64, depth=128)
    else:
        plan.prefer(MATMUL, stages=4)  # Each expert's matrix comes from memory, where a dense layer's is in the cache.
    up, down = (weight.permute((BATCH, COLUMNS, ROWS)) for weight in (layer.up, layer.down))
    activated = plan.empty((rows.shape[0], inner), x.dtype)
    grouped.product(plan, activated, x, up, layer.up_bias, pairs.ends, pairs.tokens, GATES[layer.activation])
    grouped.product(plan, rows, activated, down, layer.down_bias, pairs.ends, None)


def _quantized(plan: Builder, inputs: list[Tensor], source: Function = pointwise.identity) -> Scaled:
    codes, scales = outputs = quantization.outputs_for(plan, inputs[0], _SCALING)
    quantization.apply(plan, outputs, inputs, _SCALING, source)
    return Scaled(codes.unsqueeze(BATCH), scales.unsqueeze(BATCH))


def _scaled_products(plan: Builder, rows: Tensor, x: Tensor, layer: Layer, pairs: grouping.Grouping) -> None:
    """Each token is quantized once, whatever its top k. The gate runs in the second quantization."""
    up, down = Scaled(layer.up, layer.up_scales, SCALE_BLOCK), Scaled(layer.down, layer.down_scales, SCALE_BLOCK)
    both, groups = plan.empty((rows.shape[0], layer.up.shape[1]), x.dtype), Groups(pairs.ends, "m", trusted=True)
    gathering = groups._replace(tokens=pairs.tokens)
    scaled_matmul.product(plan, both.unsqueeze(BATCH), _quantized(plan, [x]), up, fast=False, groups=gathering)
    activated = _quantized(plan, halves(both), GATES[layer.activation])
    scaled_matmul.product(plan, rows.unsqueeze(BATCH), activated, down, fast=False, groups=groups)


def _apply(plan: Builder, result: Tensor, x: Tensor, layer: Layer) -> Tensor:
    if x.numel:
        pairs, rows = _sort(plan, layer), plan.empty((layer.indices.numel, x.shape[1]), x.dtype)
        (_scaled_products if layer.up_scales else _products)(plan, rows, x, layer, pairs)
        combination.forward(plan, result, rows, pairs.places, layer.weights)
    return result


@checked_op(f"fused_experts(Tensor x, {PARAMETERS}) -> Tensor", _check, _in_torch, float8=True)
def fused_experts(plan: Builder, x: Tensor, *arguments: Any) -> Tensor:
    return _apply(plan, plan.output(x.shape, x.dtype), x, Layer(*arguments))


@checked_op(f"fused_experts_(Tensor(a!) x, {PARAMETERS}) -> ()", _check, _in_place_in_torch, float8=True)
def fused_experts_(plan: Builder, x: Tensor, *arguments: Any) -> None:
    _apply(plan, x, x, Layer(*arguments))
