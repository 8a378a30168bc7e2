"""Products. A shape is the batch if there is one, the result's sides, and the length of the sum."""

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments
from tritops.harness.recipes.elementwise import cancelled_gate
from tritops.runtime import torch_private

MATRICES = Shapes(((5, 7, 3), (6, 6, 6), (130, 257, 265)), ((512, 513, 512), (4096, 4096, 4096), (8192, 50257, 768)))
BATCHES = Shapes(((2, 5, 7, 3), (3, 72, 136, 120)), ((8, 32, 32, 32), (96, 1024, 1024, 64), (16, 1024, 1024, 1024)))
VECTORS = Shapes(((5, 3), (72, 1024)), ((32, 128), (5632, 2048), (32000, 4096)))


def allows_tf32(arguments: Arguments) -> bool:
    (first, *_), _ = arguments
    return first.dtype is torch.float32 and torch_private.allows_tf32("matmul")


@recipe("mm", "addmm", "addmm_", shapes=MATRICES, overload="", tf32=allows_tf32)
@recipe("bmm", "baddbmm", "baddbmm_", shapes=BATCHES, overload="", tf32=allows_tf32)
def matrices(make: Inputs) -> NamedArguments:
    *batch, m, n, k = make.shape
    a, b = make.values(*batch, m, k), make.terms(*batch, k, n)
    if "add" not in make.name:
        return {"self": a, "mat2": b}
    addend = make.values(*batch, m, n) if make.name.endswith("_") else make.terms(n)
    return {"self": addend, "mat1": a, "mat2": b, "batch1": a, "batch2": b}


@recipe("addbmm", "addbmm_", shapes=BATCHES._replace(checked=((2, 5, 7, 3), (3, 40, 72, 50))), tf32=allows_tf32)
def summed_batch(make: Inputs) -> NamedArguments:
    return matrices(make) | {"self": make.values(*make.shape[1:3])}


def _cancelled_gelu(arguments: Arguments, result: Tensor) -> Tensor | float:
    """The left tail, as for `gelu` alone."""
    args, kwargs = arguments
    scales = {name: value for name, value in kwargs.items() if name in ("alpha", "beta")}
    gated = torch.addmm(*args, **scales), result.new_ones(()), "gelu"
    return cancelled_gate((gated, {}), result) if kwargs.get("use_gelu") else 0


add(
    "_addmm_activation",
    fit=matrices,
    shapes=MATRICES._replace(checked=MATRICES.checked[:2]),
    tf32=allows_tf32,
    slack=_cancelled_gelu,
)


@recipe("mv", "addmv", "addmv_", shapes=VECTORS)
def matrix_and_vector(make: Inputs) -> NamedArguments:
    matrix, (m, k) = make.values(*make.shape), make.shape
    return {"self": matrix if make.name == "mv" else make.values(m), "mat": matrix, "vec": make.values(k)}


def _cancelled_gate_of_layers(arguments: Arguments, result: Tensor) -> Tensor | float:
    (x, weights, biases, _, activation), _ = arguments
    if activation is None:
        return 0
    gate, value = (torch.nn.functional.linear(x, weight, bias) for weight, bias in zip(weights, biases))
    return cancelled_gate(((gate, value, activation), {}), result)


add("row_linear", slack=_cancelled_gate_of_layers)
add("dot", "vdot", shapes=Shapes(((5,), (40_000,)), ((4096,), (1 << 26,))))


QUANTIZED = Shapes(((17, 8, 16), (136, 264, 200)), ((32, 512, 512), (4096, 4096, 4096), (32, 11008, 4096)))
# The groups, and the sides of each one's product.
GROUPS = Shapes(((3, 5, 8, 16), (4, 40, 72, 200)), ((8, 16, 256, 256), (8, 2048, 4096, 4096), (128, 256, 1536, 2048)))


@recipe("_int_mm", shapes=QUANTIZED, dtypes=(torch.int8,), transposes=False)
def integer_matrices(make: Inputs) -> NamedArguments:
    """The weight is stored by rows, as a linear layer's is. cuBLAS refuses some other layouts."""
    m, n, k = make.shape
    return {"self": make.values(m, k), "mat2": make.values(n, k).t()}


@recipe("_weight_int8pack_mm", shapes=QUANTIZED._replace(checked=((1, 8, 32), (40, 72, 192))), transposes=False)
def int8_weight(make: Inputs) -> NamedArguments:
    m, n, k = make.shape
    return {"self": make.terms(m, k), "mat2": make.values(n, k, dtype=torch.int8), "scales": make.positive(n)}


@recipe("_grouped_mm", shapes=GROUPS, transposes=False, tf32=allows_tf32)
def groups(make: Inputs) -> NamedArguments:
    count, m, n, k = make.shape
    ends = make.indices(count, count * m).bincount(minlength=count).cumsum(0).int()
    return {"self": make.values(count * m, k), "mat2": make.terms(count, n, k).mT, "offs": ends}
