"""Ops that look values up by index."""

import math

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Run, expect

MOST_ROWS = 1 << 14

add("gather", fit=lambda make: {"index": make.indices(make.shape[-1], *make.shape)})
add("index_select", fit=lambda make: {"dim": 0, "index": make.indices(make.shape[0], make.shape[0])})


@recipe("embedding", entries=("nn.functional.embedding",))
def embedding(make: Inputs) -> NamedArguments:
    table = min(math.prod(make.shape[:-1]), MOST_ROWS)
    return {"weight": make.values(table, make.shape[-1]), "indices": make.indices(table, *make.shape[:-1])}


@recipe("embedding_dense_backward", entries=("nn.functional.embedding",))
def embedding_backward(make: Inputs) -> NamedArguments:
    table = min(math.prod(make.shape[:-1]), MOST_ROWS)
    return {"indices": make.indices(table, *make.shape[:-1]), "num_weights": table, "padding_idx": -1}


# The bags, their mean size, the table's rows, and their width.
BAGS = Shapes(((5, 3, 7, 5), (70, 9, 50, 72)), ((32, 4, 1000, 16), (4096, 8, 100_000, 128), (16384, 32, 1 << 20, 128)))
IN_BAGS = {"shapes": BAGS, "entries": ("nn.functional.embedding_bag",)}


def _saved_as_on_cuda(ours: Run, stock: Run) -> Run:
    """The CPU saves less than CUDA does, and CUDA leaves a last size unwritten. What either does save must be ours."""
    (pooled, *theirs), (_, *our_saved), (args, _) = stock.result, ours.result, stock.arguments
    (bag_of, sizes, winners), (our_bag_of, our_sizes, our_winners) = theirs, (x.to(pooled.device) for x in our_saved)
    bags, on_cpu, is_sum = len(pooled), pooled.is_cpu, len(args) < 5 or args[4] == 0
    expect((on_cpu and not bag_of.numel()) or bag_of.equal(our_bag_of), "the positions' bags differ")
    expect((on_cpu and is_sum) or sizes[:bags].equal(our_sizes[:bags]), "the bags' sizes differ")
    expect(winners.ndim == 1 or winners.equal(our_winners.clamp(min=0 if on_cpu else -1)), "the winners differ")
    for saved, our in zip(theirs, our_saved):
        (saved.resize_(our.shape) if on_cpu else saved).copy_(our)
    return stock


@recipe("_embedding_bag", "_embedding_bag_forward_only", reconcile=_saved_as_on_cuda, **IN_BAGS)
@recipe("_embedding_bag_backward", "_embedding_bag_dense_backward", **IN_BAGS)
@recipe("_embedding_bag_per_sample_weights_backward", dtypes=(torch.float16, torch.float32), **IN_BAGS)
def embedding_bag(make: Inputs) -> NamedArguments:
    bags, size, rows, width = make.shape
    bag_of = make.indices(bags, bags * size).sort().values
    sizes = bag_of.bincount(minlength=bags)
    return {
        "weight": make.terms(rows, width),
        "grad": make.terms(bags, width),
        "indices": make.indices(rows, bags * size),
        "offsets": sizes.cumsum(0) - sizes,
        "offset2bag": bag_of,
        "bag_size": sizes,
        "maximum_indices": sizes[:0],
        "num_weights": rows,
        "mode": 0,
    }
