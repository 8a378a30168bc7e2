"""The rarer losses over classes, the steps of SyncBatchNorm, and further entry points to products and convolutions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.engines.test_properties import assert_served, float_dtype, views
from tests.ops.test_indexing import below, index_dtype, longs, on_the_host, wide_float
from tests.ops.test_layers import assert_quickly_served, gradient_for, images, interleaved, sides
from tests.ops.test_low_precision import is_served_by_default, unset
from tests.ops.test_statistics import served_as_on_a_gpu
from tests.support import assert_accurate, examples, on, randn, served, tensor

aten = torch.ops.aten
SYNCHRONIZED = """batch_norm_stats batch_norm_gather_stats_with_counts batch_norm_elemt batch_norm_backward_reduce
    batch_norm_backward_elemt""".split()
GPU_ONLY = {*SYNCHRONIZED, "batch_norm_gather_stats", "_conv_depthwise2d", "conv_depthwise3d"}
ELSEWHERE = dict.fromkeys(
    """batch_norm_update_stats _addmm_activation _slow_conv2d_forward _slow_conv2d_backward slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d _int_mm _grouped_mm _weight_int8pack_mm""".split()
    + sorted(GPU_ONLY),
    "ops/test_layer_parts.py",
)
reductions = st.integers(0, 2)


def large_calls(empty):
    image, pixels = empty(8, 21, 128, 128), empty(8, 128, 128, dtype=torch.int64)
    scores, labels = empty(512, 1000, dtype=torch.float32), empty(512, 1000, dtype=torch.int64)
    one, weight = empty(dtype=torch.float32), empty(4096, 4096, dtype=torch.int8)
    speech, losses, alphas = (empty(*shape, dtype=torch.float32) for shape in ((400, 2, 32), (2,), (2, 400, 201)))
    alignment = speech, labels[:2, :100], [400, 300], [100, 50]
    return [
        (aten._ctc_loss.default, *alignment),
        (aten._ctc_loss_backward.default, losses, *alignment, losses, alphas, 0, True),
        (aten._int_mm.default, weight, weight.t()),
        (aten._grouped_mm.default, empty(4096, 512), empty(8, 512, 512), empty(8, dtype=torch.int32)),
        (aten.nll_loss2d_forward.default, image, pixels, None, 1, -100),
        (aten.nll_loss2d_backward.default, empty(), image, pixels, empty(21), 1, -100, empty()),
        (aten.multilabel_margin_loss_forward.default, scores, labels, 1),
        (aten.multilabel_margin_loss_backward.default, one, scores, labels, 1, scores),
    ]


@examples(12)
@given(st.data(), sides(2, 1, 40), reductions, st.booleans())
def test_nll_of_pixels(data, sizes, reduction, weighted):
    x = data.draw(views([3, 4, *sizes], float_dtype))
    target = data.draw(views([3, *sizes], st.just(torch.int64))).copy_(below(4, 3, *sizes))
    rest = target, randn(4, dtype=x.dtype).abs() if weighted else None, reduction, 2
    assert_served(aten.nll_loss2d_forward.default, x, *rest)
    loss, total_weight = aten.nll_loss2d_forward(x, *rest)
    assert_served(aten.nll_loss2d_backward.default, gradient_for(data, loss), x.contiguous(), *rest, total_weight)


@pytest.mark.parametrize("shape", [(3, 37, 20, 20), (2, 21, 31, 33), (2, 40, 31, 33), (700, 50, 1, 1)])
def test_the_gradient_of_pixels_with_many_classes(shape):
    x, target = randn(*shape, dtype=torch.bfloat16), below(shape[1], shape[0], *shape[2:])
    grad, total_weight = randn(*target.shape, dtype=x.dtype), tensor(1, x.dtype)
    assert_served(aten.nll_loss2d_backward.default, grad, x, target, None, 0, 2, total_weight)


def test_the_mean_of_pixels_that_are_all_ignored():
    x, target = randn(1, 2, 2, 2).requires_grad_(), below(1, 1, 2, 2)
    with served("nll_loss2d_forward", "nll_loss2d_backward"):
        (loss := F.nll_loss(x, target, ignore_index=0)).backward()
    assert loss.isnan() and not x.grad.any()


score_shapes = st.sampled_from([[], [5], [1, 1], [3, 1], [4, 7], [3, 2049], [2, 20_001]])


@examples(16)
@given(st.data(), score_shapes, reductions, st.integers(1, 2), st.booleans())
def test_multi_margin_loss(data, shape, reduction, power, weighted):
    x, classes = data.draw(views(shape, wide_float)), shape[-1] if shape else 1
    rest = below(classes, *shape[:-1]), power, 0.7, randn(classes, dtype=x.dtype) if weighted else None, reduction
    assert_served(aten.multi_margin_loss.default, x, *rest)
    assert_served(
        aten.multi_margin_loss_backward.default, gradient_for(data, aten.multi_margin_loss(x, *rest)), x, *rest
    )


@examples(12)
@given(st.data(), score_shapes, reductions)
def test_multilabel_margin_loss(data, shape, reduction):
    """Labels may repeat, and those after a negative one do not count."""
    x = data.draw(views(shape, wide_float))
    target = below(min(shape[-1] if shape else 1, 6) + 1, *shape) - 1
    assert_quickly_served(aten.multilabel_margin_loss_forward.default, x, target, reduction)
    loss, is_target = aten.multilabel_margin_loss_forward(x, target, reduction)
    assert_quickly_served(
        aten.multilabel_margin_loss_backward.default, gradient_for(data, loss), x, target, reduction, is_target
    )


@pytest.mark.parametrize(
    "loss, name",
    [(F.multi_margin_loss, "multi_margin_loss"), (F.multilabel_margin_loss, "multilabel_margin_loss_forward")],
)
def test_hinge_losses_in_half_precision(loss, name):
    x = (below(16, 6, 9) / 4).bfloat16().requires_grad_()
    target, exact = (
        below(9, 6) if loss is F.multi_margin_loss else below(5, 6, 9) - 1,
        x.detach().float().requires_grad_(),
    )
    with served_as_on_a_gpu(name, name.removesuffix("_forward") + "_backward"):
        (result := loss(x, target)).backward()
    (expected := loss(exact, target)).backward()
    torch.testing.assert_close((result, x.grad), (expected.bfloat16(), exact.grad.bfloat16()))


@examples(12)
@given(st.data(), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), min_size=1, max_size=3), st.booleans())
def test_ctc_loss(data, sequences, joined):
    """Few classes make labels repeat, and some sequences have too few steps for theirs."""
    (steps, lengths), blank = map(list, zip((9, 1), *sequences)), data.draw(st.sampled_from([0, 3]))
    x = data.draw(views([9, len(steps), 4], wide_float))
    x.copy_(x.log_softmax(-1))
    labels = below(3, *[sum(lengths)] if joined else [len(steps), 5], dtype=data.draw(index_dtype)) + (blank == 0)
    assert_served(aten._ctc_loss.default, x, labels, steps, lengths, blank)
    with served("_ctc_loss"):
        losses, alphas = aten._ctc_loss(x, labels, steps, lengths, blank)
    rest = x, labels, steps, lengths, losses, alphas, blank, data.draw(st.booleans())
    assert_served(aten._ctc_loss_backward.default, data.draw(views(losses.shape, st.just(x.dtype))), *rest)


def test_ctc_loss_of_more_states_than_a_block():
    scores, labels = randn(80, 1, 140, dtype=torch.float64), below(139, 1, 70) + 1

    def loss_and_gradient(scores):
        loss = F.ctc_loss(scores.requires_grad_().log_softmax(-1), labels, longs(80), longs(70))
        return loss.detach(), *torch.autograd.grad(loss, scores)

    with served("_ctc_loss", "_ctc_loss_backward", real_tiles=True):
        found = loss_and_gradient(scores.clone())
    assert_accurate(found, loss_and_gradient, scores)


@on_the_host
@pytest.mark.parametrize(
    "name, call",
    [
        ("nll_loss2d_forward", lambda: F.nll_loss(randn(1, 2, 1, 1), longs(2).view(1, 1, 1))),
        ("_ctc_loss", lambda: aten._ctc_loss(randn(3, 1, 2), longs(2), [3], [1])),
        ("multi_margin_loss", lambda: F.multi_margin_loss(randn(1, 2), longs(2))),
        ("multilabel_margin_loss_forward", lambda: F.multilabel_margin_loss(randn(2), longs(0, 2))),
    ],
)
def test_a_class_that_does_not_exist_stops_the_kernel(name, call):
    with on([name]), pytest.raises(RuntimeError, match="index out of bounds"):
        call()


def whole_batch(x, grad, weight, bias, *running):
    inputs, running = [each.requires_grad_() for each in (x, weight, bias)], [each.clone() for each in running]
    result = F.batch_norm(x, *running, weight, bias, training=True)
    return [result.detach(), *running, *torch.autograd.grad(result, inputs, grad)]


def in_ranks(x, grad, weight, bias, *running):
    """What `SyncBatchNorm` does, with three ranks whose batches differ in size."""
    xs, grads, running = x.split([1, 2, 4]), grad.split([1, 2, 4]), [each.clone() for each in running]
    means, rstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in xs)))
    counts = tensor([part.numel() // len(weight) for part in xs], weight.dtype)
    saved = torch.batch_norm_gather_stats_with_counts(x, means, rstds, *running, 0.1, 1e-5, counts)
    result = torch.cat([torch.batch_norm_elemt(part, weight, bias, *saved, 1e-5) for part in xs])
    sums = [torch.batch_norm_backward_reduce(*pair, *saved, weight, True, True, True) for pair in zip(grads, xs)]
    *totals, grad_weight, grad_bias = map(sum, zip(*sums))
    grad_x = [torch.batch_norm_backward_elemt(*pair, *saved, weight, *totals, counts.int()) for pair in zip(grads, xs)]
    return [result, *running, torch.cat(grad_x), grad_weight, grad_bias]


@examples(8)
@given(st.data(), st.sampled_from([[3, 5], [8, 3, 4], [20, 21, 21], [2, 2, 3, 2]]), st.booleans())
def test_the_steps_of_sync_batch_norm_make_a_batch_norm(data, shape, channels_last):
    x = data.draw(views([7, *shape], wide_float))
    x, (weight, bias, mean, variance) = interleaved(x) if channels_last else x, randn(4, shape[0], dtype=x.dtype)
    arguments = x, torch.randn_like(x), weight, bias, mean, variance.abs()
    with served(*SYNCHRONIZED):
        results = in_ranks(*arguments)
    assert_accurate(results, whole_batch, *arguments)


def test_gathering_ranks_of_one_size():
    x = randn(3, 4, 5) + 3
    with served("batch_norm_stats", "batch_norm_gather_stats"):
        means, rstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, 0.01) for part in x)))
        saved = torch.batch_norm_gather_stats(x[0], means, rstds, None, None, 0.1, 0.01, 4)
    assert_accurate(saved, lambda x: (x.mean((0, 1)), (x.var((0, 1), correction=0) + 0.01).rsqrt()), x)


@pytest.mark.parametrize("lay_out, shapes", [(torch.clone, [None] * 4), (interleaved, [(3,), (3,), (0,), (0,)])])
def test_which_sums_are_returned_depends_on_the_layout(lay_out, shapes):
    x = lay_out(randn(2, 3, 4, 4))
    with served("batch_norm_backward_reduce"):
        sums = torch.batch_norm_backward_reduce(x, x, randn(3), randn(3), None, False, False, False)
    assert [None if each is None else each.shape for each in sums] == shapes


@examples(6)
@given(st.data(), st.booleans())
def test_updating_running_statistics(data, tracks):
    x = data.draw(images([3, 5], wide_float))
    running = [randn(x.shape[1], dtype=x.dtype) if tracks else None for _ in range(2)]
    assert_quickly_served(aten.batch_norm_update_stats.default, x, *running, 0.3)


@examples(6)
@given(st.data(), sides(4, 1, 20), st.booleans())
def test_compound_products(data, sizes, use_gelu):
    batch, m, n, k = sizes
    addend, a, b = (data.draw(views(shape, st.just(torch.float32))) for shape in ([m, n], [batch, m, k], [batch, k, n]))
    assert_served(aten.addbmm_.default, addend, a, b, beta=0.5, alpha=-2)
    assert_served(aten._addmm_activation.default, addend[0], a[0], b[0], use_gelu=use_gelu)


@examples(6)
@given(st.sampled_from([17, 70, 300]), sides(2, 1, 30))
def test_integer_product(m, eighths):
    n, k = (8 * each for each in eighths)
    a, weight = ((below(256, rows, k) - 128).to(torch.int8) for rows in (m, n))
    assert_served(aten._int_mm.default, a, weight.t())


@examples(8)
@given(
    st.sampled_from([1, 3, 5, 70]),
    st.sampled_from([1, 8, 200]),
    st.integers(1, 9),
    float_dtype.filter(lambda dtype: dtype.itemsize < 8),
)
def test_product_with_an_int8_weight(m, n, vectors, dtype):
    x, weight = randn(m, 32 * vectors, dtype=dtype), (below(256, n, 32 * vectors) - 128).to(torch.int8)
    assert_served(aten._weight_int8pack_mm.default, x, weight, randn(n, dtype=dtype) / 64)


@examples(12)
@given(st.data(), st.sampled_from([(2, 3), (3, 2), (2, 2), (3, 3)]), st.sampled_from([torch.bfloat16, torch.float32]))
def test_grouped_products(data, ranks, dtype):
    lengths = data.draw(st.lists(st.sampled_from([0, 8, 40]), min_size=1, max_size=3).filter(any))
    cut = {(2, 3): 0, (2, 2): 1, (3, 2): 2}.get(ranks)
    m, k, n = (sum(lengths) if side == cut else 8 * size for side, size in enumerate(data.draw(sides(3, 1, 5))))
    a, b = (randn(*[len(lengths)] * (rank - 2), rows, k, dtype=dtype) for rank, rows in zip(ranks, (m, n)))
    ends = None if cut is None else tensor(lengths).cumsum(0).int()
    assert_served(aten._grouped_mm.default, a, data.draw(st.sampled_from([b.mT, b.mT.contiguous()])), ends)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("side, ours", [(128, True), (2048, False)])
def test_large_aligned_products_stay_with_pytorch_by_default(side, ours, dtype):
    x, weights = unset(8, side, dtype=dtype), unset(4, side, side, dtype=dtype).mT
    assert is_served_by_default(aten._grouped_mm.default, x, weights, unset(4, dtype=torch.int32)) is ours
    assert is_served_by_default(aten._addmm_activation.default, x[0], x, weights[0]) is ours


@on_the_host
@pytest.mark.parametrize("ends", [[-1, 8], [5, 4], [4, 9]])
def test_groups_that_do_not_ascend_stop_the_kernel(ends):
    with on(["_grouped_mm"]), pytest.raises(RuntimeError, match="must ascend"):
        aten._grouped_mm(randn(8, 4), randn(2, 4, 4), tensor(ends, torch.int32))


@examples(6)
@given(st.sampled_from([2, 2, 3]), st.data(), st.booleans())
def test_convolutions_without_cudnn(rank, data, has_bias):
    taps, stride, padding, dilation = (data.draw(sides(rank, *span)) for span in ((1, 3), (1, 2), (0, 1), (1, 2)))
    x, weight, bias = randn(2, 3, *[6] * rank), randn(3, 3, *taps), randn(3) if has_bias else None
    layer, extra = (x, weight, taps, bias, stride, padding), [step - 1 for step in stride]
    assert_quickly_served(getattr(aten, f"slow_conv_dilated{rank}d").default, *layer, dilation)
    assert_quickly_served(getattr(aten, f"slow_conv_transpose{rank}d").default, *layer, extra, dilation)
    if rank == 2:
        assert_quickly_served(aten._slow_conv2d_forward.default, *layer)
        grad = torch.randn_like(aten._slow_conv2d_forward(*layer))
        assert_quickly_served(
            aten._slow_conv2d_backward.output_mask, grad, x, weight, taps, stride, padding, [True, True, has_bias]
        )


@pytest.mark.parametrize("name, rank", [("_conv_depthwise2d", 2), ("conv_depthwise3d", 3)])
def test_depthwise_convolutions(name, rank):
    x, weight, bias, window = (
        randn(2, 3, *[7] * rank),
        randn(6, 1, *[3] * rank),
        randn(6),
        ([2] * rank, [1] * rank, [2] * rank),
    )
    with served(name):
        result = getattr(aten, name)(x, weight, [3] * rank, bias, *window)
    assert_accurate(result, getattr(F, f"conv{rank}d"), x, weight, bias, *window, 3)
