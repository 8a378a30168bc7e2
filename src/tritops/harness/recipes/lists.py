"""Tensor lists. A list's shape is the number of its members, then the shape of each."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe

LISTS = Shapes(((3, 5), (3, 9001)), ((4, 4096), (448, 65536), (4000, 5001), (48, 1 << 21)))

add("_foreach_*", shapes=LISTS)
add("_foreach_copy_", "_foreach_zero_", shapes=LISTS, unread=("self",))


@recipe("_fused_adam*", "_fused_sgd_", shapes=LISTS, overload="", unwritten=("grads",))
def optimizer(make: Inputs) -> NamedArguments:
    steps, squares = [make.single(3) for _ in range(make.shape[0])], [x.abs() for x in make.values(*make.shape)]
    return {"exp_avg_sqs": squares, "max_exp_avg_sqs": [], "state_steps": steps}


@recipe("_fused_adagrad_", shapes=LISTS, overload="", unwritten=("grads", "state_steps"))
def adagrad(make: Inputs) -> NamedArguments:
    state = optimizer(make)
    return {"state_sums": state["exp_avg_sqs"], "state_steps": state["state_steps"]}


@recipe("_amp_foreach_*", shapes=LISTS, dtypes=(torch.float16, torch.float32))
def unscale(make: Inputs) -> NamedArguments:
    return {"found_inf": make.single(0), "inv_scale": make.single(1 - 2**-8)}


@recipe("_amp_update_scale_", shapes=Shapes(((1,),), ((1,),)), dtypes=(torch.float32,))
def update_scale(make: Inputs) -> NamedArguments:
    tracker = {"growth_tracker": make.single(0, torch.int32), "growth_interval": 1}
    return {"self": make.single(8), "found_inf": make.single(0), **tracker}


# The number of tensors, the chunks, and each tensor's sides.
SHARDS = Shapes(((3, 2, 5, 3), (5, 4, 70, 128)), ((8, 8, 64, 64), (16, 8, 4096, 1024)))


@recipe("_chunk_cat", shapes=SHARDS)
def chunk_cat(make: Inputs) -> NamedArguments:
    count, chunks, *sides = make.shape
    return {"tensors": [make.values(*sides) for _ in range(count)], "dim": 0, "num_chunks": chunks}


@recipe("split_with_sizes_copy", shapes=SHARDS)
def split_with_sizes_copy(make: Inputs) -> NamedArguments:
    count, chunks, height, width = make.shape
    size = height * width // chunks
    return {"self": make.values(chunks, count * size), "split_sizes": [size] * count, "dim": 1}
