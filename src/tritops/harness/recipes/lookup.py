"""Ops that look values up by index."""

import math

from tritops.harness.cases.recipe import Inputs, NamedArguments, add, recipe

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
