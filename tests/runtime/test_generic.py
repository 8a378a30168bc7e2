"""A generic plan is the plan that its planner would make afresh, for every shape that it accepts."""

import contextlib
import dataclasses
import functools
import math
import operator
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from torch.nn import functional as F

import tritops
from tests.support import BACKEND, DEVICE, examples, on, randn, served
from tritops import backends
from tritops.dispatch import routes
from tritops.harness.cases.from_schema import Case
from tritops.harness.cases.recipe import recipe_for
from tritops.runtime import counters
from tritops.runtime.compilation.siblings import resized
from tritops.runtime.execution.platform import Interpreter
from tritops.runtime.planning import families, generic, signature, sizes
from tritops.runtime.planning.builder import number, ratio
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.plan import Integer, Plan
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS, step

NVIDIA = backends.choose("nvidia")
aten = torch.ops.aten


def target_for(backend, everything=True):
    return Target(Interpreter(dataclasses.replace(backend, describe=lambda _: backend.typical)), everything)


H100 = target_for(NVIDIA)

# ---- Sizes

BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
BINARY += [sizes.gcd, sizes.least, sizes.greatest, lambda a, b: a << b % 70, lambda a, b: abs(a) + b.bit_length()]
BINARY += [lambda a, b: a if a == b else -b, lambda a, b: a + (a <= b) + (b > 2.5) + (a >= -1e30) + bool(b)]
ESCAPES = [int, float, hash, str, round, math.isqrt, math.log2, "{:d}".format, lambda a: a / 2, lambda a: a**2]
ESCAPES += [lambda a: len(range(a)), lambda a: [0, 1, 2, 3, 4, 5, 6][a], lambda a: a in {5}, lambda a: a * 0.5]
ESCAPES += [lambda a: a & 1, lambda a: a >> 1, lambda a: math.gcd(a, 10), lambda a: len([0] * a), lambda a: 2**a]
ESCAPES += [lambda a: a == np.int64(5), lambda a: np.int64(2) * a + 0.5, lambda a: np.arange(a)]
integers = st.one_of(st.integers(-3, 9), st.integers(-(2**33), 2**33), st.integers(-(2**63), 2**63 - 1))


def returning(function):
    return lambda words: Plan(0, results=[Integer(function(*words))])


@examples(300)
@given(st.lists(st.sampled_from(BINARY), min_size=1, max_size=4), st.lists(st.tuples(integers, integers), min_size=2))
def test_a_trace_computes_what_python_does_wherever_its_guards_hold(operations, pairs):
    def function(a, b):
        for operation in operations:
            a, b = b, operation(a, b)
        return b

    try:
        traced = generic.trace(returning(function), pairs[0], [0, 1])
    except ArithmeticError:
        reject()
    for pair in pairs:
        if (found := generic.match(traced, pair)).accepted:
            assert traced.instantiate(found.registers).results == [Integer(function(*pair))]


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_size_that_escapes_pins_the_plan_or_raises(escape):
    with contextlib.suppress(TypeError):
        traced = generic.trace(lambda words: (escape(words[0] + 1), Plan(0))[1], [4], [0])
        assert [size for size in range(7) if generic.match(traced, [size]).accepted] == [4]


def test_a_size_that_outlives_its_trace_is_its_value():
    kept = []
    first = generic.trace(returning(lambda a: kept.append(a * 2) or a), [4], [0])
    second = generic.trace(returning(lambda a: a + kept[0]), [5], [0])
    assert kept[0] + 1 == 9 and len(first.instructions) == 3
    assert second.instantiate(generic.match(second, [7]).registers).results == [Integer(15)]


