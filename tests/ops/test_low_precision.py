"""fp8 casts and moves, products with scales, and weights of four bits."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.test_properties import shapes, views
from tests.support import DEVICE, ON_GPU, examples, on, plan_for, randn, served, tensor
from tritops import backends
from tritops.engines.gemm.matmul import MATMUL
from tritops.ops.low_precision.scaled_products import PAIRS, Scaling
from tritops.runtime.dtypes import ALL, FLOAT8S

aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = sorted(FLOAT8S, key=str)
GPU_ONLY = {"_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
ELSEWHERE = dict.fromkeys(["_scaled_mm", "_scaled_mm_v2", *GPU_ONLY], "ops/test_low_precision.py")
formats = st.sampled_from(FORMATS)
VERSIONS = [1, 2] if "_scaled_mm_v2" in tritops.list_ops() else [1]


def large_calls(empty):
    x, experts, scales = (
        empty(4096, 1024, dtype=E4M3),
        empty(8, 512, 1024, dtype=E4M3),
        empty(8, 4096, dtype=torch.float32),
    )
    one, ends, blocks = scales[0, 0], empty(8, dtype=torch.int32), empty(32, 8, dtype=torch.float32)
    half, packed = torch.bfloat16, empty(512, 8, 32, 4, dtype=torch.int32)
    return [
        (aten._to_copy.default, empty(4096, 1024), E4M3),
        (aten._to_copy.default, x, torch.float8_e5m2fnuz),
        (aten._scaled_mm.default, x, x.t(), one, one, empty(4096), None, E4M3, True),
        (aten._scaled_mm.default, x, x.t(), scales.t(), blocks.t(), None, None, half),
        (aten._scaled_grouped_mm.default, x, experts.mT, scales[0], scales[:, :512], ends),
        (aten._scaled_grouped_mm.default, x, x.t(), scales.flatten(), scales.flatten(), ends),
        (aten._weight_int4pack_mm.default, empty(1, 1024), packed, 128, empty(8, 4096, 2)),
    ]


def every_value(dtype):
    return torch.arange(256, device=DEVICE).byte().view(dtype)


def assert_same_bits(ours, stock):
    """Which NaN a cast gives depends on the device."""
    assert (ours.dtype, ours.shape, ours.stride()) == (stock.dtype, stock.shape, stock.stride())
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[ours.itemsize]
    assert ((ours.view(whole) == stock.view(whole)) | (ours.float().isnan() & stock.float().isnan())).all()


def assert_as_pytorch(name, function):
    stock = function()
    with served(name):
        ours = function()
    assert_same_bits(ours, stock)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_casts_round_every_half_and_the_neighbours_of_every_tie_as_pytorch(dtype, executor):
    halves = torch.arange(-(2**15), 2**15, device=DEVICE).short()
    upper = halves.int() << 16
    singles = torch.cat([upper - 1, upper, upper + 1]).view(torch.float32)
    with served("_to_copy"):
        ours = singles.to(dtype)
    assert torch.equal(ours.view(torch.uint8), singles.to(dtype).view(torch.uint8))
    past_ties = upper.view(torch.float32).double() * (1 + 2**-40)
    for x in halves.view(torch.float16), halves.view(torch.bfloat16), past_ties, halves, halves > 0:
        assert_as_pytorch("_to_copy", lambda x=x: x.to(dtype))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_value_is_cast_as_pytorch(dtype):
    every = every_value(dtype)
    small = every.view(torch.uint8)[(every.float() >= 0) & (every.float() < 128)].view(dtype)
    for target in sorted(ALL | FLOAT8S, key=str):
        x = every if target.is_floating_point or target is torch.bool else small
        assert_as_pytorch("_to_copy", lambda x=x, target=target: x.to(target, copy=True))


def float8_views(shape, dtype):
    return views(shape, st.just(torch.uint8)).map(lambda x: x.view(dtype))


@examples(12)
@given(st.data(), shapes(1, 4), formats)
def test_casts_between_any_layouts(data, shape, dtype):
    narrow, wide = data.draw(float8_views(shape, dtype)), data.draw(views(shape, st.just(torch.bfloat16)))
    assert_as_pytorch("_to_copy", narrow.float)
    assert_as_pytorch("clone", narrow.clone)
    with served("copy_"):
        narrow.copy_(wide)
    assert torch.equal(narrow.view(torch.uint8), wide.to(dtype).view(torch.uint8))


@examples(8)
@given(st.data(), shapes(1, 3), formats, st.sampled_from([2, 6]))
def test_moves_and_fills(data, shape, dtype, parts):
    x, y = (data.draw(float8_views(shape, dtype)) for _ in range(2))
    rows, condition = torch.randint(shape[0], (3,), device=DEVICE), randn(shape[-1]) > 0
    assert_as_pytorch("cat", lambda: torch.cat([x, y] * (parts // 2)))
    assert_as_pytorch("index_select", lambda: x.index_select(0, rows))
    assert_as_pytorch("index", lambda: x[rows])
    assert_as_pytorch("where", lambda: torch.where(condition, x, y))
    assert_as_pytorch("fill_", lambda: torch.empty_like(x).fill_(-0.3))
    assert_as_pytorch("zero_", lambda: y.clone().zero_())


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("name", ["eq", "ne"])
def test_every_pair_compares_as_pytorch(name, dtype):
    every = every_value(dtype)
    assert_as_pytorch(name, lambda: getattr(torch, name)(every[:, None], every))


def test_other_calls_with_fp8_are_left_to_pytorch(executor):
    x, single = every_value(E4M3), randn(256)
    calls = {
        "add": lambda: x + x,
        "sum": lambda: single.sum(dtype=E4M3),
        "cat": lambda: torch.cat([x, single]),
        "eq": lambda: x == single,
        "fill_": lambda: x.fill_(1000),
    }
    for name, call in calls.items():
        with on([name]), contextlib.suppress(RuntimeError):
            call()
        record = tritops.stats()[name]
        assert record.handed_back and not record.served and "planning failed" not in record.reasons


def test_fp8_casts_are_served_by_default():
    assert is_served_by_default(aten._to_copy.default, randn(5), E4M3)


def is_served_by_default(overload, *arguments):
    nvidia = backends.choose("nvidia")
    assert plan_for(nvidia, nvidia.typical, overload, *arguments).launches
    return bool(plan_for(nvidia, nvidia.typical, overload, *arguments, everything=False).launches)


def unset(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    "m, n, k, ours", [(64, 1024, 1024, True), (2048, 2048, 512, False), (16, 16, 8192, False), (1, 8192, 4096, False)]
)
def test_only_small_scaled_products_are_served_by_default(m, n, k, ours):
    operands = unset(m, k, dtype=E4M3), unset(n, k, dtype=E4M3).t(), unset(m, 1), unset(1, n)
    assert is_served_by_default(aten._scaled_mm.default, *operands, None, None, torch.bfloat16) is ours


@pytest.mark.parametrize("count, rows, ours", [(2, 16, True), (8, 200, False), (64, 30, True), (64, 200, False)])
def test_large_scaled_groups_are_served_by_default_if_many_and_short(count, rows, ours):
    matrices = unset(count * rows, 1024, dtype=E4M3), unset(count, 1024, 1024, dtype=E4M3).mT
    rest = unset(count * rows), unset(count, 1024), unset(count, dtype=torch.int32)
    assert is_served_by_default(aten._scaled_grouped_mm.default, *matrices, *rest) is ours


@pytest.mark.parametrize("m, n, ours", [(16, 32768, False), (64, 512, False), (64, 8192, True)])
def test_an_int4_weight_is_served_by_default_for_many_rows(m, n, ours):
    x, scales = unset(m, 4096, dtype=torch.bfloat16), unset(32, n, 2, dtype=torch.bfloat16)
    packed = unset(n // 8, 32, 32, 4, dtype=torch.int32)
    assert is_served_by_default(aten._weight_int4pack_mm.default, x, packed, 128, scales) is ours


def assert_sums(ours, a, b, bias=0, narrow_sums=ON_GPU):
    """`a @ b.T + bias` of fp64 operands, rounded once. A GPU sums fp8 products in about 14 bits."""
    exact, magnitude = a @ b.mT + bias, a.abs() @ b.abs().mT
    info = torch.finfo(ours.dtype)
    allowed = exact.abs().clamp(min=info.tiny) * info.eps / 2 + magnitude * (2**-11 if narrow_sums else 2**-20)
    assert ours.shape == exact.shape and ours.is_contiguous() and ((ours.double() - exact).abs() <= allowed).all()


def positive(*shape):
    return torch.rand(shape, device=DEVICE) + 0.25


def scaled_operand(scaling, rows, k, dtype, gap):
    """A matrix, its scales as each version of the op takes the left operand's, and the values that they stand for."""
    x, blocks = randn(rows, k + gap, dtype=dtype)[:, :k], -(-k // 128)
    if scaling is Scaling.BLOCK_128X128:
        padded = positive(-(-rows // 128), -(-blocks // 4) * 4)
        each = padded.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :k]
        return x, {1: padded[:, :blocks], 2: padded.t()}, x.double() * each
    if scaling is Scaling.BLOCK_1X128:
        scales = positive(blocks, rows).t()
        return x, {1: scales, 2: scales}, x.double() * scales.repeat_interleave(128, 1)[:, :k]
    scales = positive() if scaling is Scaling.TENSOR else positive(rows, 1)
    return x, {1: scales, 2: scales}, x.double() * scales


@pytest.mark.parametrize("left, right", PAIRS)
@examples(6)
@given(st.data(), st.sampled_from([1, 20, 150]), st.sampled_from([16, 144]), st.sampled_from([16, 208, 640]))
def test_scaled_products(left, right, data, m, n, k):
    dtypes = data.draw(st.sampled_from([(E4M3, E4M3), (E5M2, E4M3), (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)]))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    real_tiles, fast, has_bias, has_gaps = (data.draw(st.booleans()) for _ in range(4))
    a, a_scales, a_values = scaled_operand(left, m, k, dtypes[0], 16 * has_gaps)
    b, b_scales, b_values = scaled_operand(right, n, k, dtypes[1], 16 * has_gaps)
    bias = randn(n, dtype=dtype) if has_bias and dtype is not torch.float32 else None
    added = 0 if bias is None else bias.double()
    with served("_scaled_mm", real_tiles=real_tiles):
        ours = aten._scaled_mm(a, b.t(), a_scales[1], b_scales[1].t(), bias, None, dtype, fast)
    assert ours.dtype is dtype
    assert_sums(ours, a_values, b_values, added)
    if 2 in VERSIONS:
        stated = [a_scales[2]], [left], [], [b_scales[2].t() if right is Scaling.ROW else b_scales[2]], [right], []
        with served("_scaled_mm_v2", real_tiles=real_tiles):
            ours = aten._scaled_mm_v2(a, b.t(), *stated, bias, dtype, [], fast)
        assert_sums(ours, a_values, b_values, added)


@pytest.mark.parametrize("real_tiles", [False, True])
def test_each_tile_finds_the_scale_that_its_columns_share(real_tiles):
    a, a_scales, a_values = scaled_operand(Scaling.BLOCK_1X128, 40, 272, E4M3, 0)
    b, b_scales, b_values = scaled_operand(Scaling.BLOCK_128X128, 272, 272, E4M3, 0)
    with served("_scaled_mm", real_tiles=real_tiles):
        ours = torch._scaled_mm(a, b.t(), a_scales[1], b_scales[1].t(), out_dtype=torch.float32)
    assert_sums(ours, a_values, b_values)


def test_a_deep_tile_meets_the_scale_of_every_block(monkeypatch):
    monkeypatch.setattr(MATMUL, "default", (*MATMUL.default[:-1], 128))
    a, a_scales, a_values = scaled_operand(Scaling.BLOCK_1X128, 48, 768, E4M3, 0)
    b, b_scales, b_values = scaled_operand(Scaling.BLOCK_1X128, 48, 768, E4M3, 0)
    with served("_scaled_mm", real_tiles=True):
        ours = torch._scaled_mm(a, b.t(), a_scales[1], b_scales[1].t(), out_dtype=torch.float32)
    assert_sums(ours, a_values, b_values)


@pytest.mark.parametrize("real_tiles", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_product_reads_every_value(dtype, real_tiles):
    a = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    a[:, 3] = every_value(torch.uint8)
    ones, one = torch.ones(16, 16, device=DEVICE).to(E4M3), tensor(1)
    with served("_scaled_mm", real_tiles=real_tiles):
        ours = torch._scaled_mm(a.view(dtype), ones.t(), one, one, out_dtype=torch.float32)
    torch.testing.assert_close(ours[:, 0], every_value(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_product_in_fp8_saturates():
    a, b = (randn(32, 16).round().to(E4M3) for _ in range(2))
    with served("_scaled_mm"):
        ours = torch._scaled_mm(a, b.t(), tensor(8), tensor(8))
    exact = a.double() @ b.double().t() * 64
    assert exact.abs().max() > 500
    assert torch.equal(ours.float(), exact.clamp(-448, 448).to(E4M3).float())


def grouped_product(version, a, b, a_scales, b_scales, ends, real_tiles=False):
    """`b` has a row for each column of the result."""
    if version == 1:
        with served("_scaled_grouped_mm", real_tiles=real_tiles):
            return aten._scaled_grouped_mm(a, b.mT, a_scales, b_scales, ends)
    with served("_scaled_grouped_mm_v2", real_tiles=real_tiles):
        return aten._scaled_grouped_mm_v2(a, b.mT, [a_scales], [Scaling.ROW], [], [b_scales], [Scaling.ROW], [], ends)


@pytest.mark.parametrize("cut", ["m", "n", "k", "nothing"])
@examples(5)
@given(st.lists(st.sampled_from([0, 1, 3, 9]), max_size=3), st.sampled_from(VERSIONS), st.booleans(), st.booleans())
def test_scaled_groups(cut, lengths, version, real_tiles, large):
    lengths = [length * (7 if cut == "m" else 16) for length in (*lengths, 2)]
    count, ends = len(lengths), list(itertools.accumulate(lengths))
    sides = ({"m": 70, "n": 144, "k": 272} if large else {"m": 5, "n": 16, "k": 32}) | {cut: ends[-1]}

    def operand(side):
        """The matrices, their scales, and each group's values."""
        rows, k = sides[side], sides["k"]
        if cut == side:
            x, scales = randn(rows, k, dtype=E4M3), positive(rows)
            return x, scales, (x.double() * scales[:, None]).split(lengths)
        scales = positive(count, rows)
        if cut == "k":
            x = randn(rows, k, dtype=E4M3)
            return x, scales.flatten(), [part * by[:, None] for part, by in zip(x.double().split(lengths, 1), scales)]
        x = randn(count, rows, k, dtype=E4M3)
        return x, scales, x.double() * scales[..., None]

    (a, a_scales, lefts), (b, b_scales, rights) = operand("m"), operand("n")
    offsets = None if cut == "nothing" else tensor(ends, torch.int32)
    ours = grouped_product(version, a, b, a_scales, b_scales, offsets, real_tiles)
    assert ours.dtype is torch.bfloat16 and ours.is_contiguous()
    parts = ours.split(lengths, "mn".index(cut)) if cut in ("m", "n") else ours
    for part, left, right in zip(parts, lefts, rights, strict=True):
        assert_sums(part.contiguous(), left, right)


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the CUDA context")
@pytest.mark.parametrize("ends, message", [([32, 16], "must ascend"), ([16, 48], "must ascend"), ([8, 32], "of 16")])
def test_bad_offsets_stop_the_kernel(ends, message):
    x, scales = randn(16, 32, dtype=E4M3), positive(32)
    with pytest.raises(RuntimeError, match=message):
        grouped_product(1, x, x, scales, scales, tensor(ends, torch.int32))


def packed_as_on_cuda(digits, inner_tiles):
    """Each lane has the elements of two tiles that `mma.m16n8k16` wants of it, with the even columns first."""
    n, k = digits.shape
    digits = torch.nn.functional.pad(digits, (0, 0, 0, -n % 8)).long()
    sides = len(digits) // 8, k // (16 * inner_tiles), 32, inner_tiles // 2
    tile, outer, lane, pair = torch.meshgrid(*(torch.arange(side, device=DEVICE) for side in sides), indexing="ij")
    row, first = tile * 8 + lane // 4, (outer * inner_tiles + 2 * pair) * 16 + lane % 4 * 2
    return sum(digits[row, first + column] << 4 * at for at, column in enumerate((0, 8, 16, 24, 1, 9, 17, 25))).int()


def check_an_int4_product(m=3, n=24, k=256, inner_tiles=4, group=32, real_tiles=False):
    digits, x = torch.randint(16, (n, k), device=DEVICE), randn(m, k, dtype=torch.bfloat16)
    scales, packed = randn(k // group, n, 2, dtype=torch.bfloat16), packed_as_on_cuda(digits, inner_tiles)
    scale, middle = scales.float().repeat_interleave(group, 0).permute(2, 1, 0)
    weight = ((digits - 8) * scale + middle).bfloat16().double()
    with served("_weight_int4pack_mm", real_tiles=real_tiles):
        ours = aten._weight_int4pack_mm(x, packed, group, scales)
    for result in [ours, aten._weight_int4pack_mm(x, packed, group, scales)] if ON_GPU else [ours]:
        assert_sums(result, x.double(), weight, narrow_sums=False)


inner_tiles = st.sampled_from([2, 4, 8])


@examples(10)
@given(st.sampled_from([1, 8, 21, 520]), st.sampled_from([1, 3, 5]), inner_tiles)
def test_a_weight_is_packed_as_on_cuda(n, depths, inner_tiles):
    digits = torch.randint(16, (n, depths * inner_tiles * 16), device=DEVICE)
    pairs = (digits[:, ::2] << 4 | digits[:, 1::2]).byte()
    with served("_convert_weight_to_int4pack", real_tiles=True):
        ours = aten._convert_weight_to_int4pack(pairs, inner_tiles)
    assert torch.equal(ours, packed_as_on_cuda(digits, inner_tiles))
    assert not ON_GPU or torch.equal(ours, aten._convert_weight_to_int4pack(pairs, inner_tiles))


@examples(10)
@given(
    st.sampled_from([1, 17, 70]), st.sampled_from([8, 72]), inner_tiles, st.sampled_from([32, 64, 128, 256]), st.data()
)
def test_products_with_an_int4_weight(m, n, inner_tiles, group, data):
    k = max(group, 16 * inner_tiles) * data.draw(st.sampled_from([1, 3, 9]))
    check_an_int4_product(m, n, k, inner_tiles, group, data.draw(st.booleans()))
