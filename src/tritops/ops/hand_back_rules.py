"""What is known of the ops' speed: which are off by default, and which calls the others hand back."""

import fnmatch

from tritops.runtime.registry import COMPLEX_PLANNERS

# These are off unless they are named. The first have never been timed beside PyTorch on a GPU.
_UNTIMED = "_foreach_clone _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward"
# These are slower on some calls, and their planners have no rule that hands those back.
_WITHOUT_A_RULE = "_addmm_activation erfinv erfinv_ lgamma lgamma_"
OFF_UNLESS_NAMED = frozenset(f"{_UNTIMED} {_WITHOUT_A_RULE}".split())

# Bounds that the rules of several families share.
HOST_BOUND_ELEMENTS = 1 << 22  # Up to here a call takes the host's time, so the side with fewer launches wins.
CACHED_BYTES = 1 << 24  # Up to here a second pass over a tensor, as after clearing it, finds it in the L2 cache.

_SLOW_WRITES = "many writes that multiply, add single elements or keep their order, and a few into a large narrow dtype"
# In words, the calls that planners hand back with `slower_if`. The tests fail for an op that is missing here.
_CALLS = {
    "_scaled_mm* _grouped_mm": "all but small products",
    "_scaled_grouped_mm*": "all but small products and those of many groups with few rows each",
    "_weight_int4pack_mm": "few rows, or a small weight",
    "mm addmm* *bmm *bmm_ *mv *mv_ *dot": (
        "all but small linear layers with few rows, large half-precision ones that are unaligned or have one row, and "
        "narrow fp32 ones of changing length"
    ),
    "cudnn_batch_norm*": "channels last, where cuDNN keeps the batch on the chip",
    "_batch_norm_with_update batch_norm_backward": "batches that cuDNN keeps on the chip",
    "*cudnn_attention*": "shapes that are likely to recur",
    "copy_ clone": "large strided complex tensors, and casts from real to complex128",
    "fill_ zero_": "large views with gaps",
    "channel_shuffle": "a shuffle in which no channel moves",
    "grid_sampler_?d_backward": "most calls with many points in fp32 or fp64, but for images of up to four channels",
    "_thnn_fused_*_cell": "many unaligned rows of four bytes an element or more",
    "_weight_norm_interface": "long fp32 slices that fit in the L2 cache",
    "binary_cross_entropy": "many elements with no reduction",
    "cat": "many interleaved parts",
    "_foreach_norm _foreach_max": "members with gaps",
    "fractional_max_pool*_backward": "half precision",
    "max_pool3d_with_indices_backward": "large calls whose windows overlap much",
    "*max_pool*_backward": "few planes",
    "*upsample* *avg_pool*": "a very long axis",
    "sort topk _unique* isin multinomial": "many elements in long rows",
    "cumsum* cumprod*": "one very long row",
    "nonzero masked_select unique_consecutive equal": "few elements",
    "batch_norm_backward_elemt multi*_margin_loss_backward": "few elements",
    "embedding_dense_backward": "very few or very many indices",
    "kthvalue *median": "all but many short rows of about a power of two",
    "mode": "few elements in short rows, and very long rows",
    "_logcumsumexp repeat_interleave unique_dim_consecutive": "one very long row",
    "unique_dim": "slices of more than two elements, and very many slices",
    "segment_reduce": "few elements, and long or very many segments",
    "_segment_reduce_backward": "narrow slices, very many segments, and few elements with offsets",
    "_embedding_bag _embedding_bag_forward_only": "a few long bags, and many unaligned rows in half precision",
    "_embedding_bag_backward _embedding_bag_dense_backward": "very many indices, and a maximum",
    "put_": "many writes, and a few into a large tensor of under 32 bits",
    "index_copy* index_reduce*": _SLOW_WRITES,
    "embedding_renorm_ nonzero_static _padded_dense_to_jagged_forward": "what outgrows the L2 cache",
    "max_unpool*": "what outgrows the L2 cache, in few or huge planes",
    "histc": "all but many elements in many bins",
    "bincount": "all but many elements with a large minlength",
    "*aminmax": "many unaligned rows of four bytes an element or more",
    "_pdist_forward": "few or long rows",
    "_pdist_backward": "few rows",
    "multi_margin_loss": "all but very many short rows",
    "linalg_cross": "many vectors whose components are neighbours",
    "logspace": "many steps, but for fp64",
    "replication_pad*_backward": "wide pads",
    "*conv_depthwise*": "large calls, and large filters",
    "slow_conv_transpose*": "large samples, unless they are halves with several taps, and few samples with strides",
    "*slow_conv*": "large samples, unless they are halves with several taps",
    "_foreach_powsum": "members with gaps",
    "_addmm_activation": "as for addmm",
    "scatter* index_add* *index_put*": _SLOW_WRITES,
}
_SERVE_COMPLEX128 = ("abs", "angle", "eq", "eq_", "ne", "ne_", "cat", "zero_")  # Unlike the other ops that take it.


def slower_calls(name: str) -> str | None:
    matches = (calls for globs, calls in _CALLS.items() for glob in globs.split() if fnmatch.fnmatchcase(name, glob))
    takes_complex = any(overload.partition(".")[0] == f"aten::{name}" for overload in COMPLEX_PLANNERS)
    takes_complex &= name not in _SERVE_COMPLEX128
    return "; ".join(filter(None, [next(matches, ""), "complex128" * takes_complex])) or None
