"""The mixture of experts against a loop over the experts in fp64: on our kernels, on the fallbacks, and traced."""

import collections
import contextlib
import functools
import subprocess

import pytest
import torch
import triton
from hypothesis import example, given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn import functional as F

import tritops
from tests.fused.test_fused import assert_near, strided
from tests.runtime.test_generic import H100, assert_as_if_fresh
from tests.serving.ways import kernels, on_three_cores
from tests.support import DEVICE, examples, fused_by_us, plan_for, randn, setting
from tritops import backends, fused
from tritops.dispatch import custom_ops, python_route, switch
from tritops.engines.gemm import combination, grouped, grouping
from tritops.harness.conformance.verify import Verifier
from tritops.runtime.compilation import limits
from tritops.runtime.planning import signature
from tritops.runtime.registry import OPS
from tritops.runtime.triton_private import GPUTarget, compile_variant

HALF, BRAIN, SINGLE, DOUBLE = DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
FORWARD = "sort_by_expert", "grouped_linear", "combine"
BOTH = *FORWARD, "combine_backward", "grouped_weight_gradient"
NVIDIA = backends.choose("nvidia")
ops = torch.ops.tritops


def calls_of(empty, tokens=4096, width=1536, experts=4, transposed=False, top_k=4, index=torch.int64):
    """One call of each op, and one more of those that may gather."""
    rows, weight, weights = empty(tokens * top_k, width), empty(experts, width, width), empty(tokens, top_k)
    x, bias = empty(tokens, width), empty(experts, width)
    order, places, ends = (empty(*shape, dtype=torch.int32) for shape in (rows.shape[:1], weights.shape, [experts]))
    return [
        (ops.sort_by_expert.default, empty(tokens, top_k, dtype=index), experts),
        (ops.grouped_linear.default, x, weight, bias, ends, order, places, transposed),
        (ops.grouped_linear.default, rows, weight, None, ends, None, None, not transposed),
        (ops.grouped_weight_gradient.default, rows, x, ends, order, transposed),
        (ops.grouped_weight_gradient.default, rows, rows, ends, None, transposed),
        (ops.grouped_bias_gradient.default, rows, ends),
        (ops.combine.default, rows, places, weights, x.dtype),
        (ops.combine_backward.default, x, rows, places, weights),
    ]


def large_calls(empty):
    return calls_of(empty)


def maker(default):
    return lambda *shape, dtype=default: torch.empty(shape, dtype=dtype, device=DEVICE)


def swiglu(rows):
    gate, value = rows.chunk(2, -1)
    return F.silu(gate) * value


def ours(indices, x, weights, up, down, up_bias=None, down_bias=None, activation=swiglu, **options):
    return fused.experts(x, indices, weights, up, down, activation, up_bias=up_bias, down_bias=down_bias, **options)


def looped(indices, x, weights, up, down, *biases, activation=swiglu, transposed=False, post_norm=None):
    def linear(rows, layer, expert):
        weight = (up, down)[layer][expert]
        return F.linear(rows, weight.T if transposed else weight, biases[layer][expert] if biases else None)

    result = torch.zeros_like(x)
    for expert in range(len(up)):
        token, slot = torch.where(indices == expert)
        rows = linear(activation(linear(x[token], 0, expert)), 1, expert)
        rows = post_norm(rows, torch.full_like(token, expert)) if post_norm else rows
        result = result.index_add(0, token, rows * weights[token, slot, None])
    return result


def layer(tokens, width, experts, inner, top_k, dtype=SINGLE, transposed=False, bias=False, make=randn):
    """Indices, then the floating-point arguments, scaled so that every intermediate value is near 1."""
    shapes = [(experts, *(sides[::-1] if transposed else sides)) for sides in ((2 * inner, width), (width, inner))]
    up, down = (make(*shape, dtype=dtype).div_(depth**0.5) for shape, depth in zip(shapes, (width, inner)))
    biases = [make(experts, size, dtype=dtype) for size in (2 * inner, width) if bias]
    indices = torch.randint(experts, (tokens, top_k), device=DEVICE)
    return [indices, make(tokens, width, dtype=dtype), make(tokens, top_k, dtype=dtype), up, down, *biases]