@step("arithmetic(Tensor x, int a, int b) -> (int, int, int, int, int, int, int, int, int, int, int, int, int)")
def arithmetic(plan, x, a, b):
    floats = ratio(a, b, torch.float32), ratio(a, b, torch.float64), number(a, torch.float32)
    results = [a + b, a - b, a // b, a % b, sizes.gcd(a, b), sizes.least(a, b), sizes.greatest(a, b), a.bit_length()]
    return [*results, a % 2**31 * (b % 2**31) * 8 % 1001, a % 9 << b % 59, *(x.slots[2] for x in floats)]


def test_both_executors_compute_as_python_does(executor):
    platform, x = backends.connect(backends.choose(BACKEND)), torch.empty(1, device=DEVICE)
    restore = routes.route_for(platform)(Target(platform), arithmetic)
    large = st.integers(-(2**62) + 1, 2**62 - 1)

    @examples(300)
    @given(st.integers(-99, 99) | large, (st.integers(-99, 99) | large).filter(bool))
    def agree(a, b):
        assert list(torch.ops.tritops_steps.arithmetic(x, a, b)) == arithmetic.planner(None, x, a, b)

    try:
        for a, b in (1, 2), (3, 4):
            torch.ops.tritops_steps.arithmetic(x, a, b)
        agree()
    finally:
        restore()
    assert counters.overhead().plans < 150  # Those whose product overflows.


# ---- Every planner

TABULATED = "upsample", "avg_pool"  # They compute a table of weights along each axis, which takes time and memory.
lengths = st.one_of(st.integers(0, 9), st.integers(10, 3000), st.integers(1, 99).map(lambda n: 64 * n))
huge = st.one_of(st.integers(2**15, 2**21), st.integers(2**31 - 2**25, 2**31 + 9), st.integers(2**32, 2**34))


@functools.cache
def example_call(name):
    recipe = recipe_for(name)
    case = Case(name, recipe.dtypes[0], recipe.shapes.checked[:2][-1])
    args, kwargs = case.arguments("cpu")
    arguments = [*args, *(kwargs[argument.name] for argument in case.op.schema.arguments[len(args) :])]
    return case.op, signature.encode(case.op, arguments, "cpu").words, sorted({size for size in case.shape if size})


def assert_as_if_fresh(target, op, signatures):
    """Returns how many of them a generic plan served."""
    known, planned = Families(target), counters.overhead().plans
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tritops.TritopsWarning)  # Some are calls that PyTorch would never make.
        for words in signatures:
            assert known.find(op, words).plan.map(int) == target.plan(op, words).map(int)
    sizes_met = [words[position] for words in signatures for position in signature.size_positions(op, words)]
    may_overflow = max(sizes_met, default=0) > 2**30
    assert may_overflow or not any(family.failures for family in known._families.values())
    return len(signatures) - (counters.overhead().plans - planned)


# A foreach or in-place form has the planner of the plain op, or one that all the foreach ops share.
PLANNERS = [name for name in tritops.list_ops() if name[:-1] not in tritops.list_ops() and "_foreach_" not in name]
PLANNERS += [
    "_foreach_add_",
    "_foreach_norm",
    "_foreach_copy_",
    "_foreach_lerp",
    "_amp_foreach_non_finite_check_and_unscale_",
]


@pytest.mark.parametrize("name", PLANNERS)
def test_every_op_as_one_size_changes(name, request):
    op, words, extents = example_call(name)
    positions = signature.size_positions(op, words)
    new_sizes = lengths if any(word in name for word in TABULATED) else lengths | huge
    targets = [H100, target_for(NVIDIA, everything=False), target_for(backends.choose("cambricon"))]

    @examples(3)
    @given(st.sampled_from(targets), st.sampled_from(extents), st.lists(new_sizes, min_size=5, max_size=8), st.data())
    def agree(target, old, news, data):
        signatures = [resized(op, words, old, new + step, positions) for new in news for step in (0, 64)]
        if positions and not any(word in name for word in TABULATED):  # One word by itself, which is mostly an error.
            wrong, position = list(signatures[-1]), data.draw(st.sampled_from(positions))
            signatures += [[*wrong[:position], size, *wrong[position + 1 :]] for size in (0, 1, wrong[position] + 1)]
        assert_as_if_fresh(target, op, signatures)

    agree()


@pytest.mark.parametrize("name", ["add.Tensor", "sum.dim_IntList", "_softmax", "cumsum", "cat", "argmax", "clone"])
def test_any_shapes_and_strides(name):
    op, served = OPS[f"aten::{name}"], []

    def call(dtype, shape, order, gap, dim):
        x = torch.empty_permuted([*shape[:-1], shape[-1] + gap], order, dtype=dtype, device="meta")
        words = [signature.TENSOR | signature.CODES[dtype] << 8 | 1 << 16 | 3 << 24, *shape, *x.stride()]
        flags, along = signature.encode(OPS["aten::neg"], [torch.empty(1)], "cpu").words[:2], [signature.INTEGER, dim]
        no, none = [signature.INTEGER, 0], [signature.NONE]
        rest = {
            "add.Tensor": [*words, *signature.encode(op, [torch.empty(1), 1, 1], "cpu").words[-1:]],
            "sum.dim_IntList": [signature.LIST | 1 << 8, *along, *no, *none],
            "cumsum": along + none,
            "cat": words + along,
            "clone": no,
        }.get(name, along + no)
        return [*flags, *[signature.LIST | 2 << 8] * (name == "cat"), *words, *rest]

    @examples(15)
    @given(
        st.sampled_from([torch.bfloat16, torch.float32]),
        st.permutations(range(3)),
        st.integers(0, 1),
        st.integers(-4, 3),
        st.lists(st.tuples(lengths | huge, lengths, lengths), min_size=10, max_size=15),
    )
    def agree(dtype, order, gap, dim, shapes):
        shapes = [(a + step, b, c) for a, b, c in shapes for step in (0, 16, 32)]
        served.append(assert_as_if_fresh(H100, op, [call(dtype, shape, order, gap, dim) for shape in shapes]))

    agree()
    assert sum(served) > 10 * len(served)


