"""Weight averaging, exponential or equal, in one launch for each dtype and with no wait for the device."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from tritops.dispatch import custom_ops
from tritops.ops.optim.step_fallback import current_weight
from tritops.optim import shards
from tritops.optim.gathering import Gatherer
from tritops.runtime.dtypes import FLOATS, HALVES

_CONTENTS = attrgetter("_parameters", "_buffers", "_modules")
_TRAITS = attrgetter("dtype", "device", "shape")


class _Snapshot:
    """Tells whether a model still has the same parts. Its loops run in C, where `parameters()` would walk in Python."""

    def __init__(self, model: nn.Module) -> None:
        _, *self._submodules = model.modules()
        self._contents = self._contents_of(model)
        self._tensors = [*model.parameters(), *model.buffers()]
        self._traits = list(map(_TRAITS, self._tensors))

    def _contents_of(self, model: nn.Module) -> list[object]:
        dicts = filter(None, chain.from_iterable(map(_CONTENTS, (model, *self._submodules))))
        return list(chain.from_iterable(map(methodcaller("values"), dicts)))

    def matches(self, model: nn.Module) -> bool:
        contents = self._contents_of(model)
        is_same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return is_same and list(map(_TRAITS, self._tensors)) == self._traits


class _Kind(NamedTuple):
    """What the tensors of one launch have in common."""

    device: torch.device
    source_device: torch.device
    dtypes: tuple[torch.dtype, torch.dtype]
    is_distributed: bool
    is_averaged: bool  # Otherwise the tensors are copied.

    @property
    def is_direct(self) -> bool:
        return self.device == self.source_device and not self.is_distributed


class _Lists(NamedTuple):
    averages: list[Tensor]
    masters: list[Tensor]  # Empty unless the averages are in half precision.
    sources: list[Tensor]

    def on(self, device: torch.device) -> _Lists:
        """This rank's parts, with the sources cut as their averages are and brought to their device."""
        sources = self.sources
        if shards.is_distributed(sources[0]):
            sources = list(map(shards.local, sources, self.averages))
        averages, masters = (list(map(shards.unwrap, tensors)) for tensors in (self.averages, self.masters))
        return _Lists(averages, masters, [source.to(device) for source in sources])


class _Pairing(NamedTuple):
    ours: _Snapshot
    theirs: _Snapshot
    use_buffers: bool
    launches: dict[_Kind, _Lists]

    def matches(self, averaged: AveragedModel, model: nn.Module) -> bool:
        is_same = self.ours.matches(averaged.module) and self.theirs.matches(model)
        return is_same and self.use_buffers == averaged.use_buffers


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.is_meta, shards.is_distributed(tensor) and (tensor.device_mesh, tensor.placements)


def _check_pair(name: str, average: Tensor, source: Tensor) -> None:
    if average.shape != source.shape:
        raise ValueError(f"{name} has shape {tuple(source.shape)} in the model, and {tuple(average.shape)} here")
    if source.is_meta and not average.is_meta:
        raise ValueError(f"{name} is on the meta device in the model, so it has no values to average")
    if getattr(average, "device_mesh", None) != getattr(source, "device_mesh", None):
        raise ValueError(f"{name} is on different meshes in the model and here: shard both alike, and reshard both")


def _decay_of(function: Callable[..., object] | None) -> float | None:
    """The decay with which one of PyTorch's EMA functions was made, or None for any other function."""
    stock = swa_utils.get_ema_avg_fn(), swa_utils.get_ema_multi_avg_fn()
    inner = getattr(function, "__wrapped__", None)
    if inspect.isfunction(inner) and inner.__code__ in [inspect.unwrap(each).__code__ for each in stock]:
        decay = inspect.getclosurevars(inner).nonlocals.get("decay")
        return decay if isinstance(decay, float | int) else None
    return None


