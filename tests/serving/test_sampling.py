"""Penalties, masks and draws, against their definitions in fp64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.serving.ways import BRAIN, DTYPES, SINGLE, WAYS, assert_rounded, each_way, kernels, on_three_cores
from tests.support import DEVICE, examples, randn, tensor
from tritops import fused
from tritops.engines.sort import nucleus

INF = torch.inf
SLACK = 1e-5  # Of a sum of probabilities in fp32.


@examples(8)
@given(st.integers(0, 4), st.integers(1, 300), st.sampled_from(DTYPES))
@example(3, 11001, BRAIN)
def test_repetition_penalties(rows, width, dtype):
    logits, masks, penalties = randn(rows, width, dtype=dtype), randn(2, rows, width) > 1, randn(rows).abs() + 0.5
    seen = masks.any(0)
    expected = logits * penalties.double()[:, None] ** (-logits.sign() * seen)
    for way in WAYS:
        with way("repetition_penalties_"):
            fused.apply_repetition_penalties(found := logits.clone(), *masks, penalties)
        assert_rounded(found, expected)
        assert torch.equal(found[~seen], logits[~seen])


def kept(row, k, p):
    """A logit stays if fewer than k, and less than p of what top-k leaves, lie above it."""
    row = row.double()
    ascending = row.sort().values
    past = torch.searchsorted(ascending, row, right=True)
    in_top = len(row) - past < (k if k > 0 else INF)
    below = ascending.where(ascending >= row[in_top].min(), -INF).softmax(0).cumsum(0)
    return in_top & ((1 - below[past - 1] < p) | (row == row.max()) | (p >= 1)) & (row > -INF)


def check_masks(logits=None, k=(4, 0), p=(0.9, 0.6), ways=(kernels,)):
    logits = randn(2, 37).sort().values if logits is None else logits
    limits = k and tensor(k, torch.int32), p and tensor(p)
    for way in ways:
        masked = logits.clone()
        with way("top_k_top_p_"):
            assert fused.apply_top_k_top_p(masked, *limits) is masked
        for row, result, top_k, top_p in zip(logits, masked, k or [0] * len(logits), p or [1] * len(logits)):
            found, slack = result > -INF, SLACK * (top_p < 1)
            assert (kept(row, top_k, top_p - slack) <= found).all() and (found <= kept(row, top_k, top_p + slack)).all()
            assert torch.equal(result[found], row[found]) and (result[~found] == -INF).all()


@examples(15)
@given(
    st.integers(1, 700),
    st.sampled_from(DTYPES),
    st.sampled_from([1e-30, 1, 5, 1000]),
    st.none() | st.lists(st.integers(-1, 60), min_size=2, max_size=2),
    st.none() | st.lists(st.floats(0, 1, width=32), min_size=2, max_size=2),
)
@example(16400, SINGLE, 3, [50, 16400], [1.0, 0.95])
def test_top_k_and_top_p(width, dtype, scale, k, p):
    logits = randn(2, width)
    logits[1] = (logits[1] * 4).round() / 4  # Ties, and zeros of both signs.
    logits[0, 1::3] = -INF
    check_masks((logits * scale).to(dtype), k, p, WAYS)


SPREADS = {
    "normal": lambda x: x * 3,
    "flat": lambda x: x / 1000 + 7,
    "equal": torch.zeros_like,
    "two values": torch.sign,
    "ascending": lambda x: x.sort().values,
    "every magnitude": lambda x: x.sign() * (x * 20).clamp(-100, 80).exp(),
    "mostly masked": lambda x: x.where(x >= x.topk(9).values[:, -1:], -INF),
    "masked by the least number": lambda x: x.where(x > 0, torch.finfo(x.dtype).min),
    "one peak": lambda x: x + 20 * (x == x.amax(1, keepdim=True)),
}


@pytest.mark.parametrize("spread", SPREADS)
@examples(3)
@given(st.integers(129, 2500), st.sampled_from([SINGLE, BRAIN]), st.integers(1, 2500), st.floats(0, 1, width=32))
@example(2500, SINGLE, 900, 0.875)
def test_rows_of_many_tiles(spread, width, dtype, k, p):
    """With small tiles, even the chunks' maxima take several. The rows have top-k, top-p, both and neither."""
    logits = SPREADS[spread](randn(4, width, dtype=dtype))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nucleus, "CROWDED_WARPS", 1)
        check_masks(logits, (k, 0, k % 40 + 1, 0), (1, p, p, 1), [on_three_cores])
        check_draws(logits, tensor([k, 0, k % 40 + 1, 0], torch.int32), tensor([1, p, p, 1]), [on_three_cores])


