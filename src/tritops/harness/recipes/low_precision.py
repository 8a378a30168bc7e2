"""Products in fp8 and with weights of four bits. Their shapes are as for the other products."""

import functools

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments, replicate
from tritops.harness.recipes.products import GROUPS, QUANTIZED
from tritops.ops.low_precision.scaled_products import Scaling

SCALED = QUANTIZED._replace(checked=((5, 16, 32), (136, 272, 208)))
SCALED_GROUPS = GROUPS._replace(checked=((3, 5, 16, 32), (4, 40, 80, 208)))
PACKED = Shapes(((3, 8, 128), (40, 72, 384)), ((1, 4096, 4096), (32, 11008, 4096), (4096, 4096, 4096)))
GROUP = 128


def _matrices(make: Inputs, *shape: int) -> Tensor:
    """Checked ones have small whole numbers, whose sums are exact even in an accumulator of fewer bits than fp32."""
    return (make.uniform(-8, 8, *shape).round() if make.varied else make.uniform(-1, 1, *shape)).to(make.dtype)


def _scales(make: Inputs, *shape: int) -> Tensor:
    return make.uniform(-8, 8, *shape).round().exp2()


def _cancelled_terms(name: str, arguments: Arguments, result: Tensor) -> Tensor:
    """No fp64 call can show how much terms cancel, but one on magnitudes does. Hopper sums fp8 in about 14 bits."""
    (a, b, *rest), kwargs = replicate(arguments)
    for matrices in a, b:
        matrices.view(torch.uint8).bitwise_and_(0x7F)
    return getattr(torch.ops.aten, name)(a, b, *rest, **kwargs).float().abs() * (2**-11 if a.is_cuda else 2**-20)


def _with_scales(make: Inputs, a_scales: Tensor, b_scales: Tensor) -> NamedArguments:
    if not make.name.endswith("_v2"):
        return {"scale_a": a_scales, "scale_b": b_scales, "out_dtype": torch.bfloat16}
    stated = {"recipe_a": [int(Scaling.ROW)], "recipe_b": [int(Scaling.ROW)], "swizzle_a": [], "swizzle_b": []}
    return {"scale_a": [a_scales], "scale_b": [b_scales], "out_dtype": torch.bfloat16, **stated}


def scaled_matrices(make: Inputs) -> NamedArguments:
    m, n, k = make.shape
    scales = _with_scales(make, _scales(make, m, 1), _scales(make, 1, n))
    return {"self": _matrices(make, m, k), "mat2": _matrices(make, n, k).t(), **scales}


def scaled_groups(make: Inputs) -> NamedArguments:
    count, m, n, k = make.shape
    ends = make.indices(count, count * m).bincount(minlength=count).cumsum(0).int()
    scales = _with_scales(make, _scales(make, count * m), _scales(make, count, n))
    return {"self": _matrices(make, count * m, k), "mat2": _matrices(make, count, n, k).mT, "offs": ends, **scales}


for _stem, _fit, _shapes in (
    ("_scaled_mm", scaled_matrices, SCALED),
    ("_scaled_grouped_mm", scaled_groups, SCALED_GROUPS),
):
    for _name in _stem, f"{_stem}_v2":
        _slack = functools.partial(_cancelled_terms, _name)
        add(_name, fit=_fit, shapes=_shapes, dtypes=(torch.float8_e4m3fn,), transposes=False, slack=_slack)


@recipe(
    "_convert_weight_to_int4pack",
    shapes=Shapes(((5, 128), (136, 640)), ((512, 512), (11008, 4096))),
    dtypes=(torch.uint8,),
    transposes=False,
)
def int4_pairs(make: Inputs) -> NamedArguments:
    n, k = make.shape
    return {"self": make.indices(256, n, k // 2).byte(), "innerKTiles": 8}


@recipe("_weight_int4pack_mm", shapes=PACKED, dtypes=(torch.bfloat16,), transposes=False)
def int4_weight(make: Inputs) -> NamedArguments:
    """Any bits are a packed weight."""
    m, n, k = make.shape
    packed = make.indices(256, n // 8, k // 128, 32, 16).byte().view(torch.int32)
    return {
        "self": make.terms(m, k),
        "mat2": packed,
        "qGroupSize": GROUP,
        "qScaleAndZeros": make.terms(k // GROUP, n, 2),
    }