def step(function, indices, *tensors, seed, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = function(indices, *leaves, **options)
    return [result.detach(), *torch.autograd.grad(result, leaves, seed.to(result))]


def assert_right(results, arguments, seed, dtype, **options):
    """Within four roundings, since a gradient passes through as many tensors of this dtype."""
    indices, *tensors = arguments
    exact = step(looped, indices, *(x.double() for x in tensors), seed=seed, **options)
    roundings = 1e-13 if dtype is DOUBLE else max(torch.finfo(dtype).eps, 16 * torch.finfo(SINGLE).eps)
    for actual, expected, like in zip(results, exact, [tensors[0], *tensors], strict=True):
        assert actual.dtype is like.dtype
        assert_near(actual, expected.cpu(), 4 * roundings)


def agree(arguments, real_tiles=False, **options):
    seed, dtype = torch.randn_like(arguments[1]), arguments[3].dtype
    with fused_by_us(*BOTH, *["grouped_bias_gradient"] * (len(arguments) > 5), real_tiles=real_tiles):
        results = step(ours, *arguments, seed=seed, **options)
    assert_right(results, arguments, seed, dtype, **options)
    tritops.reset_stats()
    assert_right(step(ours, *(x.cpu() for x in arguments), seed=seed, **options), arguments, seed, dtype, **options)
    assert not tritops.stats()


# ---- Results


@examples(20)
@given(st.data(), st.integers(0, 40), st.integers(1, 40), st.integers(1, 5), st.integers(1, 20), st.integers(1, 3))
def test_any_shapes_strides_and_dtypes(data, tokens, width, experts, inner, top_k):
    dtype, transposed, bias = (data.draw(st.sampled_from(each)) for each in (DTYPES, (False, True), (False, True)))

    def make(*shape, dtype):
        return strided(data, shape, dtype)

    arguments = layer(tokens, width, experts, inner, top_k, dtype, transposed, bias, make)
    indices = (make(tokens, top_k, dtype=SINGLE).mul_(experts)).to(
        data.draw(st.sampled_from([torch.int32, torch.long]))
    )
    if data.draw(st.booleans()):  # Many of these name no expert.
        arguments[0] = indices
    if data.draw(st.booleans()):
        arguments[2] = arguments[2].to(torch.promote_types(dtype, SINGLE))
    agree(arguments, transposed=transposed)


@pytest.mark.parametrize("way", [kernels, on_three_cores])
@examples(12)
@given(st.integers(0, 3000), st.integers(1, 5), st.integers(1, 9) | st.integers(10, 300), st.booleans())
@example(2900, 5, 32, False)
def test_the_sort_is_stable(way, tokens, top_k, experts, by_column):
    indices = torch.randint(-1, experts + 1, (top_k, tokens + 1), device=DEVICE)[:, 1:].T
    indices = indices if by_column else indices.contiguous()
    with way("sort_by_expert"):
        results = custom_ops.ops().sort_by_expert(indices, experts)
    flat = indices.flatten().tolist()
    groups = [index if 0 <= index < experts else experts - 1 for index in flat]
    pairs = sorted(range(len(flat)), key=groups.__getitem__)
    places = {pair: row if groups[pair] == flat[pair] else ~row for row, pair in enumerate(pairs)}
    ends = [sum(group <= expert for group in groups) for expert in range(experts)]
    sources = [pair // top_k if places[pair] >= 0 else tokens for pair in pairs]
    expected = [sources, [places[pair] for pair in range(len(flat))], ends]
    assert [x.flatten().tolist() for x in results] == expected
    assert [x.flatten().tolist() for x in ops.sort_by_expert(indices.cpu(), experts)] == expected


@pytest.mark.parametrize("dtype, transposed, width", [(BRAIN, False, 272), (HALF, True, 136), (SINGLE, True, 131)])
def test_a_gpus_tiles_on_uneven_groups(dtype, transposed, width):
    arguments = layer(130, width, 5, 40, 2, dtype, transposed, bias=True)
    choices = torch.tensor([1] * 128 + [2] + [4] * 131, device=DEVICE)  # Whole tiles, one row, and a few over.
    arguments[0] = choices[torch.randperm(260)].view(130, 2)
    agree(arguments, real_tiles=True, transposed=transposed)


def test_64_bit_offsets(launches, monkeypatch):
    for engine in combination, grouped, grouping:
        monkeypatch.setattr(engine, "needs_wide", lambda *tensors: True)
    agree(layer(9, 8, 3, 4, 2, bias=True))
    assert launches and all(launch.variant.parameters[-1].value is True for launch in launches)


def test_an_idle_expert_is_not_read_and_gets_zero_gradients(executor):
    indices, x, weights, *parameters = layer(9, 8, 4, 8, 2, bias=True)
    for parameter in parameters:
        parameter[[0, 2]] = torch.nan
    with fused_by_us(*BOTH):
        results = step(ours, indices | 1, x, weights, *parameters, seed=x)
    assert all(each.isfinite().all() for each in results) and not any(grad[[0, 2]].any() for grad in results[3:])


@pytest.mark.parametrize("serving", [lambda: fused_by_us(*BOTH), contextlib.nullcontext], ids=["ours", "stock"])
def test_a_dropped_pair_is_not_read(serving):
    indices, x, weights, *parameters = layer(9, 8, 4, 8, 2, bias=True)
    indices[3], x[3], weights[3] = -1, torch.nan, torch.nan
    with serving():
        results = step(ours, indices, x, weights, *parameters, seed=torch.ones_like(x))
    assert all(each.isfinite().all() for each in results) and not results[0][3].any()


def test_a_post_norm_gets_each_rows_expert():
    def post_norm(rows, experts):
        return F.rms_norm(rows, [8], eps=0.1) + experts[:, None]

    arguments = layer(11, 8, 4, 6, 2)
    arguments[0][::3, 0] = 4
    agree(arguments, post_norm=post_norm)


@pytest.mark.parametrize("wanted", [1, 2, 4], ids=["x", "weights", "down"])
def test_only_the_wanted_gradients_are_computed(wanted):
    arguments = layer(5, 8, 3, 4, 2, bias=True)
    leaf = arguments[wanted].requires_grad_()
    with fused_by_us(*FORWARD, "combine_backward"):
        actual = torch.autograd.grad(ours(*arguments).sum(), leaf)
    assert [name for name in tritops.stats() if "gradient" in name] == ["grouped_weight_gradient"] * (wanted == 4)
    assert tritops.stats()["grouped_linear"].served == (4 if wanted == 1 else 2)
    torch.testing.assert_close(actual, torch.autograd.grad(looped(*arguments).sum(), leaf))


def test_autocast_multiplies_in_its_dtype_and_keeps_the_inputs():
    arguments, seen = layer(12, 16, 3, 8, 2, bias=True), []

    def cast(*arguments):
        with torch.autocast(DEVICE, BRAIN):
            return ours(*arguments, activation=lambda rows: seen.append(rows.dtype) or swiglu(rows).float())

    with fused_by_us(*BOTH):
        results = step(cast, *arguments, seed=arguments[1])
    assert seen == [BRAIN]
    assert_right(results, arguments, arguments[1], BRAIN)


@pytest.mark.parametrize(
    "position, change, error, words",
    [
        (0, torch.Tensor.float, TypeError, "int32 or int64"),
        (0, torch.Tensor.flatten, ValueError, "tokens, top k"),
        (1, lambda x: x[1:], ValueError, "indices for 5 tokens"),
        (1, lambda x: x[:, 1:], ValueError, "rows, inputs"),
        (2, lambda x: x[:, 1:], ValueError, "the indices' shape"),
        (2, torch.Tensor.long, TypeError, "floating-point"),
        (3, torch.Tensor.char, TypeError, "floating-point"),
        (4, lambda x: x[1:], ValueError, "experts, outputs, inputs"),
        (5, lambda x: x[:, 1:], ValueError, "experts, outputs"),
    ],
)
def test_arguments_that_do_not_fit(position, change, error, words):
    arguments = layer(5, 8, 3, 4, 2, bias=True)
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=words), fused_by_us():
        ours(*arguments)


# ---- Tracing


def with_symbolic_tokens(mode, x):
    """The tensors of 13 rows have one for each token."""
    first = DimDynamic.DUCK if len(x) == 13 else DimDynamic.STATIC
    return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext([first, *[DimDynamic.STATIC] * (x.ndim - 1)]))


