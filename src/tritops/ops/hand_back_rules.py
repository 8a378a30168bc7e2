"""What is known of the ops' speed: which families have been timed, and which calls they hand back."""

import fnmatch
from collections.abc import Sequence

from tritops.runtime.registry import COMPLEX_PLANNERS, Op

# The families that have been timed beside PyTorch on a GPU. Ours that are missing here are off by default.
_TIMED = """
    elementwise.activations elementwise.arithmetic elementwise.logic elementwise.transcendental indexing.lookup
    indexing.scatter indexing.selecting indexing.subscripts movement.copies movement.padding movement.rearrange
    nn.attention nn.convolution nn.cudnn_attention nn.dropout nn.losses nn.pointwise_losses nn.pooling nn.upsampling
    norms.batch_norm norms.group_norm norms.layer_norm norms.weight_norm optim.adam optim.amp optim.list_norms optim.sgd
    products random reduction.reductions reduction.softmax reduction.sorting
""".split()

# In words, the calls that planners hand back with `slower_if`. The tests fail for an op that is missing here.
_CALLS = {
    "_scaled_mm* _grouped_mm": "all but small products",
    "_scaled_grouped_mm*": "all but small products and those of many groups with few rows each",
    "_weight_int4pack_mm": "few rows, or a small weight",
    "*mm *mm_ *mv *mv_ *dot": (
        "all but small linear layers with few rows, large half-precision ones that are unaligned or have one row, and "
        "narrow fp32 ones of changing length"
    ),
    "cudnn_batch_norm*": "channels last, where cuDNN keeps the batch on the chip",
    "*cudnn_attention*": "shapes that are likely to recur",
    "copy_ clone": "large strided complex tensors, casts between real and complex, and fp8",
    "fill_ zero_": "large views with gaps, and fp8",
    "_to_copy index index_select where eq ne": "fp8, which has not been timed",
    "_weight_norm_interface": "long fp32 slices that fit in the L2 cache",
    "binary_cross_entropy": "many elements with no reduction",
    "cat": "many interleaved parts, and fp8",
    "_foreach_norm _foreach_max": "members with gaps",
    "*max_pool*_backward": "few planes",
    "*upsample* *avg_pool*": "a very long axis",
    "sort topk _unique* isin multinomial": "many elements in long rows",
    "cumsum* cumprod*": "one very long row",
    "nonzero masked_select": "few elements",
    "embedding_dense_backward": "very few or very many indices",
    "kthvalue *median mode": "many elements in long rows",
    "_logcumsumexp repeat_interleave *segment_reduce*": "one very long row",
    "_embedding_bag*backward": "very many indices, and sparse narrow writes for a maximum",
    "index_copy* index_reduce* put_ embedding_renorm_": "large products, large writes in order, sparse narrow writes",
    "_foreach_powsum": "members with gaps",
    "_addmm_activation": "as for addmm",
    "scatter* index_add* *index_put*": "large products, large sums by element or in order, sparse narrow writes",
}


def untimed(ops: Sequence[Op]) -> set[str]:
    """The names of ours that have no overload in a family that has been timed. A user's own op is never among them."""
    waiting = {op for op in ops if (family := op.family.partition(f"{__package__}.")[2]) and family not in _TIMED}
    return {op.name for op in waiting} - {op.name for op in ops if op not in waiting}


def slower_calls(name: str) -> str | None:
    matches = (calls for globs, calls in _CALLS.items() for glob in globs.split() if fnmatch.fnmatchcase(name, glob))
    takes_complex = any(overload.partition(".")[0] == f"aten::{name}" for overload in COMPLEX_PLANNERS)
    return "; ".join(filter(None, [next(matches, ""), "complex numbers" * takes_complex])) or None
