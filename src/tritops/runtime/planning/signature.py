"""A call's signature: the flat tuple of integers that keys its plan.

Planners see only what `decode` recovers from it, so two calls with one signature cannot need different plans.
signature.h builds the same words. A signature is the global flags, the device index, each argument in schema order,
then the aliases. An argument begins with a word whose low byte is a Tag; the bytes above are given beside each tag.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch

from tritops.runtime import torch_private
from tritops.runtime.dtypes import BY_CODE, CODES, COPIED_BY_CODE, COPIED_CODES, FLOAT8S
from tritops.runtime.errors import HandBack, require
from tritops.runtime.planning.sizes import float_bits
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor, place_of
from tritops.runtime.process import settings
from tritops.runtime.registry import Op, Role

NONE = 0  # Or a generator, which changes no plan.
TENSOR = 1  # dtype, bits for aligned, negated and conjugated, rank; then the sizes and the strides
NUMBER = 2  # kind, place, 1 + the dtype of a host tensor
EXACT = 3  # kind; then the value's bits
INTEGER = 4  # then the value
LIST = 5  # length; then the items
STRING = 6  # length; then a word for each byte
DEVICE = 7
REFUSED = 8  # index into REFUSALS; the signature ends here

# The ops that take complex tensors, and those that PyTorch has yet to negate or conjugate.
COPIES = ("copy_", "clone")

REFUSALS = ("unsupported argument", "unsupported dtype", "not a plain tensor", "devices differ", "operands overlap")
KINDS = (bool, int, float)
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_ENUMS: dict[Any, int] = {**CODES, torch.strided: 0, **{layout: code for code, layout in enumerate(MEMORY_FORMATS)}}


class Flags(NamedTuple):
    """The global settings that can change what a call computes."""

    deterministic: bool
    tf32: bool
    # Whether cuDNN may use TF32, and whether it is enabled. Both are false unless the op `convolves`.
    conv_tf32: bool
    cudnn: bool
    default_dtype: torch.dtype

    @staticmethod
    @functools.cache
    def decode(word: int) -> Flags:
        if word >> 8 not in BY_CODE:
            raise HandBack("unsupported dtype")
        deterministic, tf32, conv_tf32, cudnn = (bool(word >> bit & 1) for bit in range(4))
        if settings.variable("NVIDIA_TF32_OVERRIDE") == "0":  # cuBLAS and cuDNN obey it over PyTorch's flags.
            tf32 = conv_tf32 = False
        return Flags(deterministic, tf32, conv_tf32, cudnn, BY_CODE[word >> 8])


def convolves(op: Op) -> bool:
    """Reading a precision takes 30 ns, which other ops are spared."""
    return "conv" in op.name


@dataclass(slots=True)
class Call:
    """One call, split into its signature and the registers that a plan reads."""

    device_type: str
    words: list[int]
    tensors: list[torch.Tensor] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    device: int = -1
    generator: torch.Generator | None = None
    copies: bool = False

    def add(self, value: object, role: int) -> None:
        if isinstance(value, torch.Tensor):
            self._add_tensor(value, role)
        elif value is None:
            self.words.append(NONE)
        elif isinstance(value, float) or (isinstance(value, int) and role & Role.NUMBER):
            self._add_number(value, role)
        elif isinstance(value, int):
            self.words += (INTEGER, int(value))
        elif isinstance(value, list | tuple):
            self.words.append(LIST | len(value) << 8)
            for item in value:
                self.add(item, role)
        elif isinstance(value, str):
            self.words += (STRING | len(value.encode()) << 8, *value.encode())
        elif isinstance(value, torch.device):
            self._claim(value)
            self.words.append(DEVICE)
        elif isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            self.words += (INTEGER, _ENUMS.get(value, -1))
        elif isinstance(value, torch.Generator):
            require(value.device.type == self.device_type, "devices differ")
            self.generator = value
            self.words.append(NONE)
        else:
            raise HandBack("unsupported argument")

    def _claim(self, device: torch.device) -> None:
        if device.type != self.device_type:
            raise HandBack("devices differ")
        index = 0 if device.type == "cpu" else device.index
        if index is None:
            index = torch.accelerator.current_device_index()
        if self.device not in (-1, index):
            raise HandBack("devices differ")
        self.device = index

    def _add_number(self, value: float, role: int, host_dtype: int = -1) -> None:
        if isinstance(value, int) and value >= 2**63:
            raise HandBack("unsupported argument")
        kind = KINDS.index(type(value))
        if role & Role.EXACT:
            self.words += (EXACT | kind << 8, float_bits(value) if isinstance(value, float) else int(value))
        else:
            self.words.append(NUMBER | kind << 8 | place_of(float(value)) << 16 | (host_dtype + 1) << 24)
            self.numbers.append(value)

    def _add_tensor(self, tensor: torch.Tensor, role: int) -> None:
        lazy = tensor.is_neg() << 1 | tensor.is_conj() << 2
        if not torch_private.is_plain(tensor) or (lazy and not self.copies):
            raise HandBack("not a plain tensor")
        if (code := (COPIED_CODES if self.copies else CODES).get(tensor.dtype)) is None:
            raise HandBack("unsupported dtype")
        if tensor.is_cpu and self.device_type != "cpu" and not (tensor.dim() or role & Role.WRITTEN or self.copies):
            return self._add_number(tensor.item(), role, code)
        self._claim(tensor.device)
        if role & Role.WRITTEN:
            self.written.add(len(self.tensors))
        address = tensor.data_ptr()
        self.tensors.append(tensor)
        self.addresses.append(address)
        header = TENSOR | code << 8 | ((address % VECTOR_BYTES == 0) | lazy) << 16 | tensor.dim() << 24
        self.words += (header, *tensor.shape, *tensor.stride())

    def add_aliases(self) -> None:
        """Record (register, first register) for tensors that cover the same bytes as a written one."""
        spans = sorted(
            (address, address + span_bytes(tensor), register)
            for register, (tensor, address) in enumerate(zip(self.tensors, self.addresses))
            if tensor.numel()
        )
        first = 0
        while first < len(spans):
            last, end = first + 1, spans[first][1]
            while last < len(spans) and spans[last][0] < end:
                end = max(end, spans[last][1])
                last += 1
            if last - first > 1 and any(span[2] in self.written for span in spans[first:last]):
                if spans[first][:2] != spans[last - 1][:2]:
                    raise HandBack("operands overlap")
                for span in spans[first:last]:
                    self.words += (span[2], spans[first][2])
            first = last


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last in memory."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def encode(op: Op, arguments: Sequence[object], device_type: str) -> Call:
    flags = torch.are_deterministic_algorithms_enabled() | torch_private.allows_tf32("matmul") << 1
    if convolves(op):
        flags |= torch_private.allows_tf32("conv") << 2 | torch_private.cudnn_is_enabled() << 3
    call = Call(device_type, [flags | CODES[torch.get_default_dtype()] << 8, 0], copies=op.name in COPIES)
    try:
        for value, role in zip(arguments, op.roles):
            call.add(value, role)
        if call.written:
            call.add_aliases()
        if call.device < 0:
            raise HandBack("devices differ")
        call.words[1] = call.device
    except HandBack as refusal:
        call.words = [0, 0, REFUSED | REFUSALS.index(refusal.args[0]) << 8]
    return call


def size_ranges(op: Op, signature: Sequence[int]) -> Iterator[tuple[int, range]]:
    """The tag of each tensor and integer argument, and where its sizes and strides, or its value, are."""
    position, remaining = 2, len(op.roles)
    while remaining and position < len(signature):
        word = signature[position]
        tag, length = word & 0xFF, word >> 8
        following = 2 * (word >> 24) if tag == TENSOR else length if tag == STRING else tag in (INTEGER, EXACT)
        if tag in (TENSOR, INTEGER) or (tag == EXACT and KINDS[length] is int):
            yield tag, range(position + 1, position + 1 + following)
        position += 1 + following
        remaining += (length if tag == LIST else 0) - 1


def size_positions(op: Op, signature: Sequence[int]) -> list[int]:
    """The words that a generic plan may leave open."""
    return [position for _, positions in size_ranges(op, signature) for position in positions]


class Decoder:
    """Turns the words after the flags and the device back into arguments for a planner."""

    def __init__(self, op: Op, words: Sequence[int]) -> None:
        self._op = op
        self._words: Iterator[int] = iter(words)
        self._numbers = 0
        self.tensors: list[Tensor] = []
        self.arguments = [self._next(kind) for kind in op.types]
        for register in self._words:
            if not op.checks_aliases:
                raise HandBack("operands overlap")
            self.tensors[register].alias_group = next(self._words)

    @property
    def has_float8(self) -> bool:
        """As the dtype of a tensor, on the device or the host, or as an argument."""
        values = [x for argument in self.arguments for x in (argument if type(argument) is list else [argument])]
        dtypes = (x.dtype if isinstance(x, Tensor | Number) else x for x in values)
        return any(type(dtype) is torch.dtype and dtype in FLOAT8S for dtype in dtypes)

    def _next(self, kind: str) -> Any:
        words = self._words
        word = next(words)
        tag, low = word & 0xFF, word >> 8 & 0xFF
        if tag == TENSOR:
            shape, strides = tuple(islice(words, word >> 24)), tuple(islice(words, word >> 24))
            tensor = Tensor(COPIED_BY_CODE[low], shape, strides, len(self.tensors), bool(word >> 16 & 1))
            tensor.negated, tensor.conjugated = bool(word >> 17 & 1), bool(word >> 18 & 1)
            self.tensors.append(tensor)
            return tensor
        if tag == NUMBER:
            if "Tensor" in kind and not self._op.host_scalars:
                raise HandBack("scalar on the host")
            self._numbers += 1
            return Number(KINDS[low], word >> 16 & 0xFF, self._numbers - 1, BY_CODE.get((word >> 24) - 1))
        if tag == INTEGER:
            return _literal(next(words), kind)
        if tag == LIST:
            return [self._next(kind) for _ in range(word >> 8)]
        if tag == EXACT:
            bits = next(words)
            if KINDS[low] is float:
                return struct.unpack("d", struct.pack("q", bits))[0]
            return bits if KINDS[low] is int else bool(bits)
        if tag == STRING:
            return bytes(islice(words, word >> 8)).decode()
        if tag == REFUSED:
            raise HandBack(REFUSALS[low])
        return None  # No value, or the call's own device or generator.


def _literal(value: int, kind: str) -> Any:
    if "ScalarType" in kind:
        if value not in BY_CODE:
            raise HandBack("unsupported dtype")
        return BY_CODE[value]
    if "Layout" in kind and value:
        raise HandBack("not a plain tensor")
    return MEMORY_FORMATS[value] if "MemoryFormat" in kind else bool(value) if "bool" in kind else value
