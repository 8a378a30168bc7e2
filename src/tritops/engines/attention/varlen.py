"""Plans attention over packed sequences and paged caches: the kernels' arguments and the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritops.engines.attention import varlen_tiling
from tritops.engines.attention.flash import Tiling
from tritops.engines.attention.online_softmax import Partials
from tritops.engines.attention.operands import Extent, Operand, Strided
from tritops.engines.attention.schedule import TileSizes
from tritops.engines.attention.scores import Modifiers, Options
from tritops.engines.attention.sequences import Batch, Offsets, Pages
from tritops.engines.attention.spans import MAX_LENGTH
from tritops.engines.attention.varlen_backward import packed_key_gradients, packed_query_gradient
from tritops.engines.attention.varlen_forward import Descales, Form, attend_sequences, merge_sequences
from tritops.engines.attention.varlen_rows import Grid
from tritops.engines.attention.varlen_tiling import FEW_ROWS, MAX_SPLITS, SMALL_TILING, Heads
from tritops.engines.gemm.tiling import MIN_DOT_SIDE
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Builder, constant_fields, integer, number, pointer
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

MERGED_AT_ONCE = 4096  # These sums take 32 registers in each thread of four warps.
_ABSENT: Any = ()  # In place of a record that the call does not have.


def _unhinted(x: Tensor | None) -> Strided:
    return Strided(pointer(x, 1), x.strides) if x else _ABSENT


def _as_plane(x: Tensor | None) -> Strided:
    """A number for each head and token, indexed as the statistics are, with a sequence's start for the batch."""
    if x is None:
        return _ABSENT
    by_head, by_token = x.strides
    return Strided(pointer(x, 1), (const(0), by_token, by_head, by_token))


def _padded(width: int) -> int:
    return int(max(power_of_two(width), MIN_DOT_SIDE))


