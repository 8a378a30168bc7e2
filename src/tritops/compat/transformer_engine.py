"""Stands in for `transformer_engine.pytorch.optimizers`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritops.compat import apex, multi_tensor, optimizers
from tritops.compat.multi_tensor import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_adam_param_remainder,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    multi_tensor_sgd,
    multi_tensor_unscale_l2norm,
)
from tritops.compat.optimizers import FusedSGD
from tritops.optim import shards

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_adam_fp8",
    "multi_tensor_adam_param_remainder",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
]


class MultiTensorApply(apex.MultiTensorApply):
    """Unwraps DTensors and drops empty members. With none left it returns None."""

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Any, *args: Any) -> Any:
        lists = multi_tensor.checked([list(map(shards.unwrap, tensors)) for tensors in tensor_lists])
        lists = [[tensor for tensor in tensors if tensor.numel()] for tensors in lists]
        return super().__call__(op, noop_flag_buffer, lists, *args) if lists[0] else None


multi_tensor_applier = MultiTensorApply(65536)


def multi_tensor_adam_fp8(*arguments: Any) -> NoReturn:
    raise NotImplementedError("tritops lacks multi_tensor_adam_fp8")


class FusedAdam(optimizers.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        if master_weight_dtype is not torch.float32:
            raise NotImplementedError(f"tritops lacks master_weight_dtype={master_weight_dtype}")
        if exp_avg_dtype not in (torch.float32, torch.bfloat16) or exp_avg_sq_dtype is not exp_avg_dtype:
            raise NotImplementedError("tritops needs exp_avg_dtype and exp_avg_sq_dtype both float32 or both bfloat16")
        if capturable and store_param_remainders:
            raise NotImplementedError("tritops lacks store_param_remainders with capturable=True")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, amsgrad, adam_w_mode, capturable, master_weights)
        self.moment_dtype, self.store_param_remainders = exp_avg_dtype, store_param_remainders
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        state = self.state[param][state_name]
        return state.float() if state.is_floating_point() else state

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        self.initialize_state(param)
        self.state[param][state_name].copy_(unscaled_state)
