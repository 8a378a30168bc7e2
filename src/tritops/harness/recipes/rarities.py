"""Jagged tensors, unique slices, and the helpers that PyTorch calls from a few of its own ops."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe

# The batch, the longest sequence and the width.
SEQUENCES = Shapes(((3, 5, 2), (9, 70, 72)), ((8, 32, 64), (256, 512, 256), (64, 2048, 1024)))
# The batch, the tokens, the heads and their width.
HEADS = Shapes(((2, 3, 2, 5), (4, 33, 4, 64)), ((2, 16, 4, 32), (64, 512, 12, 64)))
# The sums, their terms, and each term's sides.
COMBINATIONS = Shapes(((2, 3, 5, 5), (3, 5, 72, 130)), ((4, 5, 16, 16), (5, 5, 2048, 2048)))
EDGES = Shapes(((9, 2), (1500, 3)), ((1000, 2), (1 << 22, 2), (1 << 18, 8)))


@recipe("_jagged_to_padded_dense_forward", "_padded_dense_to_jagged_forward", shapes=SEQUENCES)
def sequences(make: Inputs) -> NamedArguments:
    batch, longest, width = make.shape
    offsets = torch.nn.functional.pad((make.indices(longest, batch) + 1).cumsum(0), (1, 0))
    total = int(offsets[-1])
    tensors = {"values": make.values(total, width), "dense": make.values(*make.shape), "offsets": [offsets]}
    return tensors | {"max_lengths": [longest], "total_L": total, "padding_value": 0.5}


@recipe("_transform_bias_rescale_qkv", shapes=HEADS, transposes=False)
def packed_heads(make: Inputs) -> NamedArguments:
    batch, tokens, heads, width = make.shape
    columns = 3 * heads * width
    return {"qkv": make.terms(batch, tokens, columns), "qkv_bias": make.terms(columns), "num_heads": heads}


@recipe("_compute_linear_combination", shapes=COMBINATIONS, dtypes=(torch.float32,))
def linear_combination(make: Inputs) -> NamedArguments:
    return {"input": make.terms(*make.shape[1:]), "coefficients": make.values(*make.shape[:2])}


@recipe("unique_dim", shapes=EDGES, dtypes=(torch.int64, torch.float32), entries=("unique",))
@recipe("unique_dim_consecutive", shapes=EDGES, dtypes=(torch.int64, torch.float32))
def edges(make: Inputs) -> NamedArguments:
    """A graph's edges, of which some repeat."""
    nodes = round(make.shape[0] ** (1 / make.shape[1])) if make.name == "unique_dim" else 2
    return {
        "self": make.indices(nodes, *make.shape).to(make.dtype),
        "dim": 0,
        "return_inverse": True,
        "return_counts": True,
    }


add("_assert_async", shapes=Shapes(((1,),), ((1,),)), overload="", fit=lambda make: {"self": make.positive(1)})
