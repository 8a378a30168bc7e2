"""The ops that make complex tensors. A case's dtype is that of the parts."""

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import Arguments

add("complex", dtypes=(torch.float32,))
add("polar", fit=lambda make: {"angle": make.terms(*make.shape)}, dtypes=(torch.float32,))


@recipe("conj_physical_", dtypes=(torch.float32,))
@recipe("conj_physical", dtypes=(torch.float32,), overload="out", unread=("out",))
def conjugate(make: Inputs) -> NamedArguments:
    z = torch.complex(make.values(*make.shape), make.values(*make.shape))
    return {"self": z, "out": torch.zeros_like(z)}


def _rounded_angle(arguments: Arguments, parts: Tensor) -> Tensor | float:
    """CUDA finds a complex root from its angle, whose last place may be all of the smaller part."""
    (x, *_), _ = arguments
    return 2 * epsilon(parts.dtype) * parts.abs().amax(-1, keepdim=True) if x.is_complex() else 0


add("sqrt", "sqrt_", slack=_rounded_angle)
