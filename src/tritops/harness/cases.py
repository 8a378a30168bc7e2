"""A call of any op for a given dtype and shape, made from its schema. Tests, benchmarks and the tuner share them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.dispatch.selection import aten_ops
from tritops.harness.agreement import Arguments, tensors_in
from tritops.runtime.dtypes import opmath
from tritops.runtime.registry import Op
from tritops.runtime.specs import Shape


class Shapes(NamedTuple):
    """`checked` are just large enough for the kernels that use whole vectors, and quick even in the interpreter."""

    checked: tuple[Shape, ...]
    timed: tuple[Shape, ...]


_SHAPES = {
    # A list's shape is the number of its members, then the shape of each.
    ("_foreach", "_fused_adam", "_fused_sgd", "_amp_foreach"): Shapes(
        ((3, 5), (3, 9001)), ((4, 4096), (448, 65536), (4000, 5001), (48, 1 << 21))
    ),
    ("_amp_update",): Shapes(((1,),), ((1,),)),
    ("mm", "addmm"): Shapes(((130, 257, 65),), ((512, 513, 512), (2048, 2049, 2048), (8192, 50257, 768))),  # m, n, k
    ("adaptive_max_pool3d",): Shapes(
        ((2, 3, 8, 28, 28), (2, 3, 9, 26, 27)), ((2, 4, 8, 8, 8), (8, 64, 32, 56, 56), (8, 64, 30, 55, 55))
    ),
    ("max_pool2d", "native_batch_norm", "_native_batch_norm", "cudnn_batch_norm"): Shapes(
        ((2, 3, 5, 5), (3, 16, 27, 27)), ((2, 8, 16, 16), (128, 256, 14, 14), (128, 64, 112, 112))
    ),
    ("",): Shapes(((3, 5), (72, 512), (5, 9001)), ((32, 128), (4096, 1024), (16384, 4096), (1024, 50257))),
}
_INTEGERS_ONLY = ("bitwise_",)
# Arguments that have no default, or one that leaves the op nothing to do.
_NUMBERS = {"min": 0.25, "min_val": 0.25, "max": 0.75, "max_val": 0.75, "eps": 1e-5, "epsilon": 1e-5, "lr": 1e-3}
_NUMBERS |= {"beta1": 0.9, "beta2": 0.999, "momentum": 0.9, "weight_decay": 0.01, "p": 0.1}
_VECTORS = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_var", "save_invstd")
_MOST_INDICES = 1 << 14


def shapes_for(name: str) -> Shapes:
    return next(shapes for prefixes, shapes in _SHAPES.items() if name.startswith(prefixes))


def dtypes_for(name: str) -> tuple[torch.dtype, ...]:
    if name.startswith(_INTEGERS_ONLY):
        return (torch.int32,)
    if name.startswith("_amp_"):
        return (torch.float32,) if name == "_amp_update_scale_" else (torch.float16, torch.float32)
    return torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    shape: Shape
    transposed: bool = False  # The first tensor's last two dimensions are swapped in memory.

    @property
    def label(self) -> str:
        return "x".join(map(str, self.shape)) + " transposed" * self.transposed

    @functools.cached_property
    def op(self) -> Op:
        """The overload that takes the most tensors, or else a dimension."""
        forms = [op for op in aten_ops() if op.name == self.name and op.inputs == len(op.types)]
        names = [[argument.name for argument in op.schema.arguments] for op in forms]
        ranks = [
            ("dim" in known, op.types.count("List[Tensor]"), op.types.count("Tensor"))
            for op, known in zip(forms, names)
        ]
        return forms[0] if self.name.startswith("_fused") else forms[ranks.index(max(ranks))]

    @property
    def overload(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self.op.schema.overload_name or "default")

    def arguments(self, device: str) -> Arguments:
        inputs = _Inputs(self, device)
        given, args, kwargs = inputs.special(), [], {}
        for argument, kind in zip(self.op.schema.arguments, self.op.types):
            value = given[argument.name] if argument.name in given else inputs.ordinary(argument, kind)
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        if self.transposed and isinstance(args[0], Tensor) and args[0].ndim > 1:
            args[0] = args[0].mT.contiguous().mT
        return tuple(args), kwargs

    def call(self, arguments: Arguments) -> Callable[[], Any]:
        return functools.partial(self.overload, *arguments[0], **arguments[1])

    def bytes_moved(self, arguments: Arguments, result: Any) -> int:
        """Each argument that matters read once, and each result written once."""
        values = dict(zip([argument.name for argument in self.op.schema.arguments], arguments[0])) | arguments[1]
        written = [values[argument.name] for argument in self.op.schema.arguments if argument.is_write]
        if self.name in ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_") or self.name.startswith("nll"):
            del values["self"]  # It is overwritten, or read at one element a row.
        elif "pool" in self.name and self.name.endswith("backward"):
            del values["self"]  # The forward's input gives only a shape.
        elif "grads" in values:
            written = [value for value in written if value is not values["grads"]]
        return sum(x.nbytes for x in tensors_in((values, written or result)))


class _Inputs:
    def __init__(self, case: Case, device: str) -> None:
        self.name, self.dtype, self.shape, self.device = case.name, case.dtype, case.shape, device

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Within every op's domain, and on both sides of a threshold of one half."""
        dtype, uniform = dtype or self.dtype, torch.rand(shape, device=self.device)
        return (
            uniform * 0.8 + 0.1
            if dtype.is_floating_point
            else uniform < 0.5
            if dtype is torch.bool
            else uniform * 6 + 1
        ).to(dtype)

    def single(self, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def indices(self, size: int, *shape: int) -> Tensor:
        return torch.randint(size, shape, device=self.device)

    def ordinary(self, argument: Any, kind: str) -> Any:
        name = argument.name
        if kind == "List[Tensor]":
            return [self.values(*self.shape[1:]) for _ in range(self.shape[0])]
        if "norm" in self.name and name in _VECTORS:
            by_channel = "batch" in self.name
            return self.values(self.shape[1 if by_channel else -1], dtype=opmath(self.dtype) if by_channel else None)
        if kind == "Tensor" or (kind == "Optional[Tensor]" and name in ("min", "max")):
            return self.values(*self.shape, dtype=torch.bool if name in ("mask", "condition") else None)
        if name == "dim":
            return [-1] if "List" in kind else -1
        if name in _NUMBERS:
            return _NUMBERS[name] if self.dtype.is_floating_point else round(8 * _NUMBERS[name])
        if argument.has_default_value() or "Tensor" in kind:
            return argument.default_value
        if "bool" in kind:
            return [True] * argument.N if argument.N else name in ("train", "training")
        number = 0.5 if self.dtype.is_floating_point else 2
        return [number] * self.shape[0] if "List" in kind else number

    def special(self) -> dict[str, Any]:
        """The arguments that must fit the others."""
        name, shape, rows, width = self.name, self.shape, self.shape[:-1], self.shape[-1]
        if "pool" in name:
            return self._pooling()
        if "layer_norm" in name or "rms_norm" in name:
            as_input = self.device == "cpu" and "layer" in name
            mean, rstd = (self.values(*rows, 1, dtype=None if as_input else opmath(self.dtype)) for _ in range(2))
            return {"normalized_shape": [width], "mean": mean, "rstd": rstd}
        if name.startswith("nll_loss"):
            labels = {"target": self.indices(width, *rows), "reduction": 1, "ignore_index": -100}
            return labels | {"grad_output": self.single(1, self.dtype), "total_weight": self.single(8, self.dtype)}
        if name.startswith("_fused"):
            return {"max_exp_avg_sqs": [], "state_steps": [self.single(3) for _ in range(shape[0])]}
        if name.startswith("_amp"):
            scaler = {"found_inf": self.single(0), "inv_scale": self.single(1 - 2**-8)}
            update = {"self": self.single(8), "growth_tracker": self.single(0, torch.int32), "growth_interval": 1}
            return scaler | update if "update" in name else scaler
        if name in ("mm", "addmm"):
            m, n, k = shape
            left = {"self": self.values(m, k)} if name == "mm" else {"self": self.values(n), "mat1": self.values(m, k)}
            return left | {"mat2": self.values(k, n)}
        return self._by_name().get(name, dict)()

    def _by_name(self) -> dict[str, Any]:
        shape, rows, width = self.shape, self.shape[:-1], self.shape[-1]
        table = min(math.prod(rows), _MOST_INDICES)
        return {
            "_to_copy": lambda: {"dtype": torch.float16 if self.dtype is torch.float32 else torch.float32},
            "_softmax_backward_data": lambda: {"input_dtype": self.dtype, "output": self.values(*shape).softmax(-1)},
            "_log_softmax_backward_data": lambda: {
                "input_dtype": self.dtype,
                "output": self.values(*shape).log_softmax(-1),
            },
            "arange": lambda: {"end": math.prod(shape), "dtype": self.dtype, "device": torch.device(self.device)},
            "cat": lambda: {"tensors": [self.values(*shape), self.values(*shape)]},
            "cudnn_batch_norm_backward": lambda: {"reserveSpace": self.values(0, dtype=torch.uint8)},
            "embedding_dense_backward": lambda: {
                "indices": self.indices(table, *rows),
                "num_weights": table,
                "padding_idx": -1,
            },
            "fill_": lambda: {"value": self.single(1, self.dtype)},
            "masked_fill": lambda: {"value": self.single(1, self.dtype)},
            "masked_fill_": lambda: {"value": self.single(1, self.dtype)},
            "gather": lambda: {"index": self.indices(width, *shape)},
            "index_select": lambda: {"dim": 0, "index": self.indices(shape[0], shape[0])},
        }

    def _pooling(self) -> dict[str, Any]:
        x, aten = self.values(*self.shape), torch.ops.aten
        if "adaptive" in self.name:
            window: dict[str, Any] = {"output_size": [max(size // 4, 1) for size in self.shape[-3:]]}
            pooled, indices = aten.adaptive_max_pool3d(x, **window)
        else:
            window = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 1], "dilation": [1, 1]}
            pooled, indices = aten.max_pool2d_with_indices(x, **window)
        return window | {"self": x, "grad_output": pooled, "indices": indices}
