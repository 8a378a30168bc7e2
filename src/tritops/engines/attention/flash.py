"""Plans flash attention: the tile sizes, the kernels' arguments and the launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tritops.engines.attention.flash_backward import key_gradients, query_gradient
from tritops.engines.attention.flash_forward import attend
from tritops.engines.attention.operands import Extent, Operand, Strided
from tritops.engines.attention.schedule import Grid, TileSizes
from tritops.engines.attention.scores import HIDING, Dropout, Modifiers, Options
from tritops.engines.attention.survey import survey
from tritops.engines.elementwise import pointwise
from tritops.engines.gemm.tiling import MIN_DOT_SIDE
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.engines.random import philox
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, integer, number, pointer
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Shape, Tensor

# The heads that run concurrently have this many programs for each core: enough to even out, and few for the L2 cache.
WAVES = 4

_CANDIDATES = {"warps": (4, 8), "stages": (3, 2), "held": (64, 128), "streamed": (64, 32, 128)}
ATTEND = Tunable("attend", attend, **_CANDIDATES)
QUERY_GRADIENT = Tunable("query gradient", query_gradient, **_CANDIDATES)
KEY_GRADIENTS = Tunable("key gradients", key_gradients, **_CANDIDATES)


class Tiling(NamedTuple):
    warps: int
    stages: int
    held: int
    streamed: int


def is_small(*operands: Tensor) -> bool:
    """Small calls get no hints and one tiling, so that they share few kernels."""
    return max(x.numel for x in operands) <= SMALL // 4


def _unhinted(x: Tensor) -> Strided:
    return Strided(pointer(x, 1), x.strides)


def _optional(x: Tensor | None, convert: Callable[[Tensor], Strided]) -> Any:
    return convert(x) if x else ()


class Extras(NamedTuple):
    """What a model's own attention has beyond PyTorch's. The bias has the scores' shape."""

    mask_value: Number
    softcap: Number | None
    window: int | None
    sinks: Tensor | None
    bias: Tensor | None


