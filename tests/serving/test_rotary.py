"""The rotary embedding against a product of complex numbers."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.serving.ways import BRAIN, DTYPES, WAYS, assert_rounded, each_way, kernels
from tests.support import DEVICE, examples, randn, tensor
from tritops import fused


def tables(length, pairs):
    """The halves of one cache, as vLLM keeps them."""
    angles = randn(length, pairs) * 3
    return torch.cat([angles.cos(), angles.sin()], 1).chunk(2, 1)


def turned(x, cos, sin, positions, interleaved):
    parts = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(*(part.double() for part in parts)) * torch.complex(cos, sin)[positions, None]
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


def check_rotary(tokens=(3,), heads=(3, 1), pairs=5, dtype=torch.float32, interleaved=False, ways=(kernels,)):
    cos, sin = tables(7, pairs)
    q, k = (randn(count, *tokens, 2 * pairs, dtype=dtype).movedim(0, -2) for count in heads)
    given_ids = None if len(tokens) == 2 and pairs % 2 else torch.randint(7, tokens, device=DEVICE)
    positions = torch.arange(tokens[1], device=DEVICE) if given_ids is None else given_ids
    for way in ways:
        copies = q.clone(), k.clone()
        with way("rotary_pos_emb", "rotary_pos_emb_"):
            results = fused.apply_rotary_pos_emb(q, k, cos, sin, given_ids, interleaved)
            same = fused.apply_rotary_pos_emb(*copies, cos, sin, given_ids, interleaved, inplace=True)
        for x, result, copy, returned in zip((q, k), results, copies, same):
            assert result.dtype is dtype and returned is copy
            assert_rounded(result, exact := turned(x, cos, sin, positions, interleaved))
            assert_rounded(copy, exact)


@examples(15)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    st.tuples(st.integers(1, 10), st.integers(0, 3)),
    st.integers(1, 70),
    st.sampled_from(DTYPES),
    st.booleans(),
)
@example([2, 3], (9, 2), 33, BRAIN, True)
@example([2], (17, 9), 64, BRAIN, False)
def test_apply_rotary_pos_emb(tokens, heads, pairs, dtype, interleaved):
    check_rotary(tokens, heads, pairs, dtype, interleaved, WAYS)


@pytest.mark.parametrize("first_key, width, count", [(4, 16, 1), (6, 16, 2), (4, 8, 1)])
def test_slices_of_one_projection_turn_in_place_and_nothing_else_does(first_key, width, count, launches):
    qkv, positions, angles = randn(5, 8, 16), tensor([6, 0, 2, 2, 1], torch.int32), tables(7, width // 2)
    expected, parts = (
        qkv.double(),
        [(..., heads, slice(width)) for heads in (slice(4), slice(first_key, first_key + 2))],
    )
    for part in parts:
        expected[part] = turned(qkv[part], *angles, positions, False)
    with kernels("rotary_pos_emb_"):
        fused.apply_rotary_pos_emb(*(qkv[part] for part in parts), *angles, positions, inplace=True)
    assert len(launches) == count
    assert_rounded(qkv, expected)


@each_way
def test_a_position_outside_the_tables_gives_nan(way):
    q, positions = randn(5, 2, 8), tensor([-1, 7, 1 << 40, -(1 << 32), 6], torch.int64)
    with way("rotary_pos_emb"):
        results = fused.apply_rotary_pos_emb(q, q, *tables(7, 4), positions)
    assert all(x[:4].isnan().all() and x[4].isfinite().all() for x in results)
