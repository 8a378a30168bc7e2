"""Faults planted in each engine's kernels, which the ordinary check must catch on the ordinary cases."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import triton.language as tl

from tests.fusion.comparing import assert_fuses
from tests.fusion.test_fuse import rms_norm
from tests.ops import (
    test_decode_attention,
    test_experts,
    test_fused_attention,
    test_low_precision,
    test_matvec,
    test_muon_ops,
    test_paged_cache,
    test_varlen_attention,
)
from tests.serving import test_rotary, test_routing, test_sampling
from tests.support import ON_GPU, randn, setting
from tritops import backends, engines
from tritops.harness.conformance import checks, oracle
from tritops.harness.conformance.agreement import tensors_in
from tritops.runtime.dtypes import FLOAT8S, HALVES
from tritops.runtime.execution import interpreter
from tritops.runtime.triton_private import stock_interpreter as stock

pytestmark = pytest.mark.skipif(ON_GPU, reason="the faults are planted in the interpreter")
Builder = type(stock.interpreter_builder)


def changed(handle, change):
    return interpreter._handle(change(interpreter._values(handle)), handle.dtype.scalar)


def writing(change):
    """Patches for the interpreter, under which what a kernel stores or adds atomically passes through `change`."""
    store, atomic = Builder.create_masked_store, Builder.create_atomic_rmw
    return {
        (Builder, "create_masked_store"): lambda self, to, x, *rest: store(self, to, change(x), *rest),
        (Builder, "create_atomic_rmw"): lambda self, how, to, x, *rest: atomic(self, how, to, change(x), *rest),
    }


def zeros(patches):
    return writing(lambda x: changed(x, np.zeros_like))


def wrong_scale(patches):
    """By one part in ten thousand, in fp32."""
    return writing(lambda x: changed(x, lambda values: values * 1.0001) if x.dtype.scalar.is_floating() else x)


def ones(_):
    return writing(lambda x: changed(x, np.ones_like))


def dropped_tail(patches):
    """Where a tile of numbers reaches past the end, its last element is not read."""

    def load(self, pointers, mask, *rest, original=Builder.create_masked_load):
        kept = np.broadcast_to(mask.data, pointers.data.shape).copy()
        if pointers.get_element_ty().is_floating() and kept.any() and not kept.all():
            kept.flat[np.flatnonzero(kept)[-1]] = False
        return original(self, pointers, stock.TensorHandle(kept, mask.dtype), *rest)

    return {(Builder, "create_masked_load"): load}


def half_accumulator(patches):
    """Each partial sum is rounded to bf16."""

    def rounded(handle):
        if handle.dtype.scalar != tl.float32:
            return handle
        return interpreter._handle(interpreter._values(interpreter._handle(handle.data, tl.bfloat16)), tl.float32)

    def add(left, right, **named):
        total = patches[tl.tensor, "__add__"](left, right, **named)
        return tl.tensor(rounded(total.handle), total.type)

    def add_atomically(self, how, to, x, mask, *rest, original=Builder.create_atomic_rmw):
        before = original(self, how, to, x, mask, *rest)
        totals = stock._interpreter.load(to.data, mask.data, np.zeros_like(x.data), x.data.dtype)
        stock._interpreter.store(to.data, rounded(stock.TensorHandle(totals, x.dtype.scalar)).data, mask.data)
        return before

    return {
        (tl.tensor, "__add__"): add,
        (Builder, "create_dot"): lambda *arguments: rounded(patches[Builder, "create_dot"](*arguments)),
        (Builder, "create_atomic_rmw"): add_atomically,
        (stock.ReduceOps, "sum"): lambda self, tile: interpreter._reduce(self, [tile]),
        (stock.ScanOps, "cumsum"): lambda self, tile: interpreter._scan(self, [tile]),
    }


MOVES, COMPUTES = (zeros, dropped_tail, wrong_scale), (zeros, dropped_tail, wrong_scale, half_accumulator)
# For each engine, an op that runs on it and the faults that have a meaning there.
PLANTED = [
    ("concatenation", "cat", MOVES),
    ("flash_forward", "scaled_dot_product_attention", COMPUTES),
    ("flash_backward", "scaled_dot_product_attention", COMPUTES),
    ("compaction", "masked_select", MOVES),
    ("implicit_gemm", "convolution", COMPUTES),
    ("gather", "gather", MOVES),
    ("matmul", "mm", COMPUTES),
    ("list_norms", "_foreach_norm", COMPUTES),
    ("membership", "isin", (zeros, dropped_tail)),
    ("multi_tensor", "_foreach_mul", MOVES),
    ("multi_tensor", "_foreach_norm", COMPUTES),
    ("scaled_matmul", "_scaled_mm", (zeros, dropped_tail, half_accumulator)),
    ("nll", "nll_loss_forward", COMPUTES),
    ("distribution", "native_dropout", MOVES),
    ("distribution", "poisson", (zeros,)),
    ("deterministic_scatter", "index_put", COMPUTES),
    ("pointwise", "exp", MOVES),
    ("rearrange", "flip", MOVES),
    ("reduce", "sum", COMPUTES),
    ("resample", "avg_pool2d", COMPUTES),
    ("row_kernels", "_softmax", MOVES),
    ("row_kernels", "_softmax_backward_data", (half_accumulator,)),
    ("row_kernels", "native_layer_norm", COMPUTES),
    ("permutation", "randperm", (zeros,)),
    ("sampling", "multinomial", (ones,)),  # Zeros would trip the kernel's own assertion.
    ("scan", "cumsum", COMPUTES),
    ("scatter", "index_add", COMPUTES),
    ("segmented_sum", "embedding_dense_backward", COMPUTES),
    ("sorting", "sort", MOVES),
    ("max_pool", "max_pool2d_with_indices", MOVES),
    ("max_pool_backward", "max_pool2d_with_indices_backward", COMPUTES),
    ("unpool", "max_unpool2d", MOVES),
    ("padding", "constant_pad_nd", MOVES),
    ("arange", "arange", (zeros, wrong_scale)),
    ("remap", "reflection_pad2d", MOVES),
    ("remap", "col2im", MOVES),
    ("sequences", "linspace", (zeros, wrong_scale)),
    ("sequences", "tril_indices", (zeros,)),
    ("grid_sample", "grid_sampler_2d", MOVES),
    ("grid_sample", "grid_sampler_2d_backward", MOVES),
    ("bags", "_embedding_bag", COMPUTES),
    ("bags", "_embedding_bag_per_sample_weights_backward", MOVES),
    ("jagged", "_jagged_to_padded_dense_forward", MOVES),
    ("jagged", "_padded_dense_to_jagged_forward", MOVES),
    ("histogram", "histc", (zeros, dropped_tail)),
    ("search", "bucketize", (zeros, dropped_tail)),
    ("pixel_nll", "nll_loss2d_forward", MOVES),
    ("pixel_nll", "nll_loss2d_backward", MOVES),
    ("label_margins", "multilabel_margin_loss_forward", MOVES),
    ("label_margins", "multilabel_margin_loss_backward", (zeros, dropped_tail)),
    ("ctc", "_ctc_loss", MOVES),
    ("ctc", "_ctc_loss_backward", MOVES),
]
# In bf16 the CPU's own accumulator is no wider, or a tree of positive terms loses less than the result's last place.
ONLY_IN_FP32 = (
    "index_add",
    "index_put",
    "embedding_dense_backward",
    "max_pool2d_with_indices_backward",
    "_foreach_norm",
    "nll_loss_forward",
)
# The places of two operands of the same shape.
SWAPPED = [
    ("flash_forward", "scaled_dot_product_attention", 0, 1),
    ("implicit_gemm", "convolution_backward", 0, 1),
    ("matmul", "mm", 0, 1),
    ("multi_tensor", "_foreach_sub", 0, 1),
    ("pointwise", "atan2", 0, 1),
    ("reduce", "binary_cross_entropy", 0, 1),
    ("row_kernels", "_softmax_backward_data", 0, 1),
    ("scatter", "scatter_add", 0, 3),
]


class Caught(Exception):
    pass


def first_failure(name, chosen):
    """The dtypes of the first case whose values are found wrong."""

    def check(overload, arguments):
        try:
            return oracle.check(chosen, overload, arguments)
        except AssertionError as error:
            assert "we raise" not in str(error) and "planning failed" not in str(error)
            raise Caught({x.dtype for x in tensors_in(arguments)}) from error

    judge = oracle.Oracle([name], check)
    try:
        checks.check_cases(name, "cpu", judge, full=False)
    except Caught as caught:
        return caught.args[0]
    pytest.fail(f"not caught: {dict(judge.outcomes)} {judge.failures}")


def engine_of(variant):
    return variant.body.fn.__module__.rpartition(".")[2]


def plant(engine, fault, monkeypatch):
    usual, run = interpreter._patches(), interpreter.run
    faulty = [(*key, value) for key, value in fault({(owner, key): value for owner, key, value in usual}).items()]

    def run_with_fault(variant, *launch):
        with monkeypatch.context() as patch:
            patch.setattr(interpreter, "_patches", lambda: usual + faulty * (engine_of(variant) == engine))
            run(variant, *launch)

    monkeypatch.setattr(interpreter, "run", run_with_fault)


@pytest.mark.parametrize("engine, name, fault", [(*row[:2], fault) for row in PLANTED for fault in row[2]])
def test_a_fault_in_a_kernel_is_caught(engine, name, fault, monkeypatch):
    plant(engine, fault, monkeypatch)
    dtypes = first_failure(name, setting(name))
    assert fault is not half_accumulator or dtypes & (HALVES | FLOAT8S) or name in ONLY_IN_FP32, "it shows only in fp32"


def check_a_norm():
    assert_fuses(rms_norm, randn(3, 5, 24), randn(24))


def check_experts():
    test_experts.agree(test_experts.layer(9, 8, 3, 4, 2, bias=True))


def check_symmetric_products():
    test_muon_ops.check_products(test_muon_ops.whole_numbers(2, 37, 19))


def check_a_masked_attention():
    test_fused_attention.test_masks_that_hide_whole_tiles_and_whole_rows("window")


# The engines that no op's ordinary cases reach, with the check that their own tests make.
PLANTED_IN_LAYERS = [
    ("kernel", check_a_norm, MOVES),
    ("grouped", check_experts, MOVES),
    ("int4", test_low_precision.check_an_int4_product, (zeros, dropped_tail, half_accumulator)),
    ("grouping", check_experts, (zeros,)),
    ("combination", check_experts, MOVES),
    ("routers", test_routing.check_topk_softmax, MOVES),
    ("padded_grouping", test_routing.check_blocks, (zeros,)),
    ("counting", lambda: test_routing.check_blocks(tokens=1100), (zeros,)),
    ("rotation", test_rotary.check_rotary, MOVES),
    ("nucleus", test_sampling.check_masks, MOVES),
    ("decode", test_decode_attention.test_a_group_that_takes_several_programs, (zeros, dropped_tail)),
    ("cache_write", test_paged_cache.check_a_write, MOVES),
    ("varlen_forward", test_varlen_attention.check_a_batch, COMPUTES),
    ("varlen_backward", test_varlen_attention.check_a_batchs_gradients, COMPUTES),
    ("matvec", test_matvec.check_a_long_sum, (zeros, dropped_tail, half_accumulator)),
    ("symmetric", check_symmetric_products, (zeros, dropped_tail)),
    ("survey", check_a_masked_attention, (ones,)),
]


@pytest.mark.parametrize("engine, check, fault", [(*row[:2], fault) for row in PLANTED_IN_LAYERS for fault in row[2]])
def test_a_fault_in_a_fused_layer_is_caught(engine, check, fault, monkeypatch):
    check()
    plant(engine, fault, monkeypatch)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("engine, name, first, second", SWAPPED)
def test_swapped_operands_are_caught(engine, name, first, second, launches):
    def swapping(generic, plan, *arguments):
        arguments = list(arguments)
        arguments[first], arguments[second] = arguments[second], arguments[first]
        return generic(plan, *arguments)

    usual = setting(name)
    backend = dataclasses.replace(usual.target.platform.backend, specialised={name: [swapping]})
    target = dataclasses.replace(usual.target, platform=backends.connect(backend, False))
    first_failure(name, dataclasses.replace(usual, target=target))
    assert engine in {engine_of(launch.variant) for launch in launches}


def test_every_engine_has_faults():
    planted = {row[0] for row in PLANTED + PLANTED_IN_LAYERS}
    files = Path(engines.__file__).parent.rglob("*.py")
    assert {file.stem for file in files if "\n@kernel" in file.read_text()} == planted
