"""The model's call for one token, as a graph over its own buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritops.fusion.programs.graph import Graph
from tritops.fusion.programs.replay import library
from tritops.fusion.refusal import Refusal
from tritops.fusion.state.snapshot import STATE
from tritops.fusion.tracing.modes import Modes
from tritops.patching.generation import attention, blocks, transformers_private
from tritops.patching.generation.buffers import Buffers, Layout
from tritops.runtime import torch_private
from tritops.runtime.errors import summary_of
from tritops.runtime.graphs.pool import CaptureError, Pool
from tritops.runtime.process.signals import raise_if_from_handler


def settings(device: torch.device) -> Hashable:
    """Those of the thread and the process that a graph freezes."""
    stream = torch.get_device_module(device.type).current_stream(device)
    return Modes.current(device), stream, library().selection, torch_private.kernel_flags()


class Signature(NamedTuple):
    """The calls of `generate` that have the same one can use the same step, if it has the capacity."""

    layout: Layout
    cache_argument: str
    constants: tuple[tuple[str, Hashable], ...]  # The model's other arguments, such as `logits_to_keep`.
    settings: Hashable


def with_our_attention(model: nn.Module) -> nn.Module:
    """A second handle on the model, whose configs differ. Other threads and callbacks may be calling the first."""
    made: dict[int, nn.Module] = {}
    twin = _second_handle(model, made)
    vars(twin).pop(STATE, None)
    blocks.swap_in([*made.values()])
    return twin


def _second_handle(module: Any, made: dict[int, nn.Module]) -> Any:
    """The module itself, if nothing in it has a config."""
    if module is None or id(module) in made:
        return made.get(id(module))
    own = vars(module)
    inner = {name: _second_handle(each, made) for name, each in own["_modules"].items()}
    configs = {name: each for name, each in own.items() if transformers_private.is_config(each)}
    if not configs and inner == own["_modules"]:
        return module
    twin = made[id(module)] = object.__new__(type(module))
    vars(twin).update(own, _modules=inner)
    vars(twin).update({name: transformers_private.with_our_attention(each) for name, each in configs.items()})
    return twin


@functools.cache
def _replaying_stream(device: torch.device) -> Any:
    """transformers waits for the current stream after each token. The next step has by then begun on this one."""
    return torch.get_device_module(device.type).Stream(device)


@contextlib.contextmanager
def _without_cached_casts(device: torch.device) -> Iterator[None]:
    """Autocast frees its copies of the weights when its block ends, and a graph would go on reading them."""
    dtype = Modes.current(device).autocast
    with torch.autocast(device.type, dtype, cache_enabled=False) if dtype else contextlib.nullcontext():
        yield


class Step:
    """One call of `generate` uses it at a time."""

    def __init__(self, signature: Signature, capacity: int) -> None:
        self.signature, self.buffers = signature, Buffers(signature.layout, capacity)
        self.graph: Graph | None = None
        self._device = device = signature.layout.device
        self._module: Any = torch.get_device_module(device.type)
        self._current, self._stream = self._module.current_stream(device), _replaying_stream(device)

    def _forward(self, twin: nn.Module) -> Tensor:
        buffers, cache = self.buffers, attention.CapturedCache(self.buffers.layers)
        inputs = {"input_ids": buffers.tokens, "position_ids": buffers.positions, self.signature.cache_argument: cache}
        with _without_cached_casts(self._device):
            outputs = twin(**inputs, **dict(self.signature.constants), attention_mask=attention.Padding())
        cache.check_is_filled()
        if outputs.logits.shape[:-1] != buffers.tokens.shape:
            raise Refusal("it does not give one row of logits for each token")
        buffers.advance()
        return outputs.logits

    def run(self, twin: nn.Module, tokens: Tensor) -> Tensor:
        """Without a graph, which traces and compiles all that the capture needs. Returns the logits."""
        self.buffers.tokens.copy_(tokens)
        try:
            return self._forward(twin)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # If it is the model's own, the usual call raises it again.
            raise_if_from_handler(error)
            raise Refusal(f"without its usual cache it raised {summary_of(error)}") from error

    def capture(self, twin: nn.Module) -> None:
        with self._module.stream(self._stream):
            pool = Pool.current(self._device)
        try:
            self.graph = Graph(pool, lambda _: [self._forward(twin)], [])
        except CaptureError as error:
            raise Refusal(str(error)) from error

    def launch(self, tokens: Tensor) -> Tensor:
        """The logits, which may be read after `wait`."""
        assert self.graph
        self.buffers.tokens.copy_(tokens)
        self._stream.wait_stream(self._current)
        with self._module.stream(self._stream):
            return self.graph([])[0]

    def wait(self) -> None:
        """Later work on the current stream follows the replay. The host does not wait."""
        self._current.wait_stream(self._stream)
