"""Single calls to time: small ones, large ones, and a fixed sweep over other shapes and layouts."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tritops.harness.benchmarks.timing import accelerator
from tritops.harness.cases.timed_call import Call, TimedCall, timed

aten = torch.ops.aten


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=accelerator(), dtype=dtype)


def small() -> Iterator[TimedCall]:
    x, y, weight, volume = randn(32, 128), randn(32, 128), randn(128), randn(2, 4, 8, 8, 8)
    pooled, indices = F.adaptive_max_pool3d(volume, 4, return_indices=True)
    members = [randn(32, 128, dtype=torch.float32) for _ in range(4)]
    scale, flag = x.new_ones(()).float(), x.new_zeros(1).float()
    growth_tracker = torch.zeros((), dtype=torch.int32, device=accelerator())
    yield timed("add", partial(torch.add, x, y))
    yield timed("add_", partial(x.clone().add_, y))
    yield timed("sub", partial(torch.sub, x, y))
    yield timed("mul by scalar", partial(torch.mul, x, 0.5))
    yield timed("div", partial(torch.div, x, y))
    yield timed("threshold", partial(torch.threshold, x, 0.0, -1.0))
    yield timed("threshold_backward", partial(aten.threshold_backward.default, y, x, 0.0))
    yield timed("cast to fp32", partial(x.float))
    yield timed("cat", partial(torch.cat, [x, y], 1))
    yield timed("softmax", partial(torch.softmax, x, -1))
    yield timed("layer_norm", partial(torch.layer_norm, x, [128], weight, weight))
    yield timed("sum(-1)", partial(torch.sum, x, -1))
    yield timed("adaptive_max_pool3d", partial(aten.adaptive_max_pool3d.default, volume, [4, 4, 4]))
    yield timed(
        "adaptive_max_pool3d_backward", partial(aten.adaptive_max_pool3d_backward.default, pooled, volume, indices)
    )
    yield timed("_foreach_mul_", partial(torch._foreach_mul_, members, 1.0))
    yield timed("_foreach_norm", partial(torch._foreach_norm, members))
    yield timed("AMP unscale", partial(torch._amp_foreach_non_finite_check_and_unscale_, members, flag, scale))
    yield timed(
        "_amp_update_scale_", partial(torch._amp_update_scale_, scale.clone(), growth_tracker, flag, 2.0, 0.5, 1 << 30)
    )
    states = [[member.abs() for member in members] for _ in range(4)]
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    yield timed(
        "_fused_adamw_",
        partial(torch._fused_adamw_, *states, [], [scale] * 4, **settings, amsgrad=False, maximize=False),
    )
    yield timed("hand-back: complex add", partial(torch.add, x.to(torch.cdouble), y.to(torch.cdouble)))
    yield timed("hand-back: aligned mm", partial(torch.mm, x, y.t()))


def large() -> Iterator[TimedCall]:
    x, y, weight, logits = randn(16384, 4096), randn(16384, 4096), randn(4096), randn(4096, 50257)
    transposed = randn(4096, 16384).t()
    yield timed("add", partial(torch.add, x, y))
    yield timed("add bias", partial(torch.add, x, weight))
    yield timed("add transposed", partial(torch.add, x, transposed))
    yield timed("contiguous of transpose", partial(Tensor.contiguous, transposed))
    yield timed("cast to fp32", partial(Tensor.float, x))
    yield timed("threshold", partial(torch.threshold, x, 0.0, -1.0))
    yield timed("threshold_backward", partial(aten.threshold_backward, y, x, 0.0))
    yield timed("gelu", partial(F.gelu, x))
    yield timed("cat", partial(torch.cat, [x, y], 1))
    yield timed("sum rows", partial(torch.sum, x, 1))
    yield timed("sum columns", partial(torch.sum, x, 0))
    yield timed("argmax vocab", partial(torch.argmax, logits, 1))
    yield timed("cumsum", partial(torch.cumsum, x, 1))
    yield timed("softmax", partial(torch.softmax, x, 1))
    yield timed("log_softmax vocab", partial(torch.log_softmax, logits, 1))
    log_probabilities = logits.log_softmax(1)
    yield timed(
        "log_softmax_backward vocab",
        partial(aten._log_softmax_backward_data, logits, log_probabilities, 1, log_probabilities.dtype),
    )
    yield timed("layer_norm", partial(torch.layer_norm, x, [4096], weight, weight))
    _, mean, rstd = torch.native_layer_norm(x, [4096], weight, weight, 1e-5)
    yield timed(
        "layer_norm_backward",
        partial(aten.native_layer_norm_backward, y, x, [4096], mean, rstd, weight, weight, [True] * 3),
    )
    yield timed("rms_norm", partial(torch.rms_norm, x, [4096], weight))
    yield timed("rms_norm_backward", partial(aten._fused_rms_norm_backward, y, x, [4096], rstd, weight, [True] * 2))
    tokens = torch.randint(50257, (16384,), device=accelerator())
    yield timed(
        "embedding_backward", partial(aten.embedding_dense_backward, randn(16384, 768), tokens, 50257, -1, False)
    )
    volume = randn(8, 64, 32, 56, 56, dtype=torch.float16)
    yield timed("adaptive_max_pool3d", partial(aten.adaptive_max_pool3d, volume, [8, 14, 14]))
    for suffix, size in (("", [8, 14, 14]), (" overlap", [7, 13, 13])):
        pooled, indices = aten.adaptive_max_pool3d(volume, size)
        yield timed(
            f"adaptive_max_pool3d_backward{suffix}", partial(aten.adaptive_max_pool3d_backward, pooled, volume, indices)
        )


def _layer_norm_backward(x: Tensor, dim: int) -> Call:
    weight = x.new_ones(x.shape[-1])
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    return partial(aten.native_layer_norm_backward, x.clone(), x, weight.shape, mean, rstd, weight, weight, [True] * 3)


def _batch_norm(x: Tensor, dim: int) -> Call:
    weight = x.new_ones(x.shape[1], dtype=torch.float32)
    return partial(F.batch_norm, x, weight.clone(), weight.clone(), weight, weight, True)


def _pool(x: Tensor, dim: int) -> Call:
    return partial(aten.max_pool2d_with_indices, x, [3, 3], [2, 2], [1, 1])


def _pool_backward(x: Tensor, dim: int) -> Call:
    pooled, indices = _pool(x, dim)()
    return partial(aten.max_pool2d_with_indices_backward, pooled, x, [3, 3], [2, 2], [1, 1], [1, 1], False, indices)


def _embedding_backward(x: Tensor, dim: int) -> Call:
    rows = min(30000, (1 << 27) // x.shape[-1])
    tokens = (rows ** torch.rand(x.shape[:-1], device=accelerator())).long() - 1  # As skewed as words are.
    return partial(aten.embedding_dense_backward, x, tokens, rows, -1, False)


def _positions(x: Tensor, dim: int, *shape: int) -> Tensor:
    return torch.randint(x.shape[dim], shape, device=accelerator())


SWEPT: dict[str, Callable[[Tensor, int], Call]] = {
    "add": lambda x, dim: partial(torch.add, x, torch.randn(x.shape, device=accelerator(), dtype=x.dtype)),
    "mul broadcast": lambda x, dim: partial(torch.mul, x, x.narrow(dim, 0, 1).clone()),
    "where": lambda x, dim: partial(torch.where, x > 0, x, x.clone()),
    "compare": lambda x, dim: partial(torch.gt, x, 0.5),
    "tanh": lambda x, dim: partial(torch.tanh, x),
    "silu_backward": lambda x, dim: partial(aten.silu_backward, x.clone(), x),
    "pow": lambda x, dim: partial(torch.pow, x, 2),
    "cast": lambda x, dim: partial(Tensor.to, x, torch.float16, memory_format=torch.contiguous_format),
    "clone": lambda x, dim: partial(torch.clone, x),
    "fill_": lambda x, dim: partial(x.fill_, 0),
    "cat": lambda x, dim: partial(torch.cat, [x, x.clone()], dim),
    "index_select": lambda x, dim: partial(torch.index_select, x, dim, _positions(x, dim, x.shape[dim])),
    "gather": lambda x, dim: partial(torch.gather, x, dim, _positions(x, dim, *x.shape)),
    "sum": lambda x, dim: partial(torch.sum, x, dim),
    "sum all": lambda x, dim: partial(torch.sum, x),
    "max": lambda x, dim: partial(torch.max, x, dim),
    "var": lambda x, dim: partial(torch.var, x, dim),
    "norm": lambda x, dim: partial(torch.linalg.vector_norm, x, dim=dim),
    "cumsum": lambda x, dim: partial(torch.cumsum, x, dim),
    "softmax": lambda x, dim: partial(torch.softmax, x, dim),
    "softmax_backward": lambda x, dim: partial(aten._softmax_backward_data, x.clone(), x, dim, x.dtype),
    "layer_norm": lambda x, dim: partial(torch.layer_norm, x, x.shape[-1:], x.new_ones(x.shape[-1])),
    "layer_norm_backward": _layer_norm_backward,
    "batch_norm": _batch_norm,
    "max_pool2d": _pool,
    "max_pool2d_backward": _pool_backward,
    "dropout": lambda x, dim: partial(torch.native_dropout, x, 0.1, True),
    "embedding_backward": _embedding_backward,
}
WIDTHS = (3, 8, 31, 64, 77, 197, 256, 768, 1001, 2048, 5000, 12288, 32000, 50257, 262144)


def _swept_input(rng: random.Random) -> tuple[str, Tensor]:
    numel, width = 1 << rng.randint(18, 26), rng.choice(WIDTHS)
    middle = min(rng.choice((2, 7, 16, 100, 512)), max(numel // width, 2))
    shape = [max(numel // (width * middle), 2), middle, width]
    dtype = rng.choice((torch.bfloat16, torch.float32))
    layout = rng.choice(("plain", "plain", "permuted", "sliced"))
    if layout == "permuted":
        order = rng.choice(([0, 2, 1], [1, 0, 2]))
        x = randn(*(shape[dim] for dim in order), dtype=dtype).permute(order)
    elif layout == "sliced":
        x = randn(*shape[:2], width + 8, dtype=dtype)[..., rng.choice((0, 1)) :][..., :width]
    else:
        x = randn(*shape, dtype=dtype)
    return f"{layout} {str(dtype).removeprefix('torch.')} {shape}", x


def sweep(seed: int = 0, each: int = 6) -> Iterator[TimedCall]:
    for name, make in SWEPT.items():
        rng = random.Random(f"{name} {seed}")
        for _ in range(each):
            (description, x), dim = _swept_input(rng), rng.choice((0, 1, 2, 2))
            yield timed(f"{name}, {description}, dim {dim}", make(x, dim))
    rng = random.Random(seed)
    for _ in range(each):
        m, n, k = (rng.choice((512, 1024, 2048, 8192)) + rng.choice((0, 1, 1, 2)) for _ in range(3))
        yield timed(f"mm, [{m}, {k}] by [{k}, {n}]", partial(torch.mm, randn(m, k), randn(n, k).t()))