@pytest.mark.parametrize(
    "top_k, options", [(3, {}), (1, {"transposed": True, "post_norm": lambda rows, experts: rows * experts[:, None]})]
)
def test_a_symbolic_trace_of_both_passes_serves_any_number_of_tokens(top_k, options):
    def both(seed, indices, *leaves):
        result = ours(indices, *leaves, **options)
        return [result, *torch.autograd.grad(result, leaves, seed)]

    sizes, mode = (10, 5, 7, top_k, SINGLE, bool(options), True), FakeTensorMode(shape_env=ShapeEnv())
    indices, *tensors = layer(13, *sizes)
    fakes = [with_symbolic_tokens(mode, x) for x in (randn(13, 10), indices, *(x.requires_grad_() for x in tensors))]
    with fused_by_us():
        graph = make_fx(both, tracing_mode="symbolic")(*fakes)
    assert not tritops.stats() and not mode.shape_env.guards
    assert list(mode.shape_env.var_to_range) == [fakes[0].shape[0].node.expr]
    nodes = list(graph.graph.nodes)
    names = [str(node.target) for node in nodes]
    own = [name.split(".")[1] for name in names if name.startswith("tritops.")]
    twice = "combine", "grouped_weight_gradient", "grouped_bias_gradient"
    expected = {"sort_by_expert": 1, "grouped_linear": 4, "combine_backward": 1, **dict.fromkeys(twice, 2)}
    assert collections.Counter(own) == expected
    first, second, *_ = (index for index, name in enumerate(names) if "grouped_linear" in name)
    assert first < names.index("aten.silu.default") < second
    for count in 1, 22:
        arguments = layer(count, *sizes)
        with fused_by_us(*BOTH):
            results = graph(seed := randn(count, 10), *arguments)
        assert_right(results, arguments, seed, SINGLE, **options)


