"""Distances, segments, histograms and the rarer reductions."""

import torch

from tritops.harness.cases.recipe import ROWS, Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import Arguments, Run, expect, tensors_in
from tritops.harness.recipes.sorting import CUMULATIVE, MASKS

# The rows of each operand, and their width.
POINTS = Shapes(((4, 3, 5), (33, 40, 40)), ((32, 32, 16), (1024, 1024, 64), (4096, 4096, 3), (512, 512, 1024)))
REDUCED = Shapes(MASKS.checked, ROWS.timed)
FULL_PRECISION = torch.float32, torch.float64


def _counts_nans(arguments: Arguments) -> bool:
    """With an order of 0, CUDA's kernel in torch 2.11 counts a NaN as a gap. Later ones return NaN, as the CPU does."""
    args, kwargs = arguments
    order = next((x for x in args if isinstance(x, int | float)), kwargs.get("p"))
    return order == 0 and not all(x.isfinite().all() for x in tensors_in(arguments))


@recipe("_cdist_*", shapes=POINTS, dtypes=FULL_PRECISION, entries=("cdist",), wrong_on_cuda=_counts_nans)
@recipe(
    "_pdist_*",
    shapes=POINTS,
    dtypes=FULL_PRECISION,
    entries=("nn.functional.pdist",),
    transposes=False,
    wrong_on_cuda=_counts_nans,
)
def distances(make: Inputs) -> NamedArguments:
    rows, others, width = make.shape
    x, y, aten = make.terms(rows, width), make.terms(others, width), torch.ops.aten
    found = aten._cdist_forward(x, y, 2, 2) if "cdist" in make.name else aten._pdist_forward(x)
    saved = {"grad": make.terms(*found.shape), "cdist": found, "pdist": found}
    return {"x1": x, "x2": y, "self": x, "p": 2.0, "compute_mode": 2, **saved}


add("aminmax", "count_nonzero", "nansum", shapes=REDUCED)
add("_aminmax", shapes=REDUCED, fit=lambda make: {"dim": -1})
add("linalg__powsum", shapes=REDUCED)
add("trace", shapes=Shapes(((3, 5), (300, 300)), ((128, 128), (8192, 8192))), dtypes=FULL_PRECISION)
add("renorm", "renorm_", shapes=REDUCED, fit=lambda make: {"p": 2, "dim": 0, "maxnorm": 1.5})
add("_logcumsumexp", shapes=CUMULATIVE, fit=lambda make: {"self": make.terms(*make.shape)})


def _same_answer(ours: Run, stock: Run) -> Run:
    expect(ours.result is stock.result, f"we say {ours.result}")
    return stock


@recipe("equal", shapes=REDUCED, reconcile=_same_answer)
def equal(make: Inputs) -> NamedArguments:
    """Those that are checked differ in their last element, if they are not small."""
    x = make.values(*make.shape)
    other = x.clone()
    other.view(-1)[-1] *= -1 if make.varied and x.numel() > 100 else 1
    return {"self": x, "other": other}


@recipe("_cummax_helper", "_cummin_helper", shapes=CUMULATIVE, unread=("values", "indices"))
def running_extreme(make: Inputs) -> NamedArguments:
    """PyTorch's kernels write out of bounds for a negative dimension."""
    return {"indices": make.indices(1, *make.shape), "dim": len(make.shape) - 1}


@recipe("_masked_softmax*", transposes=False)
def masked_softmax(make: Inputs) -> NamedArguments:
    mask = make.values(*make.shape, dtype=torch.bool).index_fill(-1, make.indices(1, 1), False)
    return {"mask": mask, "mask_type": 2, "output": make.terms(*make.shape).masked_fill(mask, -torch.inf).softmax(-1)}


# The segments, their mean length, and the size of a slice.
SEGMENTS = Shapes(((5, 3, 2), (70, 9, 72)), ((32, 4, 16), (16384, 16, 128), (1 << 20, 8, 1), (256, 4096, 64)))


@recipe("segment_reduce", "_segment_reduce_backward", shapes=SEGMENTS, entries=("_segment_reduce",))
def segment_reduce(make: Inputs) -> NamedArguments:
    count, length, width = make.shape
    lengths, grad = make.indices(count, count * length).bincount(minlength=count), make.terms(count, width)
    return {
        "data": make.terms(count * length, width),
        "reduce": "sum",
        "lengths": lengths,
        "grad": grad,
        "output": grad,
    }


@recipe("histc", shapes=MASKS, dtypes=FULL_PRECISION)
def histc(make: Inputs) -> NamedArguments:
    return {"self": make.terms(*make.shape), "bins": 100, "min": -1, "max": 1.5}


# The elements and the bins.
COUNTED = Shapes(((9, 4), (40_000, 64), (3000, 5000)), ((4096, 64), (1 << 24, 256), (1 << 24, 1 << 20)))


@recipe("bincount", shapes=COUNTED, dtypes=(torch.int64, torch.int32))
def bincount(make: Inputs) -> NamedArguments:
    count, bins = make.shape
    return {"self": make.indices(bins, count).to(make.dtype)}