class Attention(NamedTuple):
    """One call. Its operands are indexed by batch, head, position and feature, and its mask has the scores' shape."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: Number | None
    causal: bool
    scale: Number | float
    for_cudnn: bool = False  # Such calls come with every length, so no kernel is specialised on one.
    extras: Extras | None = None

    @property
    def is_in_base_e(self) -> bool:
        return self.extras is not None or (self.mask is not None and self.mask.dtype is not torch.bool)

    @property
    def has_dropout(self) -> bool:
        return self.dropout is not None and not self.dropout.equals(0)

    @property
    def saved_shape(self) -> Shape:
        """A plane for each of the `Statistics` that this call has."""
        return 1 + self.is_in_base_e + self.has_dropout, *self.q.shape[:3]

    @property
    def is_small(self) -> bool:
        return not self.for_cudnn and is_small(self.q, self.k, self.v)

    def forward(self, plan: Builder, result: Tensor, saved: Tensor) -> None:
        self._launch(plan, ATTEND, self.q, [result], [saved], self._modifiers(plan))

    def backward(
        self,
        plan: Builder,
        grads: Sequence[Tensor],
        grad_result: Tensor,
        result: Tensor,
        saved: Tensor,
        grad_bias: Tensor | None = None,
    ) -> Tensor:
        """Returns each query's delta, as a plane like those of `saved`. A `grad_bias` gets the scores' gradient."""
        grad_q, grad_k, grad_v = grads
        modifiers = self._modifiers(plan)
        skips_tiles = self.causal or (modifiers and modifiers.cells) or (self.extras and self.extras.window is not None)
        if grad_bias and skips_tiles:
            pointwise.fill(plan, grad_bias, 0)
        deltas = plan.empty((1, *self.q.shape[:3]), torch.float32)
        self._launch(plan, QUERY_GRADIENT, self.q, [grad_q, grad_result, result], [grad_bias, deltas, saved], modifiers)
        self._launch(plan, KEY_GRADIENTS, self.k, [grad_k, grad_v, grad_result], [deltas, saved], modifiers)
        return deltas

    def _modifiers(self, plan: Builder) -> Modifiers | tuple[()]:
        """Also surveys the mask."""
        if not (extras := self.extras):
            return ()
        mask, cells = self.mask, None
        if mask and not self.is_small:
            if mask.dtype is not torch.bool or extras.mask_value.within(-math.inf, HIDING.value):
                cells = survey(plan, mask)
        unlimited = self.q.shape[2] + self.k.shape[2]
        reach = unlimited if extras.window is None else least(extras.window - 1, unlimited)
        return Modifiers(
            softcap=number(extras.softcap or 1.0, torch.float32),
            keys_before=reach,
            keys_after=0 if self.causal else reach,
            mask_value=number(extras.mask_value, torch.float32),
            sinks=_optional(extras.sinks, _unhinted),
            bias=_optional(extras.bias, self._strided),
            cells=_optional(cells, _unhinted),
        )

    @property
    def _score_terms(self) -> list[Tensor]:
        """The tensors of which a tile is read with each tile of scores."""
        return [x for x in (self.mask, self.extras.bias if self.extras else None) if x]

    def _strided(self, x: Tensor) -> Strided:
        if self.is_small:
            return _unhinted(x)
        return Strided(x, stride_arguments(x.strides, VECTOR_BYTES // x.dtype.itemsize, inner=3))

    def _strided_by_length(self, x: Tensor) -> Strided:
        """For the mask and the statistics. Their strides are multiples of a length, so hints would specialise on it."""
        return Strided(pointer(x, 1), stride_arguments(x.strides, 1, inner=3)) if self.for_cudnn else self._strided(x)

    def _operand(self, x: Tensor) -> Operand:
        *_, length, width = x.shape
        if self.is_small:
            return Operand(*self._strided(x), Extent(length, width))
        fills_tile = width >= MIN_DOT_SIDE and width == power_of_two(width)
        return Operand(
            *self._strided(x),
            Extent(integer(length, 1 if self.for_cudnn else MIN_DOT_SIDE), None if fills_tile else integer(width, 8)),
        )

    def _dropout(self, plan: Builder, is_forward: bool) -> Dropout:
        assert self.dropout
        keep_probability = number(self.dropout, torch.float32, complement=True)
        return Dropout(keep_probability, philox.generator_state(plan) if is_forward else ())

    def _wide_tiles(self, tunable: Tunable, width: int) -> dict[str, int]:
        """Modifiers take registers of their own. On sm_90 these tiles leave enough of them in half precision."""
        holds_two_sums = tunable is KEY_GRADIENTS
        if not self.extras or (width <= 128 and not holds_two_sums):
            return {"held": 128}
        return {"held": 32} if width > 128 and holds_two_sums else {"held": 128, "streamed": 32}

    def _preferred_tiling(self, plan: Builder, tunable: Tunable, held_length: int, widths: Sequence[int]) -> Tiling:
        if self.is_small:
            return Tiling(warps=4, stages=1, held=MIN_DOT_SIDE, streamed=MIN_DOT_SIDE)
        traits = self.q.dtype, f"width {max(widths)}", self.q.shape[2], self.k.shape[2]
        if max(widths) > 64:  # Wide tiles leave room for one program a core, which must hide latency by itself.
            plan.prefer(tunable, warps=8, **self._wide_tiles(tunable, max(widths)))
        tiling = Tiling(*plan.choose(tunable, *traits))
        if not self.for_cudnn or held_length == 1:  # A short sequence needs no longer a tile than covers it.
            return tiling._replace(held=min(tiling.held, max(power_of_two(held_length), MIN_DOT_SIDE)))
        return tiling

    def _tiling(self, plan: Builder, tunable: Tunable, held_length: int, widths: Sequence[int]) -> Tiling:
        """The preferred tiling, with fewer stages and then shorter tiles until it fits the device."""
        warps, stages, held, streamed = self._preferred_tiling(plan, tunable, held_length, widths)
        device, itemsize = plan.device, self.q.dtype.itemsize

        # With modifiers, the backward kernels of wide heads keep the held tiles in two layouts.
        copies = 2 if self.extras and tunable is not ATTEND and max(widths) > 128 else 1

        def shared_bytes() -> int:
            mask_bytes = held * streamed * sum(x.dtype.itemsize for x in self._score_terms)
            return (copies * held + stages * streamed) * sum(widths) * itemsize + stages * mask_bytes

        def largest_tile() -> int:
            return max(held, streamed) * max(*widths, min(held, streamed))

        if itemsize > 2:  # The operands of an fp32 product pass through registers.
            held, streamed = min(held, 32), min(streamed, 32)
        while shared_bytes() > device.shared_bytes or largest_tile() > device.max_block:
            if stages > 1 and shared_bytes() > device.shared_bytes:
                stages -= 1
            else:
                require(max(held, streamed) > MIN_DOT_SIDE, "the heads are too wide")
                held, streamed = (held, streamed // 2) if streamed >= held else (held // 2, streamed)
        has_large_sums = held > 64 or (self.extras and max(widths) > 128)
        return Tiling(warps if has_large_sums else 4, stages, held, streamed)

    def _launch(
        self,
        plan: Builder,
        tunable: Tunable,
        held: Tensor,
        operands: Sequence[Tensor],
        statistics: Sequence[Tensor | None],
        modifiers: Modifiers | tuple[()],
    ) -> None:
        """One program for each tile of `held`. The three kernels differ only in their `operands` and `statistics`."""
        q, k, v, mask = self.q, self.k, self.v, self.mask
        batches, heads, length, _ = held.shape
        widths = [max(power_of_two(x.shape[-1]), MIN_DOT_SIDE) for x in (k, v)]
        tiling = self._tiling(plan, tunable, length, widths)
        group_size, blocks = q.shape[1] // k.shape[1], ceil_div(length, tiling.held)
        dropout = self._dropout(plan, is_forward=tunable is ATTEND) if self.has_dropout else ()
        tf32 = plan.flags.tf32 and q.dtype is torch.float32
        causal, capped = self.causal and not self.extras, bool(self.extras and self.extras.softcap)
        plan.launch(
            tunable.kernel,
            batches * heads * blocks,
            *map(self._operand, operands),
            *(_optional(x, self._strided_by_length) for x in statistics),
            *map(self._operand, (q, k, v)),
            self._strided_by_length(mask) if mask else (),
            number(self.scale, torch.float32),
            dropout,
            modifiers,
            Grid(
                total_heads=batches * heads,
                heads=heads,
                concurrent_heads=ceil_div(WAVES * plan.device.cores, blocks),
                group_size=const(1) if group_size == 1 and not self.is_small else group_size,
            ),
            constant_fields(TileSizes(tiling.held, tiling.streamed, *widths)),
            constant_fields(Options(tf32, causal, self.is_in_base_e, self.for_cudnn, capped)),
            warps=tiling.warps,
            stages=tiling.stages,
            WIDE=needs_wide(q, k, v, *self._score_terms, *operands, *filter(None, statistics)),
        )
