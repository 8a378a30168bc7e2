"""The random ops, whose values no table can predict. Every seed is fixed, and a fair stream fails once in 10^8."""

import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import check
from tests.support import DEVICE, ON_GPU, on, randn, run_python, served, setting, tensor
from tritops.dispatch import python_route
from tritops.engines.random import permutation, philox
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import MAX_SIGMAS, Run
from tritops.runtime.registry import Op

aten = torch.ops.aten
GPU_ONLY = {"_fused_dropout", "_masked_scale"}
ELSEWHERE = dict.fromkeys(("randperm", "random_", *sorted(GPU_ONLY)), "ops/test_random.py")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COUNT = 1 << 18


def large_calls(empty):
    x, wide = empty(4096, 1024), empty(5, dtype=torch.float64)
    return [
        (aten.normal_.default, x),
        (aten.normal_.default, wide),
        (aten.exponential_.default, x),
        (aten.native_dropout.default, x, 0.1, True),
        (aten.native_dropout.default, empty(4097, 1023), 0.1, True),
        (aten.random_.to, empty(4096, 1024, dtype=torch.int64), 1 << 40),
        (aten._masked_scale.default, x, x.byte(), 2.0),
        (aten.multinomial.default, empty(64, 50257), 1),
        (aten.multinomial.default, empty(8, 9), 2),
        (aten.randperm.default, 1 << 20, None, None, x.device),
    ]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


CALLS = {
    "uniform_": lambda **options: torch.rand(99, device=DEVICE, **options),
    "normal_": lambda **options: torch.randn(99, device=DEVICE, **options),
    "normal": lambda **options: torch.normal(tensor([1] * 99), 2, **options),
    "exponential_": lambda **options: empty(99).exponential_(**options),
    "bernoulli_": lambda **options: empty(99).bernoulli_(0.5, **options),
    "bernoulli": lambda **options: torch.bernoulli(tensor([0.5] * 99), **options),
    "geometric_": lambda **options: empty(99).geometric_(0.1, **options),
    "random_": lambda **options: torch.randint(1 << 40, [99], device=DEVICE, **options),
    "rrelu_with_noise": lambda **options: torch.rrelu(tensor([-1] * 99), training=True, **options),
    "multinomial": lambda **options: torch.multinomial(tensor([1] * 99), 20, True, **options),
    "randperm": lambda **options: torch.randperm(99, device=DEVICE, **options),
}
# Each op with the function that makes its values uniform again.
CONTINUOUS = {
    "uniform_": ((-3, 5), lambda x: (x + 3) / 8),
    "normal_": ((1, 2), lambda x: torch.special.ndtr((x - 1) / 2)),
    "exponential_": ((4,), lambda x: 1 - torch.exp(-4 * x)),
    "cauchy_": ((1, 2), lambda x: torch.atan((x - 1) / 2) / math.pi + 0.5),
    "log_normal_": ((1, 2), lambda x: torch.special.ndtr((x.log() - 1) / 2)),
}


def assert_counts(outcomes, chances):
    """Pearson's test, through Wilson and Hilferty's cube root, which makes the statistic normal."""
    counts = outcomes.flatten().cpu().bincount(minlength=len(chances))
    due = chances.cpu().double() / chances.sum().item() * outcomes.numel()
    assert not counts[due == 0].any()
    freedom = (due > 0).sum().item() - 1
    statistic, variance = ((counts - due) ** 2 / due)[due > 0].sum().item(), 2 / (9 * freedom)
    assert (statistic / freedom) ** (1 / 3) < 1 - variance + MAX_SIGMAS * math.sqrt(variance)


