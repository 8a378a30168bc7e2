"""What Adam and SGD share: their common operands, master weights, stochastic rounding and the launch.

Each optimizer has one formula, which serves three ops: ATen's fused one, Apex's, and that of `tritops.optim`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.multi_tensor import Input, Output
from tritops.engines.elementwise.pointwise import Functor, Operand
from tritops.engines.language import Function, Scalar, Tile
from tritops.ops.optim.amp import is_single
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor


@triton.jit
def current_weight(master: Tile, param: Tile) -> Tile:
    """The master where it still rounds to the parameter. Elsewhere the parameter has been written since, and wins."""
    written = param.to(master.dtype)
    return tl.where(master.to(param.dtype).to(master.dtype) == written, master, written)


@triton.jit
def random_bits(position: Tile, step: Scalar) -> Tile:
    """32 well-mixed bits that depend on position and step count alone, so that replicas and resumed runs agree."""
    bits = position.to(tl.uint32) * 0x9E3779B1 + step.to(tl.uint32) * 0x7FEB352D
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def round_stochastically(x: Tile, random: Tile) -> Tile:
    """To one of the two nearest bf16 values, the nearer one more often, so that small updates are kept on average."""
    single = x.to(tl.float32)
    bits = (single.to(tl.uint32, bitcast=True) + (random & 0xFFFF)) >> 16 << 16
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), single)


def optional_input(tensors: list[Tensor] | None) -> Input:
    """None is a list that the op does not have. For one that this call leaves empty, the kernel gets an unused 0."""
    return None if tensors is None else tensors or 0.0


@dataclass(kw_only=True)
class Update:
    """The operands and options that every optimizer takes. Each list has one dtype.

    An operand that an op does not have is None, and reaches the formula as a compile-time 1.
    """

    params: list[Tensor]
    grads: list[Tensor]
    lr: Operand
    weight_decay: Number
    masters: list[Tensor] | None = None  # If there are any, they are the weights, and the parameters are their copies.
    follow: bool = True  # The masters take up what has been written to the parameters since the last step.
    step: Input = None
    grad_scale: Operand | None = None  # The gradients are divided by it, if it is a tensor.
    grad_factor: Operand | None = None  # The gradients are multiplied by it.
    write_grads: bool = False  # The unscaled gradients replace the given ones.
    maximize: bool = False
    stochastic: bool = False  # The optimizer's state is rounded to bf16 at random.
    skip: Tensor | None = None  # Nothing is written if it holds 1.

    def launch(
        self,
        plan: Builder,
        formula: Function,
        state: Sequence[Input],
        new_state: Sequence[Output],
        scalars: Sequence[Input],
        options: Sequence[object],
        integers: Sequence[Input] = (),
    ) -> None:
        """Run a formula whose parameters and results are in the order of `inputs`, `options` and `outputs` below."""
        params, dtype, follow = self.params, opmath(self.params[0].dtype), bool(self.masters and self.follow)
        stored = params if follow else None if self.masters is None else 0.0
        floats = [self.masters or params, self.grads, *state, self.step, self.grad_scale, self.grad_factor, self.lr]
        inputs = [*integers, multi_tensor.POSITION, stored, *floats, *scalars]
        position = torch.int64 if torch.int64 in plan.device.dtypes else torch.int32  # Only its low 32 bits are used.
        leading = *[torch.int32] * len(integers), position, params[0].dtype if follow else dtype
        types = leading + (dtype,) * (len(inputs) - len(leading))
        options = follow, isinstance(self.grad_scale, Tensor), self.maximize, self.stochastic, *options
        outputs = [params, self.masters or None, *new_state, self.grads if self.write_grads else None]
        multi_tensor.apply(plan, Functor(formula, types, types, options), outputs, inputs, skip=self.skip)


def aten_update(
    lists: list[list[Tensor]],
    lr: Tensor | Number,
    weight_decay: Number,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    step: Input = None,
) -> Update:
    """Check a call as ATen's fused optimizers do, except that layouts may differ. `lists` are all that it uses."""
    multi_tensor.check_lists(*lists)
    tensors = [tensor for tensors in lists for tensor in tensors]
    require(all(isinstance(tensor, Tensor) and tensor.dtype is tensors[0].dtype for tensor in tensors), "dtypes differ")
    require(tensors[0].dtype in FLOATS and (isinstance(lr, Number) or is_single(lr)))
    require(all(tensor is None or is_single(tensor) for tensor in (grad_scale, found_inf)))
    params, grads, *_ = lists
    return Update(
        params=params,
        grads=grads,
        lr=lr,
        weight_decay=weight_decay,
        step=step,
        grad_scale=grad_scale or 1.0,
        write_grads=grad_scale is not None,
        maximize=maximize,
        skip=found_inf,
    )
