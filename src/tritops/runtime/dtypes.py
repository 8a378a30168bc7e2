"""The dtypes that kernels handle, under their names in torch, c10 and Triton."""

import torch

# Only the planners of `registry.float8_op` meet these.
FLOAT8_CODES = {torch.float8_e5m2: 23, torch.float8_e4m3fn: 24, torch.float8_e5m2fnuz: 25, torch.float8_e4m3fnuz: 26}
FLOAT8S = frozenset(FLOAT8_CODES)

# c10::ScalarType's numbering, which is part of PyTorch's serialisation format.
CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
    **FLOAT8_CODES,
}
BY_CODE = {code: dtype for dtype, code in CODES.items()}

# Only copies take complex tensors, which they see as pairs of these parts.
PARTS = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
COPIED_CODES = CODES | {torch.complex32: 8, torch.complex64: 9, torch.complex128: 10}
COPIED_BY_CODE = {code: dtype for dtype, code in COPIED_CODES.items()}

RESULT_CODES = COPIED_CODES | {torch.uint64: 29}  # Of a hash. No op takes that dtype.
RESULT_BY_CODE = {code: dtype for dtype, code in RESULT_CODES.items()}

TRITON_NAMES = {
    **dict.fromkeys(FLOAT8_CODES, "u8"),  # A kernel gets their bytes, since few targets have these types.
    torch.uint64: "i64",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u1",
    torch.bfloat16: "bf16",
}

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMERIC = FLOATS | INTEGERS
INTEGRAL = INTEGERS | {torch.bool}
ALL = NUMERIC | {torch.bool}

LIMITS: dict[torch.dtype, tuple[float, float]] = {
    **{dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FLOATS},
    **{dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max) for dtype in INTEGERS},
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in. Triton's one-bit integers wrap, so bool widens too."""
    return torch.float32 if dtype in HALVES else torch.int8 if dtype is torch.bool else dtype