class Varlen(NamedTuple):
    """One call. Packed operands are indexed by token, head and feature, and caches by block and position first."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    q_v: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    max_seqlen_q: int  # The kernels are right whatever these two are. They choose the tiles and the splits.
    max_seqlen_k: int
    scale: Number
    softcap: Number | None
    keys_before: int  # Either is negative if it has no limit.
    keys_after: int
    num_splits: int  # 0 leaves it to the planner.
    e5m2: bool

    @property
    def sequences(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def group_size(self) -> int:
        return self.q.shape[1] // self.kv_heads

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.block_table.shape[1] * self.k.shape[1] if self.block_table else self.k.shape[0]

    @property
    def _is_small(self) -> bool:
        """Small calls get no hints and one tiling, so that they share few kernels."""
        return greatest(self.q.numel, self.v.numel) <= SMALL // 4

    @property
    def _is_in_base_e(self) -> bool:
        return bool(self.softcap or self.alibi_slopes or self.sinks)

    @property
    def _heads(self) -> Heads:
        return Heads(_padded(self.k.shape[-1]), _padded(self.v.shape[-1]), self.q.dtype.itemsize)

    def _operand(self, x: Tensor) -> Operand:
        *_, length, _, width = x.shape
        by_position, by_head, by_feature = x.strides[-3:]
        strides = x.strides[0], by_head, by_position, by_feature
        if self._is_small:
            return Operand(pointer(x, 1), strides, Extent(length, width))
        vector = VECTOR_BYTES // x.dtype.itemsize
        is_round_block = x.ndim == 4 and length == power_of_two(length)  # Dividing by it is then a shift.
        extent = Extent(
            const(int(length)) if is_round_block else length,
            None if width == _padded(width) else integer(width, vector),
        )
        return Operand(x, stride_arguments(strides, vector, inner=3), extent)

    def _offsets(self, offsets: Tensor | None, packed: Tensor) -> Offsets:
        return Offsets(pointer(offsets, 1), offsets.strides[0], self.sequences, packed.shape[0]) if offsets else _ABSENT

    def _by_sequence_and_head(self, x: Tensor | None, heads: int) -> Strided:
        return Strided(pointer(x, 1), x.broadcast_strides((self.sequences, heads))) if x else _ABSENT

    def _tiles(self, rows: int, tiling: Tiling) -> int:
        """Enough for `locate_tile`, with the padding at both ends."""
        return rows // tiling.held + self.sequences + 2

    def _shared_arguments(self, plan: Builder, tiling: Tiling, tiles: int, splits: int = 1) -> list[object]:
        """Those that every kernel takes, from `q` to `options`."""
        before, after = (MAX_LENGTH if n < 0 else least(n, MAX_LENGTH) for n in (self.keys_before, self.keys_after))
        softcap, lowest = number(self.softcap or 1.0, torch.float32), number(-math.inf, torch.float32)
        pages = _ABSENT
        if self.block_table:
            pages = Pages(self.k.shape[0], self.capacity, _unhinted(self.seqused_k), _unhinted(self.block_table))
        tf32 = plan.flags.tf32 and self.q.dtype is torch.float32
        options = Options(tf32, False, self._is_in_base_e, CUDNN_STATISTICS=True, CAPPED=bool(self.softcap))
        return [
            *map(self._operand, (self.q, self.k, self.v)),
            Batch(self._offsets(self.cu_seqlens_q, self.q), self._offsets(self.cu_seqlens_k, self.k), pages),
            self._by_sequence_and_head(self.alibi_slopes, self.q.shape[1]),
            Modifiers(softcap, before, after, lowest, _unhinted(self.sinks), _ABSENT, _ABSENT),
            Grid(self.kv_heads, splits, tiles, self.group_size),
            constant_fields(TileSizes(tiling.held, tiling.streamed, self._heads.key_width, self._heads.value_width)),
            constant_fields(options),
        ]

    def _is_wide(self, *further: Tensor | None) -> bool:
        return needs_wide(*(x for x in (*self, *further) if isinstance(x, Tensor)))

    def _splits(self, plan: Builder, tiling: Tiling, longest: int) -> int:
        rows, reach = self.q.shape[0] * self.group_size, least(self.max_seqlen_k, self.capacity)
        if self.keys_before >= 0:
            reach = least(reach, least(self.keys_before, MAX_LENGTH) + self.max_seqlen_q)
        busy = least(self.sequences * ceil_div(longest, tiling.held), rows // tiling.held + self.sequences)
        splits = self.num_splits or varlen_tiling.split_count(
            plan.device, tiling, greatest(busy, 1) * self.kv_heads, reach
        )
        return least(splits, min(MAX_SPLITS, plan.device.max_block // MIN_DOT_SIDE))

    def forward(self, plan: Builder, result: Tensor, lse: Tensor) -> None:
        tokens, heads, _ = self.q.shape
        longest = least(self.max_seqlen_q, tokens) * self.group_size
        tiling = SMALL_TILING if self._is_small else varlen_tiling.for_forward(plan.device, self._heads, longest)
        tiles, splits = self._tiles(tokens * self.group_size, tiling), self._splits(plan, tiling, longest)
        rows = tokens * heads * splits
        sizes = (rows, rows, rows * self._heads.value_width) if splits > 1 else ()
        buffers = [plan.empty((size,), torch.float32) for size in sizes]
        plan.launch(
            attend_sequences,
            tiles * splits * self.kv_heads,
            number(self.scale, torch.float32),
            () if buffers else self._operand(result),
            _unhinted(None if buffers else lse),
            Partials(*buffers) if buffers else (),
            self._operand(self.q_v) if self.q_v else (),
            Descales(*(self._by_sequence_and_head(x, self.kv_heads) for x in (self.k_descale, self.v_descale))),
            *self._shared_arguments(plan, tiling, tiles, splits),
            constant_fields(Form(bool(self.q_v), self.e5m2, CLEAR_LOOP=tiling.held > FEW_ROWS)),
            warps=tiling.warps,
            # Triton shares the stages out between the loads of the table and those that depend on them.
            stages=2 * tiling.stages - 1 if self.block_table else tiling.stages,
            WIDE=self._is_wide(result, lse, *buffers),
        )
        if buffers:
            self._merge(plan, result, lse, buffers, splits)

    def _merge(self, plan: Builder, result: Tensor, lse: Tensor, buffers: Sequence[Tensor], splits: int) -> None:
        (tokens, heads, width), padded_width = result.shape, self._heads.value_width
        padded_splits = _padded(splits)  # Fewer would only make more variants.
        features = min(padded_width, min(MERGED_AT_ONCE, plan.device.max_block) // padded_splits)
        plan.launch(
            merge_sequences,
            tokens * heads * (padded_width // features),
            heads,
            splits,
            width,
            _unhinted(result),
            _unhinted(lse),
            Partials(*buffers),
            SPLITS=padded_splits,
            FEATURES=features,
            WIDTH=padded_width,
            BASE_E=self._is_in_base_e,
            WIDE=needs_wide(result, lse, *buffers),
        )

    def backward(
        self, plan: Builder, grads: Sequence[Tensor], grad: Tensor, grad_lse: Tensor | None, result: Tensor, lse: Tensor
    ) -> Tensor:
        """Returns each query's delta, shaped as `lse` is."""
        grad_q, grad_k, grad_v = map(self._operand, grads)
        deltas = plan.empty(lse.shape, torch.float32)
        for_queries = grad_q, self._operand(result), _as_plane(grad_lse)
        for kernel, rows, operands in (
            (packed_query_gradient, self.q.shape[0] * self.group_size, for_queries),
            (packed_key_gradients, self.k.shape[0], (grad_k, grad_v)),
        ):
            holds_keys = kernel is packed_key_gradients
            tiling = (
                SMALL_TILING if self._is_small else varlen_tiling.for_backward(plan.device, self._heads, holds_keys)
            )
            tiles = self._tiles(rows, tiling)
            plan.launch(
                kernel,
                tiles * self.kv_heads,
                number(self.scale, torch.float32),
                *operands,
                self._operand(grad),
                _as_plane(deltas),
                _as_plane(lse),
                *self._shared_arguments(plan, tiling, tiles),
                warps=tiling.warps,
                stages=tiling.stages,
                WIDE=self._is_wide(*grads, grad, grad_lse, result, lse),
            )
        return deltas