class AveragedModel(swa_utils.AveragedModel):
    """`torch.optim.swa_utils.AveragedModel`, with fp32 masters for the averages of half-precision weights.

    Attributes:
        decay: Of the exponential moving average, or None for equal weights. It may change between updates.
    """

    def __init__(
        self,
        model: nn.Module,
        device: int | torch.device | None = None,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
        *,
        decay: float | None = None,
    ) -> None:
        if isinstance(device, float):
            raise TypeError(f"the second argument is the device: write decay={device}")
        if decay is not None and (avg_fn or multi_avg_fn):
            raise ValueError("give either a decay or an averaging function")
        super().__init__(model, device, avg_fn, multi_avg_fn, use_buffers)
        self.decay = decay
        if (stock_decay := _decay_of(avg_fn or multi_avg_fn)) is not None:
            self.decay, self.avg_fn, self.multi_avg_fn = stock_decay, None, None
        self._check_decay()
        self._masters: dict[str, Tensor] = {}
        self._pairings: WeakKeyDictionary[nn.Module, _Pairing] = WeakKeyDictionary()
        self._renew_state()
        self.register_load_state_dict_pre_hook(AveragedModel._load_masters)

    def _check_decay(self) -> None:
        if self.decay is not None and not 0 <= self.decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, or None, not {self.decay}")

    @torch.no_grad()
    def _renew_state(self) -> None:
        """Have the count and the masters follow the module, which may have been moved, cast or sharded."""
        if self.avg_fn or self.multi_avg_fn:
            return
        named: list[tuple[str, Tensor]] = list(self.module.named_parameters("module", remove_duplicate=False))
        named += self.module.named_buffers("module", remove_duplicate=False) if self.use_buffers else []
        if named and not named[0][1].is_meta and not self.n_averaged.is_meta:
            self.n_averaged = self.n_averaged.to(named[0][1].device)
        by_average: dict[Tensor, Tensor] = {}  # Tied weights share one.
        for name, average in named:
            if average.dtype in HALVES and average not in by_average:
                old = self._masters.get(name, average)
                by_average[average] = (old if _layout(old) == _layout(average) else average).float().to(average.device)
        masters = {name: by_average[average] for name, average in named if average in by_average}
        if any(master is not self._masters.get(name) for name, master in masters.items()):
            self._pairings.clear()
        self._masters = masters

    def _pair(self, model: nn.Module) -> _Pairing:
        """Tensors are matched by their order, as PyTorch matches them, so a wrapper around the model is allowed."""
        self._renew_state()
        launches: dict[_Kind, _Lists] = defaultdict(lambda: _Lists([], [], []))
        for what, is_averaged in (("parameters", True), ("buffers", self.use_buffers)):
            named, sources = list(getattr(self.module, f"named_{what}")("module")), list(getattr(model, what)())
            if len(named) != len(sources):
                raise ValueError(f"the model has {len(sources)} {what}, and its average has {len(named)}")
            for (name, average), source in zip(named, sources):
                _check_pair(name, average, source)
                averaged = is_averaged and (average.dtype in FLOATS or average.is_complex())
                dtypes = average.dtype, source.dtype
                lists = launches[_Kind(average.device, source.device, dtypes, shards.is_distributed(source), averaged)]
                lists.averages.append(average)
                lists.sources.append(source)
                if name in self._masters:
                    lists.masters.append(self._masters[name])
        return _Pairing(_Snapshot(self.module), _Snapshot(model), self.use_buffers, dict(launches))

    @torch.compiler.disable
    @torch.no_grad()
    def update_parameters(self, model: nn.Module, skip: Tensor | None = None) -> None:
        """Nothing changes, not even the count, if `skip` is set. It is one element, such as `step_skipped`."""
        if skip is not None and not (isinstance(skip, Tensor) and skip.numel() == 1):
            raise ValueError("skip must be a tensor of one element, or None")
        if self.avg_fn or self.multi_avg_fn:
            return None if skip else super().update_parameters(model)
        self._check_decay()
        pairing = self._pairings.get(model)
        if pairing is None or not pairing.matches(self, model):
            pairing = self._pairings[model] = self._pair(model)
        ops, count = custom_ops.ops(), shards.unwrap(self.n_averaged)
        skip = None if skip is None else skip.reshape(()).bool()
        for kind, lists in pairing.launches.items():
            flags = count.to(kind.device), None if skip is None else skip.to(kind.device)
            decay = self.decay if kind.is_averaged else 0.0
            with Gatherer() as gatherer:
                boxed = map(gatherer.tensors, lists if kind.is_direct else lists.on(kind.device))
                ops.optim_average_.default(*boxed, *flags, decay)
        count.add_(1 if skip is None else ~skip.to(count.device))

    def state_dict(self, *args: Any, prefix: str = "", keep_vars: bool = False, **kwargs: Any) -> Any:
        """PyTorch's keys, with the masters in place of the half-precision averages."""
        state = super().state_dict(*args, prefix=prefix, keep_vars=keep_vars, **kwargs)
        by_position = dict(zip(("destination", "prefix", "keep_vars"), args))
        prefix, keep_vars = by_position.get("prefix", prefix), by_position.get("keep_vars", keep_vars)
        self._renew_state()
        for name, master in self._masters.items():
            if not keep_vars and (average := state.get(prefix + name)) is not None:
                state[prefix + name] = master.copy_(current_weight(master, average))
        return state

    @torch.no_grad()
    def _load_masters(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        self._renew_state()
        for name, master in self._masters.items():
            if isinstance(saved := state.get(prefix + name), Tensor) and _layout(saved) == _layout(master):
                master.copy_(saved)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pairings": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_pairings": WeakKeyDictionary()})
