"""FlagGems' switches and fused functions, so that a program written for it runs by changing its import."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from tritops import backends, fused
from tritops.dispatch import own, python_route, selection, switch
from tritops.fused import gelu_and_mul as gelu_and_mul
from tritops.fused import silu_and_mul as silu_and_mul
from tritops.runtime import storage
from tritops.runtime.errors import TritopsWarning

Names = str | os.PathLike[str] | Iterable[str] | None

# FlagGems names its functions, where we name the ATen ops that those replace.
_LEAVES = {
    "softmax": ["_softmax"],
    "softmax_backward": ["_softmax_backward_data"],
    "log_softmax": ["_log_softmax"],
    "log_softmax_backward": ["_log_softmax_backward_data"],
    "layer_norm": ["native_layer_norm"],
    "layer_norm_backward": ["native_layer_norm_backward"],
    "rms_norm": ["_fused_rms_norm"],
    "rms_norm_backward": ["_fused_rms_norm_backward"],
    "batch_norm": ["native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"],
    "batch_norm_backward": ["native_batch_norm_backward", "cudnn_batch_norm_backward"],
    "dropout": ["native_dropout"],
    "dropout_backward": ["native_dropout_backward"],
    "embedding": ["index_select"],
    "embedding_backward": ["embedding_dense_backward"],
    "max_pool2d": ["max_pool2d_with_indices"],
    "max_pool2d_backward": ["max_pool2d_with_indices_backward"],
    "nll_loss": ["nll_loss_forward"],
    "vector_norm": ["linalg_vector_norm"],
    "true_divide": ["div"],
    "to_copy": ["_to_copy"],
    "contiguous": ["clone"],
    "group_norm": ["native_group_norm"],
    "group_norm_backward": ["native_group_norm_backward"],
    "weight_norm": ["_weight_norm_interface"],
    "weight_norm_interface": ["_weight_norm_interface"],
    "weight_norm_interface_backward": ["_weight_norm_interface_backward"],
    "conv1d": ["convolution", "convolution_backward"],
    "conv2d": ["convolution", "convolution_backward"],
    "conv3d": ["convolution", "convolution_backward"],
    "pad": ["constant_pad_nd"],
    "unique": ["_unique", "_unique2"],
    "sort_stable": ["sort"],
    "rand": ["uniform_"],
    "randn": ["normal_"],
}
_OVERLOAD = re.compile(r"(_(dims?|scalar|tensor|self|other|out|mode|start))+(?=_?$)")
DEFAULT_LOG = Path("~/.flaggems/oplist.log")


def _backend() -> backends.Backend | None:
    return backends.choose(os.environ.get("GEMS_VENDOR"))


def __getattr__(name: str) -> str:
    """`device` and `vendor_name` are found on first use, so that importing touches no device."""
    if name not in ("device", "vendor_name"):
        raise AttributeError(f"tritops.compat.flag_gems has no attribute {name!r}")
    backend = _backend()
    return "cpu" if backend is None else backend.device_type if name == "device" else backend.name


def _listed(names: Names, key: str) -> list[str]:
    if not isinstance(names, str | os.PathLike):
        return list(names or ())
    if isinstance(names, str) and not names.lower().endswith((".yaml", ".yml")):
        return [names]
    content = storage.read_yaml(path := Path(names))
    lists = {str(name).lower(): value or [] for name, value in content.items()} if isinstance(content, dict) else {}
    if not isinstance(found := lists.get(key), list) or not all(isinstance(name, str) for name in found):
        raise storage.FileError(f"{path} has no `{key}:` list of op names")
    return found


def _ours(names: Names, key: str) -> list[str]:
    known, found, lacking = set(switch.list_ops()), [], []
    for name in _listed(names, key):
        if not isinstance(name, str):
            raise TypeError(f"ops are named by strings such as 'add', not by {name!r}")
        exact = name.strip().lower().removeprefix("aten::").partition(".")[0]
        stems = [exact, _OVERLOAD.sub("", exact)]
        stems += [stem.removesuffix("_") for stem in stems] + [f"{stem}_" for stem in stems]
        leaves = next((_LEAVES.get(stem, [stem]) for stem in stems if stem in known or stem in _LEAVES), [])
        found += leaves
        lacking += [] if leaves else [f"{name} ({selection.hint(exact)})"]
    if lacking:
        warnings.warn(
            f"tritops has no kernel for these, which stay with PyTorch: {', '.join(lacking)}", TritopsWarning, 4
        )
    return found


class _Recorder:
    """Writes a line for each served call, or for the first of each op."""

    def __init__(self, path: str | os.PathLike[str] | None, once: bool) -> None:
        self._path, self._once = Path(path or DEFAULT_LOG).expanduser().absolute(), once
        self._seen: set[str] = set()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("")

    def __call__(self, call: python_route.Served) -> object:
        if not (self._once and call.op.name in self._seen):
            self._seen.add(call.op.name)
            with self._path.open("a", encoding="utf-8") as file:
                print(call.target.describe(call.op, call.plan), file=file)
        return call.serve()


def _setting(include: Names, exclude: Names, record: bool, once: bool, path: str | None) -> switch.Setting | None:
    wanted = None if include is None else _ours(include, "include")
    setting = switch.resolve(wanted, _ours(exclude, "exclude"), os.environ.get("GEMS_VENDOR"), False, False)
    return python_route.observed(setting, _Recorder(path, once)) if record and setting else setting


def enable(*, unused: Names = None, record: bool = False, once: bool = False, path: str | None = None) -> None:
    """Serve every op but the `unused` ones. `record` logs the served calls to `path`, which slows each."""
    switch.apply(_setting(None, unused, record, once, path))


def only_enable(include: Names = None, *, record: bool = False, once: bool = False, path: str | None = None) -> None:
    if include is None:
        warnings.warn("only_enable was given no ops, so it enables none", TritopsWarning, stacklevel=2)
    switch.apply(_setting(include or [], None, record, once, path))


@contextlib.contextmanager
def use_gems(
    exclude: Names = None, include: Names = None, record: bool = False, once: bool = False, path: str | None = None
) -> Iterator[None]:
    with switch.applied(_setting(include or None, exclude, record, once, path)):
        yield


def all_registered_ops() -> list[str]:
    """The ATen names that are being served now."""
    setting = switch.current()
    return sorted({op.name for op in setting.ops}) if setting else []


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor, eps: float = 1e-5
) -> tuple[torch.Tensor, torch.Tensor]:
    """In place: `residual` becomes the sum of the two, and `x` that sum normalised."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, residual, weight)):
        result, total = fused.rms_norm(x, normalized_shape, weight, eps, residual=residual, out_dtype=x.dtype)
        return x.copy_(result), residual.copy_(total)
    own.ops().add_rms_norm_.default(x, residual, normalized_shape, weight, eps)
    return x, residual


def skip_layer_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor,
    bias: torch.Tensor,
    eps: float = 1e-5,
) -> torch.Tensor:
    return fused.layer_norm(x, normalized_shape, weight, bias, eps, residual=residual, out_dtype=x.dtype)[0]
