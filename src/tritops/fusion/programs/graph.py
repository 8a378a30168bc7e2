"""A captured function of tensors, whose arguments are copied in and whose results are copied out.

No caller ever holds a graph's own memory, so a later replay can overwrite nothing of theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.ops.movement.spans import bytes_of, pack_offsets
from tritops.runtime import torch_private
from tritops.runtime.dtypes import ALL
from tritops.runtime.errors import summary_of
from tritops.runtime.graphs.pool import CaptureError, Pool
from tritops.runtime.planning.signature import span_bytes
from tritops.runtime.process.signals import raise_if_from_handler

Tensors: TypeAlias = Sequence[Tensor | None]

MIN_PACKED = 2  # A list that ends in a pack is known by being shorter.

_copy = torch_private.positional("tritops::copy_spans")
_allocate = torch_private.positional("tritops::empty_spans")


class OutOfMemoryAfterLaunch(torch.OutOfMemoryError):
    """The graph may have drawn random numbers, so its function must not run again."""


def bytes_to_copy(tensors: Tensors) -> int:
    return sum(map(span_bytes, {id(x): x for x in tensors if x is not None}.values()))


def _unfilled_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With deterministic algorithms PyTorch fills a new tensor, which each replay would do over its arguments."""
    options: Any = torch.utils.deterministic
    fills, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    try:
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors]
    finally:
        options.fill_uninitialized_memory = fills


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    span: int  # In bytes.

    @staticmethod
    def of(x: Tensor) -> _Layout:
        return _Layout(x.shape, x.stride(), x.dtype, span_bytes(x))

    def view(self, memory: Tensor, offset: int = 0) -> Tensor:
        return memory[offset : offset + self.span].view(self.dtype).as_strided(self.shape, self.strides)


class Packing:
    """How some results lie in one tensor of bytes, which costs the host far less than a tensor for each would."""

    def __init__(self, tensors: Tensors) -> None:
        self._layouts = [None if x is None else _Layout.of(x) for x in tensors]
        self._offsets = pack_offsets(layout.span if layout else 0 for layout in self._layouts)
        self.strides = [layout.strides for layout in self._layouts if layout]

    def unpack(self, pack: Tensor) -> list[Tensor | None]:
        with torch_private.as_traced():
            return [layout and layout.view(pack, offset) for layout, offset in zip(self._layouts, self._offsets)]


class _Buffers:
    """A graph's inputs or outputs. They do not own their memory, which later graphs use too."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # Our ops take no tensor of these dtypes, such as the uint64 in which flash attention saves its seed.
        self.as_bytes = {k: _Layout.of(x) for k, x in enumerate(tensors) if x.dtype not in ALL}
        views = [torch_private.unowned(bytes_of(x) if k in self.as_bytes else x) for k, x in enumerate(tensors)]
        self.count, self.boxed = len(views), torch_private.boxed_list(views)


class Graph:
    """It is called with tensors that are laid out as `examples` are, on the stream that was current at its capture.

    Whatever else `function` uses is read or written in place, and the caller must see to it that it has not moved.
    `function` must have run before in this thread, so that libraries have made their handles and chosen their kernels.
    Its last `saved` results may be packed, and another graph may take such a pack for its last arguments.
    """

    def __init__(
        self, pool: Pool, function: Callable[[list[Tensor]], Tensors], examples: Sequence[Tensor], saved: int = 0
    ) -> None:
        self.pool = pool
        custom_ops.install()
        try:
            self._capture(function, examples, saved)
        except (CaptureError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise_if_from_handler(error)
            raise CaptureError(f"capturing it raised {summary_of(error)}") from error

    def _capture(self, function: Callable[[list[Tensor]], Tensors], examples: Sequence[Tensor], saved: int) -> None:
        def run() -> tuple[list[Tensor], Tensors]:
            inputs = _unfilled_like(examples)
            return inputs, function([*inputs])

        self._graph, (inputs, results) = self.pool.capture(run)
        distinct = {id(x): x for x in results if x is not None}
        if any(x.device != self.pool.device for x in distinct.values()):
            raise CaptureError("it has a result on another device")
        if any(x.is_conj() or x.is_neg() for x in (*examples, *distinct.values())):
            raise CaptureError("it takes or gives a conjugate view")
        self._order = [-1 if x is None else [*distinct].index(id(x)) for x in results]
        self._shown = shown = len(results) - saved
        self._loose = len({*self._order[:shown]} - {-1})
        # A saved tensor that is also shown must stay one tensor, so that autograd notices a write to it.
        can_pack = sum(x is not None for x in results[shown:]) == len(distinct) - self._loose >= MIN_PACKED
        self.packing = Packing(results[shown:]) if can_pack else None
        with torch.inference_mode(False), torch_private.as_traced():
            self._inputs, self._outputs = _Buffers(inputs), _Buffers([*distinct.values()])
        self._run([*examples], lambda: None, False)  # A device that cannot copy must fail now, and not in a replay.

    def __call__(self, inputs: list[Tensor], packs: bool = False) -> list[Any]:
        """With `packs`, one result that `packing` describes stands for the saved ones.

        If it runs out of memory, nothing has run, unless the error says so by its class.
        """
        return self._run(inputs, self._graph.replay, packs)

    def _run(self, inputs: list[Tensor], replay: Callable[[], None], packs: bool) -> list[Any]:
        outputs = self._outputs
        loose = self._loose if packs else outputs.count
        results: list[Any] = _allocate(outputs.boxed, loose) if outputs.count else []
        for k in self._inputs.as_bytes:
            if k < len(inputs):
                inputs[k] = bytes_of(inputs[k].detach())
        with self.pool.lock:
            if inputs:
                _copy(self._inputs.boxed, inputs)
            replay()
            try:
                if results:
                    _copy(results, outputs.boxed)
            except torch.OutOfMemoryError as error:
                raise OutOfMemoryAfterLaunch(*error.args) from None
        for k, layout in outputs.as_bytes.items():
            if k < loose:
                with torch_private.as_traced():
                    results[k] = layout.view(results[k])
        results.append(None)
        return [results[k] for k in ([*self._order[: self._shown], loose] if packs else self._order)]