def assert_independent(a, b):
    """Of two samples that are uniform between 0 and 1."""
    assert_counts((a * 8).long().clamp_max(7) * 8 + (b * 8).long().clamp_max(7), torch.ones(64))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_distribution_and_independence(name, dtype):
    arguments, levelled = CONTINUOUS[name]
    with served(name):
        first, second = (getattr(empty(COUNT, dtype=dtype), name)(*arguments) for _ in range(2))
    u = levelled(first.double())
    kolmogorov = (u.sort().values - torch.arange(COUNT, device=DEVICE) / COUNT).abs().max()
    assert kolmogorov < MAX_SIGMAS / 2 / math.sqrt(COUNT)
    assert_independent(u, levelled(second.double()))
    for shift in (1, 2, 4, 1024, 8192):  # Within a counter, and between counters and blocks.
        assert_independent(*u.view(-1, 2, shift).unbind(1))
    assert dtype is torch.float32 or len(first.unique()) == COUNT  # 32 random bits would repeat.


def test_normal_moments():
    with served("normal_"):
        x = torch.randn(4 * COUNT, device=DEVICE).double()
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)]:
        assert abs((x**power).mean() - mean) < MAX_SIGMAS * math.sqrt(variance / len(x))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1), (100, 104), (0.1, 0.101), (2, 2)])
def test_a_half_precision_range_holds_its_lower_end_and_not_its_upper(dtype, low, high):
    with served("uniform_"):
        x = empty(1 << 17, dtype=dtype).uniform_(low, high)
    least, most = tensor([low, high], dtype)
    assert x.min() == least and x.max() == torch.nextafter(most, least)


