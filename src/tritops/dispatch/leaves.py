"""The leaf ops that PyTorch's composite ops call, so that `softmax` can stand for `_softmax` and its gradient.

An entry has the kernels that do the op's own work, on any device. It leaves out the copies, fills, sums and elementwise
arithmetic around them, which the whole program shares. tests/dispatch/test_leaves.py checks each one, and
looks for missing ones in PyTorch's samples.
"""

from typing import NamedTuple

import torch


class Leaves(NamedTuple):
    forward: tuple[str, ...]
    backward: tuple[str, ...]


def _in_this_release(leaves: str) -> tuple[str, ...]:
    return tuple(leaf for leaf in leaves.split() if hasattr(torch.ops.aten, leaf))


def _each(names: str, forward: str, backward: str = "") -> dict[str, Leaves]:
    return dict.fromkeys(names.split(), Leaves(_in_this_release(forward), _in_this_release(backward)))


def _gradients(leaves: str) -> str:
    return " ".join(f"{leaf}_backward" for leaf in leaves.split())


def _with_gradients(names: str, forward: str) -> dict[str, Leaves]:
    return _each(names, forward, _gradients(forward))


_PRODUCTS = "mm bmm mv addmv_ dot"  # PyTorch's own `mv` calls `addmv_`.
_UPSAMPLING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa _adaptive_avg_pool2d
    _adaptive_avg_pool3d"""
_BORDERS = " ".join(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3))
# PyTorch's own `convolution` goes on to these where the vendor's library is not used.
_DIRECT_CONVOLUTIONS = """_conv_depthwise2d conv_depthwise3d _slow_conv2d_forward slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d"""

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
    "cat": "concat concatenate stack hstack vstack dstack column_stack row_stack",
    "clamp": "clip",
    "clone": "contiguous",
    "div": "divide true_divide",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "nansum": "nanmean",
    "ne": "not_equal",
    "neg": "negative",
    "nonzero": "argwhere",
    "pow": "square",
    "sort": "argsort",
    "sub": "subtract",
    "trunc": "fix",
}

COMPOSITES: dict[str, Leaves] = {
    **_each("softmax softmin", "_softmax", "_softmax_backward_data"),
    **_each("log_softmax", "_log_softmax", "_log_softmax_backward_data"),
    **_each("nll_loss", "nll_loss_forward nll_loss2d_forward", "nll_loss_backward nll_loss2d_backward"),
    **_each(
        "cross_entropy cross_entropy_loss",
        "_log_softmax nll_loss_forward nll_loss2d_forward",
        "_log_softmax_backward_data nll_loss_backward nll_loss2d_backward",
    ),
    **_with_gradients("ctc_loss", "_ctc_loss"),
    **_each("multilabel_margin_loss", "multilabel_margin_loss_forward", "multilabel_margin_loss_backward"),
    **_each("logsigmoid log_sigmoid multilabel_soft_margin_loss", "log_sigmoid_forward", "log_sigmoid_backward"),
    # In place, and on a CPU, PyTorch draws the mask with `bernoulli_`.
    **_each("dropout", "native_dropout bernoulli_", "native_dropout_backward"),
    **_each("dropout1d dropout2d dropout3d feature_dropout alpha_dropout feature_alpha_dropout", "bernoulli_"),
    **_each("matmul", _PRODUCTS, "mm bmm mv addmv_"),
    **_each("linear", f"addmm {_PRODUCTS}", "mm bmm mv addmv_"),
    **_each("einsum", "bmm", "bmm"),
    **_each("tensordot inner", "mm dot", "mm"),
    **_each("cross", "linalg_cross", "linalg_cross"),
    **_each("cdist", "_cdist_forward mm bmm", "_cdist_backward mm bmm"),
    **_each("pdist", "_pdist_forward", "_pdist_backward"),
    **_each(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
        f"convolution {_DIRECT_CONVOLUTIONS}",
        "convolution_backward _slow_conv2d_backward",
    ),
    **_with_gradients("layer_norm", "native_layer_norm"),
    **_with_gradients("rms_norm", "_fused_rms_norm"),
    **_with_gradients("group_norm", "native_group_norm"),
    **_with_gradients("weight_norm", "_weight_norm_interface"),
    **_each(
        "batch_norm instance_norm",
        "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm",
        "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
    ),
    **_each("norm vector_norm normalize cosine_similarity", "linalg_vector_norm"),
    **_each("embedding", "index_select embedding embedding_renorm_", "embedding_dense_backward"),
    **_each(
        "embedding_bag",
        "_embedding_bag _embedding_bag_forward_only embedding_renorm_",
        "_embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward",
    ),
    **_each("take_along_dim", "gather", "scatter_add scatter_add_"),
    **_each("fliplr flipud", "flip", "flip"),
    **_with_gradients("max_pool1d max_pool2d", "max_pool2d_with_indices"),
    **_with_gradients("max_pool3d", "max_pool3d_with_indices"),
    **_each("max_unpool1d", "max_unpool2d", "gather"),
    **_with_gradients("avg_pool1d", "avg_pool2d"),
    **_with_gradients("adaptive_max_pool1d", "adaptive_max_pool2d"),
    **_with_gradients("adaptive_avg_pool1d adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    **_with_gradients("adaptive_avg_pool3d", "_adaptive_avg_pool3d"),
    **_with_gradients("interpolate", _UPSAMPLING),
    **_with_gradients("grid_sample grid_sampler", "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"),
    **_each("fold", "col2im", "im2col"),
    **_each("unfold", "im2col", "col2im unfold_backward"),  # The function, and the tensor's method.
    **_with_gradients("prelu", "_prelu_kernel"),
    **_each("rrelu", "rrelu_with_noise"),
    **_with_gradients("relu6", "hardtanh"),
    **_with_gradients("selu celu", "elu"),
    **_each("pad", f"constant_pad_nd {_BORDERS}", f"constant_pad_nd {_gradients(_BORDERS)}"),
    **_each("unique", "_unique2 unique_dim"),
    **_each("logcumsumexp", "_logcumsumexp", "_logcumsumexp"),
    **_each(
        "fake_quantize_per_tensor_affine",
        "fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    ),
    **_each("fake_quantize_per_channel_affine", "fake_quantize_per_channel_affine_cachemask"),
    **_each("randint randint_like", "random_"),
    **_each("rand rand_like", "uniform_"),
    **_each("randn randn_like", "normal_"),
    **_each("to", "_to_copy", "_to_copy"),
    **{name: Leaves((leaf,), ()) for leaf, names in _ALIASES.items() for name in names.split()},
}