def test_a_planner_that_tells_a_size_from_an_int_gets_no_generic_plan():
    op = dataclasses.replace(arithmetic, planner=lambda plan, x, a, b: [a + (type(a) is int)] * 13)
    known = Families(H100)
    for a in range(9):
        found = known.find(op, signature.encode(op, [torch.empty(1), a, 1], "cpu").words)
        assert found.plan.results[0] == Integer(a + 1) and found.family is None


def test_a_pinned_size_is_soon_traced_no_more(monkeypatch):
    runs = []
    op = dataclasses.replace(arithmetic, planner=lambda plan, x, a, b: [runs.append(a) or int(a)] * 13)
    known = Families(H100)
    for a in range(200):
        assert known.find(op, signature.encode(op, [torch.empty(1), a, 1], "cpu").words).plan.results[0] == Integer(a)
    assert len(runs) <= 200 + generic.MAX_BRANCHES + 1


def test_families_are_bounded(monkeypatch):
    monkeypatch.setattr(families, "CACHE_WORDS", 5000)
    known, op = Families(H100), OPS["aten::_foreach_neg"]
    for count in range(1, 60):
        for size in 2, 3:
            assert known.find(op, signature.encode(op, [[torch.empty(size)] * count], "cpu").words).plan.served
    assert len(known._families) < 10


# ---- Through the executors

OVER_LENGTHS = {
    "add": lambda n: (aten.add.Tensor, torch.empty(n, 77), torch.empty(77)),
    "gelu": lambda n: (aten.gelu.default, torch.empty(50 * n)),
    "layer norm": lambda n: (aten.native_layer_norm.default, torch.empty(2, n, 768), [768], None, None, 1e-5),
    "softmax": lambda n: (aten._softmax.default, torch.empty(8, n), 1, False),
    "sum": lambda n: (aten.sum.dim_IntList, torch.empty(n, 768), [0], False, None),
    "cat": lambda n: (aten.cat.default, [torch.empty(2, 4, n, 64), torch.empty(2, 4, 1, 64)], 2),
    "arange": lambda n: (aten.arange.default, n, None, None, torch.device("cpu"), None),
    "index_select": lambda n: (aten.index_select.default, torch.empty(99, 64), 0, torch.empty(n, dtype=torch.long)),
    "list": lambda n: (aten._foreach_norm.Scalar, [torch.empty(9 * n), torch.empty(3000 - n)], 2, None),
    "hand-back": lambda n: (aten.mm.default, torch.empty(n, 8), torch.empty(9, n)),
}


@pytest.mark.parametrize("name", OVER_LENGTHS)
def test_2000_lengths_are_planned_at_most_a_dozen_times(name):
    known = Families(H100)
    for length in range(1, 2001):
        overload, *arguments = OVER_LENGTHS[name](length)
        op = OPS[overload.name()]
        arguments += [argument.default_value for argument in op.schema.arguments[len(arguments) :]]
        assert known.find(op, signature.encode(op, arguments, "cpu").words).plan.served == (name != "hand-back")
    assert counters.overhead().plans <= 12


def test_new_lengths_give_pytorchs_answers_without_planning(executor):
    def program(n):
        x, w = randn(n, 6), randn(6)
        loss = F.mse_loss(y := F.layer_norm(x, [6], w.requires_grad_()), x * torch.arange(n, device=DEVICE)[:, None])
        pieces = [x[: n // 2].flatten(), torch.zeros(700 * n, device=DEVICE) + 1, w.detach()]
        return y, torch.cat([x, x.softmax(0)]), x.var(0), torch._foreach_norm(pieces), torch.autograd.grad(loss, w)

    def seeded(n):
        torch.manual_seed(n)
        return program(n)

    names = "native_layer_norm", "mse_loss_backward", "arange", "cat", "_softmax", "var", "_foreach_norm"
    with served(*names):
        for n in 14, 16, 17:
            seeded(n)
    for n in 15, 18, 19, 21, 21, 21:
        with served(*names):
            results = seeded(n)
            assert counters.overhead().plans == 0
        torch.testing.assert_close(results, seeded(n))


def test_a_generic_plan_leaves_an_error_to_pytorch(executor):
    with on(["add"]):
        for n in 2, 3, 4:
            assert (torch.ones(n, device=DEVICE) + torch.ones(n, device=DEVICE)).tolist() == [2] * n
        for n in 5, 6, 7:
            with pytest.raises(RuntimeError, match=rf"tensor a \({n}\) must match the size of tensor b \({n + 1}\)"):
                torch.ones(n, device=DEVICE) + torch.ones(n + 1, device=DEVICE)
        assert (torch.ones(8, device=DEVICE) + torch.ones(1, device=DEVICE)).tolist() == [2] * 8
