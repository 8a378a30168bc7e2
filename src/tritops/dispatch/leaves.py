"""The leaf ops that PyTorch's composite ops call, so that `softmax` can stand for `_softmax` and its gradient.

An entry has the kernels that do the op's own work, on any device. It leaves out the copies, fills, sums and elementwise
arithmetic around them, which the whole program shares. tests/dispatch/test_leaves.py checks each one.
"""

from typing import NamedTuple


class Leaves(NamedTuple):
    forward: tuple[str, ...]
    backward: tuple[str, ...]


def _each(names: str, forward: str, backward: str = "") -> dict[str, Leaves]:
    return dict.fromkeys(names.split(), Leaves(tuple(forward.split()), tuple(backward.split())))


def _with_gradients(names: str, forward: str) -> dict[str, Leaves]:
    return _each(names, forward, " ".join(f"{leaf}_backward" for leaf in forward.split()))


_PRODUCTS = "mm bmm mv addmv_ dot"  # PyTorch's own `mv` calls `addmv_`.
_UPSAMPLING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d"""

# Other names for one leaf.
_ALIASES = {
    "abs": "absolute",
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "cat": "concat concatenate stack hstack vstack",
    "clamp": "clip",
    "clone": "contiguous",
    "div": "divide true_divide",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "pow": "square",
    "sort": "argsort",
    "sub": "subtract",
    "trunc": "fix",
}

COMPOSITES: dict[str, Leaves] = {
    **_each("softmax softmin", "_softmax", "_softmax_backward_data"),
    **_each("log_softmax", "_log_softmax", "_log_softmax_backward_data"),
    **_each("nll_loss", "nll_loss_forward", "nll_loss_backward"),
    **_each(
        "cross_entropy cross_entropy_loss",
        "_log_softmax nll_loss_forward",
        "_log_softmax_backward_data nll_loss_backward",
    ),
    # In place, and on a CPU, PyTorch draws the mask with `bernoulli_`.
    **_each("dropout", "native_dropout bernoulli_", "native_dropout_backward"),
    **_each("dropout1d dropout2d dropout3d feature_dropout alpha_dropout", "bernoulli_"),
    **_each("matmul", _PRODUCTS, "mm bmm mv addmv_"),
    **_each("linear", f"addmm {_PRODUCTS}", "mm bmm mv addmv_"),
    **_each("einsum", "bmm", "bmm"),
    **_with_gradients("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", "convolution"),
    **_with_gradients("layer_norm", "native_layer_norm"),
    **_with_gradients("rms_norm", "_fused_rms_norm"),
    **_with_gradients("group_norm", "native_group_norm"),
    **_with_gradients("weight_norm", "_weight_norm_interface"),
    **_each(
        "batch_norm instance_norm",
        "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm",
        "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
    ),
    **_each("norm vector_norm normalize", "linalg_vector_norm"),
    **_each("embedding", "index_select embedding", "embedding_dense_backward"),
    **_with_gradients("max_pool1d max_pool2d", "max_pool2d_with_indices"),
    **_with_gradients("avg_pool1d", "avg_pool2d"),
    **_with_gradients("adaptive_max_pool1d", "adaptive_max_pool2d"),
    **_with_gradients("adaptive_avg_pool1d adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    **_with_gradients("adaptive_avg_pool3d", "_adaptive_avg_pool3d"),
    **_with_gradients("interpolate", _UPSAMPLING),
    **_with_gradients("relu6", "hardtanh"),
    **_with_gradients("selu", "elu"),
    **_each("pad", "constant_pad_nd", "constant_pad_nd"),
    **_each("unique", "_unique2"),
    **_each("rand rand_like", "uniform_"),
    **_each("randn randn_like", "normal_"),
    **_each("to", "_to_copy", "_to_copy"),
    **{name: Leaves((leaf,), ()) for leaf, names in _ALIASES.items() for name in names.split()},
}