@pytest.mark.parametrize("k, p", [(50, 0.9), (1000, None), (None, 0.9)])
def test_a_large_vocabulary(k, p):
    logits = randn(1, 50257) * 3
    check_masks(logits, k and [k], p and [p])
    check_draws(logits, k, p)


def test_nan_counts_as_minus_infinity_in_a_long_row():
    logits = randn(2, 9000)
    logits[:, ::3] = logits[:, 640:900] = torch.nan
    limits = tensor([300, 0], torch.int32), tensor([0.9, 0.9])
    with kernels("top_k_top_p_"):
        expected = fused.apply_top_k_top_p(logits.nan_to_num(-INF), *limits)
        assert torch.equal(fused.apply_top_k_top_p(logits, *limits), expected)


@each_way
def test_rows_that_are_not_finite(way):
    logits = tensor([[-INF] * 4, [1, torch.nan, 2, 0], [0, INF, 5, -3e38], [-INF, -INF, 3e38, -INF]])
    with way("top_k_top_p_", "top_k_top_p_sample"):
        tokens = fused.top_k_top_p_sampling_from_logits(logits, 3, 0.5)
        fused.apply_top_k_top_p(logits, 2, 0.9)
        assert fused.top_k_top_p_sampling_from_logits(logits[:0], 2).shape == (0,)
    assert tokens.tolist() == [0, 2, 1, 2]
    assert (logits > -INF).int().tolist() == [[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0]]


def check_draws(logits, k, p, ways=(kernels,)):
    generator, (rows, width) = torch.Generator(DEVICE), logits.shape
    uniform = torch.rand(rows, generator=generator.manual_seed(width), device=DEVICE)
    for way in ways:
        with way("top_k_top_p_sample", "top_k_top_p_"):
            tokens = fused.top_k_top_p_sampling_from_logits(logits, k, p, generator=generator.manual_seed(width))
            chances = fused.apply_top_k_top_p(logits.clone(), k, p).double().softmax(1)
        own, reached = (x.gather(1, tokens[:, None])[:, 0] for x in (chances, chances.cumsum(1)))
        assert ((own > 0) & (reached - own - SLACK <= uniform) & (uniform <= reached + SLACK)).all()


@examples(8)
@given(st.integers(1, 1500), st.sampled_from(DTYPES), st.integers(0, 60), st.floats(0.125, 1, width=32))
def test_a_draw_is_where_the_generators_number_falls(width, dtype, k, p):
    check_draws(randn(3, width, dtype=dtype) * 2, k, p, WAYS)


@each_way
def test_the_ends_of_the_range_draw_no_masked_token(way):
    logits = tensor([[0, 5, 6, 1]] * 2)
    with way("top_k_top_p_sample"):
        fused.top_k_top_p_sampling_from_logits(logits)
        tokens = torch.ops.tritops.top_k_top_p_sample(logits, tensor([2, 2], torch.int64), None, tensor([0, 1]))
    assert tokens.tolist() == [1, 2]


@pytest.mark.parametrize("k, p", [(0.9, 1), ([1, 2], None), (2, 90), (2, torch.nan), (None, -0.5)], ids=str)
def test_a_limit_that_makes_no_sense_is_refused(k, p):
    with pytest.raises((TypeError, ValueError), match=r"^[kp] must be"):
        fused.apply_top_k_top_p(randn(2, 4), k, p)
