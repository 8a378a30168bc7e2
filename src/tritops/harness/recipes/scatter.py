"""Ops that write by index, subscripts, flips and triangles."""

import math

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments, Run

MATRICES = Shapes(((3, 5), (72, 512), (5, 7001)), ((32, 128), (4096, 1024), (16384, 4096)))
# A third dimension stands for a batch of sequences, whose gradients are added to a table's rows.
ASSIGNED = Shapes(((3, 5), (4, 20, 512), (72, 512)), ((32, 128), (16384, 4096), (8, 1024, 768)))
SLICES = Shapes(MATRICES.checked[:2], MATRICES.timed)
TRIANGLES = Shapes(MATRICES.checked, ((128, 128), (8192, 8192), (96, 1023, 1023)))
MIRRORED = Shapes(MATRICES.checked, ((32, 128), (16384, 4096), (256, 3, 224, 224)))


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _same_winners(ours: Run, stock: Run, positions: Tensor, values: Tensor) -> Run:
    """Where several values are stored to one element any may win, so PyTorch is given ours if it is one of them."""
    our_values = ours.result.to(positions.device).flatten()
    found, values = our_values[positions], values.to(positions.device).expand(positions.shape)
    won = torch.zeros_like(our_values, dtype=torch.bool)
    won[positions[(found == values) | (found.isnan() & values.isnan())]] = True
    kept = stock.result.data  # It has a separate version counter.
    kept.copy_(torch.where(won, our_values, kept.flatten()).view(kept.shape))
    return stock._replace(result=kept)


def _reconcile_scatter(ours: Run, stock: Run) -> Run:
    (x, dim, index, source), options = stock.arguments
    if "reduce" in options or not isinstance(source, Tensor) or torch.are_deterministic_algorithms_enabled():
        return stock
    index, source = torch.atleast_1d(index, source)
    positions = _numbered(torch.atleast_1d(x)).gather(dim, index)
    return _same_winners(ours, stock, positions, source[tuple(map(slice, index.shape))])


def _reconcile_index_put(ours: Run, stock: Run) -> Run:
    (x, indices, values, *flags), options = stock.arguments
    if options.get("accumulate", flags and flags[0]) or torch.are_deterministic_algorithms_enabled():
        return stock
    return _same_winners(ours, stock, torch.ops.aten.index(_numbered(x), indices), values)


@recipe("scatter", "scatter_", shapes=MATRICES, overload="src", reconcile=_reconcile_scatter)
@recipe("scatter_add*", "scatter_reduce*", shapes=MATRICES)
def scatter(make: Inputs) -> NamedArguments:
    return {"index": make.indices(make.shape[-1], *make.shape), "reduce": "amax"}


@recipe("index_add*", shapes=MATRICES)
@recipe("index", shapes=MATRICES, entries=("__getitem__",))
def rows(make: Inputs) -> NamedArguments:
    index = make.indices(make.shape[0], make.shape[0])
    return {"dim": 0, "index": index, "indices": [index]}


@recipe("index_put*", "_index_put_impl_", shapes=ASSIGNED, entries=("__getitem__",), reconcile=_reconcile_index_put)
def index_put(make: Inputs) -> NamedArguments:
    *tokens, width = make.shape
    table = make.values(math.prod(tokens), width)
    return {"self": table, "indices": [make.indices(len(table), *tokens)], "accumulate": len(tokens) > 1}


def _reconcile_index_copy(ours: Run, stock: Run) -> Run:
    (x, dim, index, source), _ = stock.arguments
    if not (x.numel() and index.numel()) or torch.are_deterministic_algorithms_enabled():
        return stock
    return _same_winners(ours, stock, _numbered(x).index_select(dim, index.flatten()), source)


def _reconcile_put(ours: Run, stock: Run) -> Run:
    (x, index, source, *flags), options = stock.arguments
    if options.get("accumulate", flags and flags[0]):
        return stock
    return _same_winners(ours, stock, index.flatten() % x.numel(), source.flatten())


@recipe("index_copy", "index_copy_", shapes=SLICES, reconcile=_reconcile_index_copy)
@recipe("index_reduce", "index_reduce_", shapes=SLICES)
@recipe("index_fill_", shapes=SLICES, overload="int_Scalar")
def slices(make: Inputs) -> NamedArguments:
    return {**rows(make), "reduce": "amax"}


@recipe("take", shapes=SLICES)
@recipe("put_", shapes=SLICES, reconcile=_reconcile_put)
def flat(make: Inputs) -> NamedArguments:
    return {"index": make.indices(math.prod(make.shape), *make.shape)}


def _has_another_pitch(arguments: Arguments) -> bool:
    """CUDA's kernel takes the distance between rows for their length."""
    (table, *_), _ = arguments
    return table.ndim == 2 and table.stride(0) != table.shape[1]


@recipe("embedding_renorm_", shapes=SLICES, entries=("nn.functional.embedding",), wrong_on_cuda=_has_another_pitch)
def embedding_renorm(make: Inputs) -> NamedArguments:
    return {"indices": make.indices(make.shape[0], make.shape[0]), "max_norm": 1.5, "norm_type": 2.0}


add("triu", "triu_", "tril", "tril_", shapes=TRIANGLES)
add("flip", shapes=MIRRORED, fit=lambda make: {"dims": [-1]})