@pytest.mark.skipif(ON_GPU, reason="it replaces a function of the interpreter's")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_the_most_extreme_bits(dtype, word, monkeypatch):
    monkeypatch.setattr(philox, "words", lambda state, threads, counter: [tl.full(threads.shape, word, tl.uint32)] * 4)
    weights = tensor([0, 0, 1, 2, 0], dtype)
    with served("uniform_", "normal_", "exponential_", "bernoulli_", "multinomial"):
        uniform, normal, waits = (getattr(empty(2, dtype=dtype), name)() for name in list(CONTINUOUS)[:3])
        coins, category = empty(2, dtype=dtype).bernoulli_(tensor([0, 1], dtype)), torch.multinomial(weights, 1)
    assert 0 <= uniform[0] < 1 and normal.isfinite().all() and 0 < waits[0] < math.inf
    assert coins.tolist() == [0, 1] and category.item() == (3 if word else 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_bernoulli_rates(dtype):
    chances = tensor([0, 0.001, 0.3, 0.5, 0.9, 1])
    with served("bernoulli_"):
        together = empty(10_000, 6, dtype=dtype).bernoulli_(chances).t()
        apart = [empty(10_000, dtype=dtype).bernoulli_(p) for p in chances.tolist()]
    for p, coins in zip(chances.tolist() * 2, [*together, *apart]):
        assert abs(coins.sum(dtype=torch.float64) - 10_000 * p) <= MAX_SIGMAS * math.sqrt(10_000 * p * (1 - p))


@pytest.mark.parametrize(
    "dtype, first, end",
    [
        (torch.bool, 0, None),
        (torch.uint8, 250, None),
        (torch.int8, -128, 128),
        (torch.bfloat16, 250, None),
        (torch.int32, -(2**31), 2**31),
        (torch.int64, -(2**63), 2**63 - 1),
        (torch.float64, -(2**40), 2**40),
    ],
    ids=str,
)
def test_integers_fill_their_range(dtype, first, end):
    with served("random_"):
        drawn = getattr(aten.random_, "from")(empty(1 << 14, dtype=dtype), first, end).long().tolist()
    span = (end or {torch.bool: 2, torch.uint8: 256, torch.bfloat16: 257}[dtype]) - first
    bins = min(span, 64)
    assert_counts(torch.tensor([(x - first) * bins // span for x in drawn]), torch.ones(bins))
    assert_counts(torch.tensor(drawn) % 2, torch.bincount(torch.arange(first, first + bins) % 2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_with_a_mask_of_bytes(dtype):
    x = randn(96, 130, dtype=dtype).t()
    with served("_fused_dropout", "_masked_scale"):
        dropped, kept = torch._fused_dropout(x, 0.25)
        scaled = torch._masked_scale(x, kept, 4)
    assert kept.dtype is torch.uint8 and dropped.stride() == kept.stride() == x.stride()
    assert torch.equal(dropped, x * kept * 4) and torch.equal(scaled, dropped)
    assert_counts(kept.long(), tensor([3, 1]))


def test_the_gradient_of_a_randomized_relu_is_its_slope():
    x = randn(1000).requires_grad_()
    with served("rrelu_with_noise", real_tiles=True):
        y = torch.rrelu(x, 0.1, 0.4, training=True)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y, x * slopes) and torch.equal(slopes == 1, x > 0)
    assert_counts(((slopes[x < 0] - 0.1) / 0.03).long(), torch.ones(10))


@given(st.data(), st.sampled_from([(), (0, 3), (1,), (5, 3), (2, 3, 7), (181, 183)]), st.sampled_from(FLOATS))
def test_any_layout(data, shape, dtype):
    x = randn(*shape, 2, dtype=dtype).sigmoid()
    x = data.draw(st.sampled_from([x[..., 0].clone(), x[..., 1], x[..., 0].clone().transpose(0, -1)]))
    calls = [
        (aten.uniform_.default, x, -2.0, 0.5),
        (aten.normal_.default, x, 3.0, 0.0),
        (aten.normal.Tensor_float, x, 0.1),
        (aten.exponential_.default, x, 2.5),
        (aten.cauchy_.default, x, -1.0, 0.5),
        (aten.geometric_.default, x, 0.4),
        (aten.log_normal_.default, x, 0.0, 0.5),
        (aten.random_.to, x, 17),
        (aten.bernoulli_.Tensor, x, randn(*x.shape[-1:]).sigmoid()),
        (aten.bernoulli.default, x),
    ]
    overload, *arguments = data.draw(st.sampled_from(calls))
    unmatched = overload in (aten.bernoulli_.Tensor, aten.bernoulli.default) and not x.numel()
    unmatched |= overload is aten.bernoulli_.Tensor and not x.is_contiguous()
    outcome = "PyTorch's random numbers have another layout" if unmatched else "served"
    assert check(overload, *arguments, real_tiles=True) == outcome


@pytest.mark.parametrize("width", [2, 5, 1024, 1025, 3000])
def test_categories_follow_each_rows_weights(width):
    weights = (randn(width, 2).abs() + 0.2).t() * tensor([[1e-30], [1e30]])
    weights[0, 2::3], weights[1, 1000:2100] = 0, 0
    with served("multinomial"):
        drawn = torch.multinomial(weights, 30_000, replacement=True)
    for row, chances in zip(drawn, weights):
        assert_counts(row, chances.double())


def test_single_draws_from_many_rows_are_independent():
    weights = tensor([1, 0, 2, 5], torch.bfloat16)
    with served("multinomial", real_tiles=True):
        drawn = torch.multinomial(weights.expand(8000, 4), 1).view(-1, 2)
    assert_counts(drawn[:, 0] * 4 + drawn[:, 1], weights.outer(weights).flatten())


def test_draws_without_replacement_follow_the_weights_that_are_left():
    weights = tensor([1, 0, 2, 5], torch.float64)
    with served("multinomial"):
        drawn = torch.multinomial(weights.half().expand(4000, 4), 4)
    pairs = (weights / (weights.sum() - weights)).outer(weights).fill_diagonal_(0)
    assert_counts(drawn[:, 0] * 4 + drawn[:, 1], pairs.flatten())
    assert (drawn[:, 3] == 1).all()


@pytest.mark.parametrize("scale", [1e-44, 3e38])
def test_a_race_among_many_with_extreme_weights(scale):
    weights = (torch.arange(5000, device=DEVICE) % 100 == 7) * scale
    assert check(aten.multinomial.default, weights, 50, real_tiles=True) == "served"


def test_a_row_of_three_levels():
    weights, places = torch.zeros((1 << 20) + 9, device=DEVICE), tensor([0, 5000, 5001, (1 << 20) + 8], torch.int64)
    weights[places] = tensor([1, 2, 3, 4])
    with served("multinomial"):
        drawn = torch.multinomial(weights, 4000, replacement=True)
    assert_counts(drawn, weights)


@pytest.mark.parametrize("count", [0, 1, 2, 128, 129, 1000])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.float16], ids=str)
def test_randperm_permutes(count, dtype):
    assert check(aten.randperm.default, count, dtype=dtype, device=torch.device(DEVICE)) == "served"


def test_randperm_into_a_tensor():
    assert check(aten.randperm.generator_out, 128, generator=None, out=empty(128, dtype=torch.int8)) == "served"
    assert check(aten.randperm.out, 129, out=empty(129, dtype=torch.int8)) == "raised"


@triton.jit
def shuffle_rows(rows, keys, count, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(rows + index, permutation.shuffled(index % count, count, keys + index // count * KEYS))


def permutations(times, count):
    """Many at once, each from keys of its own: so many calls would take the interpreter an hour."""
    rounds, block = permutation.ROUNDS.value, 256 if ON_GPU else times
    keys = torch.randint(-(2**31), 2**31, (times, 2 * rounds), dtype=torch.int32, device=DEVICE)

    def planner(plan, rows, keys, non_blocking):
        plan.launch(shuffle_rows, rows.numel // block, rows, keys, count, KEYS=2 * rounds, BLOCK=block)
        return rows

    restore = python_route.install(setting().target, Op(aten.copy_.default._schema, planner))
    try:
        return aten.copy_(empty(times, count, dtype=torch.int64), keys)
    finally:
        restore()


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_permutation_of_a_few_is_as_likely(count):
    digits = count ** torch.arange(count, device=DEVICE)
    found, outcomes = (permutations(1 << 13, count) * digits).sum(1).unique(return_inverse=True)
    assert len(found) == math.factorial(count)
    assert_counts(outcomes, torch.ones(len(found)))


def test_half_of_the_permutations_are_odd():
    """A Feistel network on a power of two would give only even ones."""
    drawn = permutations(1 << 11, 16)
    assert_counts((drawn[:, :, None] > drawn[:, None]).triu().sum((1, 2)) % 2, torch.ones(2))
    assert_counts(drawn * 16 + torch.arange(16, device=DEVICE), torch.ones(16 * 16))


def test_a_long_permutation_keeps_no_order():
    with served("randperm"):
        first, second = (torch.randperm(1 << 16, device=DEVICE) for _ in range(2))
    places = torch.arange(1 << 16, device=DEVICE)
    for other in (places, second, first.roll(1), first.roll(1024), first.flip(0), first[first]):
        assert_independent(first / (1 << 16), other / (1 << 16))
        assert_independent(first % 8 / 8, other % 8 / 8)
    assert (first == places).sum() < 12 and (first.diff().abs() == 1).sum() < 16


def global_state():
    return torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()


@pytest.mark.parametrize("name", CALLS)
def test_generators(name, monkeypatch):
    call, streams = CALLS[name], []
    for native in "01":
        monkeypatch.setenv("TRITOPS_NATIVE", native)
        generator = torch.Generator(DEVICE).manual_seed(2**64 - 3)
        torch.manual_seed(2**64 - 3)
        before = global_state()
        with served(name):
            first, state, second = call(generator=generator), generator.get_state(), call(generator=generator)
            again = call(generator=generator.set_state(state))
            assert torch.equal(before, global_state())
            with torch.random.fork_rng():
                forked = call()
            streams += [first, forked, call()]
        assert torch.equal(second, again) and not torch.equal(first, second)
    assert all(torch.equal(stream, streams[0]) for stream in streams)


def test_an_empty_call_draws_nothing():
    before = global_state()
    with served("normal_", "randperm"):
        torch.randn(0, device=DEVICE), torch.randperm(0, device=DEVICE)
    assert torch.equal(before, global_state())


@pytest.mark.gpu
def test_a_generator_of_another_device_is_an_error():
    assert check(aten.normal_.default, empty(3), generator=torch.Generator()) == "raised"


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("name", ["uniform_", "randperm"])
def test_each_replay_of_a_graph_draws_again(name, explicit, monkeypatch):
    monkeypatch.setenv("TRITOPS_NATIVE", "1")
    graph, drawn = torch.cuda.CUDAGraph(), []
    generator = torch.Generator(DEVICE) if explicit else torch.cuda.default_generators[0]
    if explicit:
        graph.register_generator_state(generator)
    with served(name), torch.cuda.graph(graph):
        values = CALLS[name](generator=generator if explicit else None)
    for seed in (3, None, 3):
        if seed:
            generator.manual_seed(seed)
        graph.replay()
        drawn.append(values.clone())
    assert torch.equal(drawn[0], drawn[2]) and not torch.equal(drawn[0], drawn[1])


def test_invalid_arguments_raise_pytorchs_errors():
    x, half = empty(3), empty(3, dtype=torch.float16)
    for call in [
        (aten.uniform_.default, x, 0.2, 0.1),
        (aten.uniform_.default, half, -60000.0, 60000.0),
        (aten.uniform_.default, x, math.nan, 1.0),
        (aten.uniform_.default, empty(1).expand(3)),
        (aten.normal_.default, x, 0.0, math.nan),
        (aten.normal_.default, x.long()),
        (aten.exponential_.default, x, 0.0),
        (aten.cauchy_.default, x, 0.0, 0.0),
        (aten.log_normal_.default, x, 0.0, -1.0),
        (aten.geometric_.default, x, 1.0),
        (aten.random_.to, x, 0),
        (aten.random_.to, x.char(), 129),
        (aten.bernoulli_.float, x, 1.01),
        (aten.bernoulli_.Tensor, x, empty(2, 3)),
        (aten.multinomial.default, x, 4),
    ]:
        assert check(*call) == "raised"


INVALID = [f"torch.bernoulli(x([0.5, {p}]))" for p in ("-0.1", "1.1", "torch.nan")]
INVALID += [
    f"torch.multinomial(x([[1, 1, 1], {row}]), 2, {replacement})"
    for replacement in (True, False)
    for row in ("[0, 0, 0]", "[1, -0.1, 1]", "[1, torch.inf, 1]", "[1, 1, torch.nan]")
]


@pytest.mark.parametrize("call", INVALID[1::6] if ON_GPU else INVALID)
def test_invalid_probabilities_are_errors(call):
    """An assertion on a GPU ends its process's use of it, as PyTorch's own do."""
    if ON_GPU:
        code = "import pytest, torch, tritops; x = lambda p: torch.Tensor(p).cuda()\n"
        code += "tritops.enable(['bernoulli', 'multinomial'], everything=True)\n"
        assert "invalid probabilities" in run_python(f"{code}with pytest.raises(RuntimeError): {call}.cpu()")
    else:
        with on(), pytest.raises(RuntimeError, match="invalid probabilities"):
            eval(call, {"torch": torch, "x": tensor})


@pytest.mark.parametrize(
    "name, arguments, spoil",
    [
        ("uniform_", (), lambda x: x * 0.9),
        ("uniform_", (), lambda x: x.index_fill(0, x.argmax(), 1)),
        ("normal_", (), lambda x: x * 1.1),
        ("exponential_", (), lambda x: x + 0.05),
        ("cauchy_", (), lambda x: x * 1.2),
        ("log_normal_", (), lambda x: x * 1.3),
        ("geometric_", (0.3,), lambda x: x + 1),
        ("random_", (3, 50), lambda x: x.clamp(max=45)),
        ("bernoulli_", (0.45,), lambda x: 1 - x),
        ("multinomial", (20_000, True), lambda x: x // 2),
        ("randperm", (), lambda x: x.view(2, -1).sort().values.flatten()),
    ],
)
def test_the_harness_notices_another_distribution(name, arguments, spoil):
    first = 20_000 if name == "randperm" else randn(20_000).abs()
    stock = getattr(aten, name)(first, *arguments)
    reconcile, given = recipe_for(name).reconcile, ((first, *arguments), {})
    reconcile(Run(stock.clone(), given), Run(stock, given))
    with pytest.raises(AssertionError):
        reconcile(Run(spoil(stock), given), Run(stock, given))