def test_torch_compile_makes_one_graph():
    arguments, compiled = layer(6, 8, 3, 4, 2, bias=True), torch.compile(ours, backend="aot_eager", fullgraph=True)
    with fused_by_us(*BOTH):
        results = step(compiled, *arguments, seed=arguments[1])
    assert_right(results, arguments, arguments[1], SINGLE)


def test_verify_compares_every_op_with_its_fallback():
    arguments, verifier = layer(20, 16, 4, 8, 2, BRAIN, bias=True), Verifier()
    with switch.applied(python_route.observed(setting([]), verifier)):
        step(ours, *arguments, seed=arguments[1])
    assert verifier.checked == 12 and not verifier.unchecked


def test_opcheck():
    indices, *tensors = layer(6, 8, 3, 4, 2, bias=True)
    x, weights, up, _, bias, _ = (each.requires_grad_() for each in tensors)
    check = functools.partial(torch.library.opcheck, test_utils=["test_schema", "test_faketensor"])
    with fused_by_us(*BOTH):
        tokens, places, ends = custom_ops.ops().sort_by_expert(indices, 3)
        rows = randn(12, 8)
        check(ops.sort_by_expert, (indices.T.contiguous().T, 3))
        torch.library.opcheck(ops.grouped_linear, (x, up, bias, ends, tokens, places, False))
        torch.library.opcheck(ops.combine, (rows.clone().requires_grad_(), places, None, SINGLE))
        check(ops.combine_backward, (x.detach(), rows, places, weights.detach()))
        check(ops.grouped_weight_gradient, (rows, x.detach(), ends, tokens, True))
        check(ops.grouped_bias_gradient, (rows, ends))


# ---- Plans and kernels


