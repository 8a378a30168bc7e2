"""An argument of the wrong Python type is named as its caller knows it."""

import pytest

from tests.support import on, randn
from tritops import fused

CALLS = {
    "input must be a tensor, not NoneType": lambda x: fused.moe_sum(None, x),
    "input must be a tensor, not list": lambda x: fused.moe_sum([1], x),
    "topk must be an int, not float": lambda x: fused.grouped_topk(x, 2, 1, 2.0, True, 1, x[0]),
    "bias must be a tensor, not NoneType": lambda x: fused.grouped_topk(x, 2, 1, 2, True, 1, None),
    "block_size must be an int, not str": lambda x: fused.moe_align_block_size(x.int(), "4", 8),
    "scale must be a tensor or None, not float": lambda x: fused.scaled_fp8_quant(x, 0.5),
    "dtype must be a torch.dtype or None, not str": lambda x: fused.per_token_group_quant_fp8(x, 4, dtype="fp8"),
    "prompt_mask must be a tensor, not NoneType": lambda x: fused.apply_repetition_penalties(x, None, x > 0, x[:, 0]),
}


@pytest.mark.parametrize("message", CALLS)
def test_the_error_names_the_argument_and_the_cause(message):
    with on([]), pytest.raises(TypeError, match=f"^{message}$"):
        CALLS[message](randn(4, 8))