def test_a_few_plans_serve_every_number_of_tokens():
    counts = range(2000, 6000, 97)
    for calls in zip(*(calls_of(maker(BRAIN), count, 512, 32) for count in counts)):
        op = OPS[calls[0][0].name()]
        signatures = [signature.encode(op, arguments, DEVICE).words for _, *arguments in calls]
        assert assert_as_if_fresh(H100, op, signatures) >= len(counts) - 5, op.name


@pytest.mark.parametrize("vendor", ["amd", "ascend", "cambricon", "enflame", "metax"])
def test_a_vendors_limits_hold(vendor):
    backend = backends.choose(vendor)
    for call in calls_of(maker(HALF), 20_000, 1024, 256, index=torch.int32):
        launches = plan_for(backend, backend.typical, *call).launches
        assert len(launches) == 1 + (call[0] is ops.sort_by_expert.default)
        for launch in launches:
            limits.check(launch, backend.typical)


def test_programs_that_take_turns():
    arguments = layer(70, 40, 5, 20, 2, HALF, bias=True)
    with switch.applied(switch.resolve([], None, "ascend", True, True)):
        results = step(ours, *arguments, seed=arguments[1])
    assert all(tritops.stats()[name].served for name in BOTH)
    assert_right(results, arguments, arguments[1], HALF)


@pytest.mark.parametrize("width, transposed", [(1536, False), (1001, True)])
def test_no_kernel_spills_or_waits_for_each_matrix_instruction(width, transposed, tmp_path):
    plans = [plan_for(NVIDIA, NVIDIA.typical, *x) for x in calls_of(maker(BRAIN), width=width, transposed=transposed)]
    assert all(plan.launches for plan in plans)
    for launch in [launch for plan in plans for launch in plan.launches]:
        code = compile_variant(launch.variant, GPUTarget("cuda", 90, 32), NVIDIA.math).asm
        (binary := tmp_path / "kernel.cubin").write_bytes(code["cubin"])
        assert "STACK:0 " in subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True
        )
        if "product" in launch.variant.name and width % 8 == 0:
            assert 0 < code["sass"].count("WARPGROUP.ARRIVE") < code["sass"].count("HGMMA") and "LDGSTS" in code["sass"]


# ---- Realistic sizes

LAYERS = {
    "qwen3-moe": (4096, 1536, 32, 768, 4, BRAIN, False, False),
    "gpt-oss": (4096, 1536, 16, 1024, 4, BRAIN, True, True),
    "decoding": (1, 2048, 64, 512, 8, BRAIN, False, False),
    "short groups": (200, 1024, 128, 384, 8, HALF, False, False),
    "fp32": (1000, 1024, 8, 512, 2, SINGLE, True, True),
    "unaligned": (1001, 1001, 7, 333, 3, HALF, False, True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_realistic_layer_is_right_and_repeats_bit_for_bit(name):
    arguments, (*_, transposed, _) = layer(*LAYERS[name]), LAYERS[name]
    with fused_by_us(*BOTH):
        first, second = (step(ours, *arguments, seed=arguments[1], transposed=transposed) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_right(first, arguments, arguments[1], arguments[1].dtype, transposed=transposed)


@pytest.mark.gpu
def test_weights_beyond_32_bit_offsets():
    indices, x, weights, up, down = layer(64, 4096, 2, 2048, 2, BRAIN)
    many = [torch.zeros(260, *each.shape[1:], dtype=BRAIN, device=DEVICE) for each in (up, down)]
    many[0][-2:], many[1][-2:] = up, down
    with fused_by_us(*BOTH):
        *results, grad_up, grad_down = step(ours, indices + 258, x, weights, *many, seed=x)
    assert not grad_up[:-2].any()
    assert_right([*results, grad_up[-2:], grad_down[-2:]], [indices, x, weights, up, down], x, BRAIN)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_indices():
    arguments = layer(512, 256, 8, 128, 2, BRAIN, bias=True)
    run, graph = functools.partial(step, ours, *arguments, seed=arguments[1]), torch.cuda.CUDAGraph()
    with fused_by_us(*BOTH):
        run()
        with torch.cuda.graph(graph):
            results = run()
    arguments[0].random_(3)
    graph.replay()
    assert_right(results, arguments, arguments[1], BRAIN)
