"""The ops of inference engines beside the PyTorch ops that they replace, at a decoding step's size and a prefill's."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from tritops import fused
from tritops.harness.benchmarks.timing import Bench, Work, accelerator
from tritops.ops.fused.rotary import rotate_half
from tritops.reports.results import Row

FEW, MANY = 16, 4096  # Tokens.
STREAMED = 32768  # Tokens whose rows outgrow the L2 cache, so that the bandwidth floor holds.
WIDTH, VOCABULARY, GROUP, FP8 = 4096, 151936, 128, torch.float8_e4m3fn
# The width, inner width, experts and top k.
MIXTURES = {"qwen3-30b": (2048, 768, 128, 8), "mixtral": (4096, 14336, 8, 2)}


def _randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=accelerator(), dtype=dtype)


def _row(bench: Bench, name: str, tokens: int, stock: Work, ours: Work, moved: int) -> Row:
    """A small call takes the host's time, and has no floor."""
    return bench.compare(f"{name}, {tokens} tokens", stock, ours, moved if tokens > FEW else None, rounds=3)


def _swiglu(rows: Tensor) -> Tensor:
    gate, value = rows.chunk(2, -1)
    return functional.silu(gate) * value


def _through_grouped_mm(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    groups, pairs = ids.flatten().sort()
    ends = torch.searchsorted(groups, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    rows = torch._grouped_mm(_swiglu(torch._grouped_mm(x[pairs // ids.shape[1]], w1.mT, ends)), w2.mT, ends)
    by_pair = torch.empty_like(rows).index_copy_(0, pairs, rows).unflatten(0, ids.shape)
    return torch.bmm(weights[:, None].to(x.dtype), by_pair)[:, 0]


def _experts(bench: Bench, name: str, tokens: int) -> Iterator[Row]:
    """The layer in fp8 has the same baseline in bf16. The floor is that of reading the chosen experts' weights."""
    width, inner, experts, top_k = MIXTURES[name]
    x, matrices = _randn(tokens, width), [_randn(experts, 2 * inner, width), _randn(experts, width, inner)]
    weights, ids = _randn(tokens, experts, dtype=torch.float32).softmax(1).topk(top_k)
    w1, w2 = (w.div_(w.shape[2] ** 0.5) for w in matrices)
    moved = (w1[0].nbytes + w2[0].nbytes) * len(ids.unique()) if tokens == FEW else 0
    stock, label = functools.partial(_through_grouped_mm, x, w1, w2, weights, ids), f"{name}, {tokens} tokens"
    ours = functools.partial(fused.fused_experts, x, w1, w2, weights, ids)
    yield bench.compare(f"fused_experts {label}", stock, ours, moved, rounds=3)
    scales = [torch.ones(experts, w.shape[1] // GROUP, w.shape[2] // GROUP, device=x.device) for w in matrices]
    ours = functools.partial(fused.fused_experts, x, w1.to(FP8), w2.to(FP8), weights, ids, use_fp8_w8a8=True)
    ours = functools.partial(ours, w1_scale=scales[0], w2_scale=scales[1], block_shape=[GROUP, GROUP])
    yield bench.compare(f"fused_experts in fp8 {label}", stock, ours, moved // 2, rounds=3)


def _routing(bench: Bench, tokens: int, experts: int = 256, top_k: int = 8) -> Iterator[Row]:
    row = functools.partial(_row, bench, tokens=tokens)
    logits, bias = _randn(tokens, experts, dtype=torch.float32), _randn(experts, dtype=torch.float32)
    weights, ids = logits.topk(top_k)
    ids, sources = ids.int(), ids.int()

    def in_groups() -> tuple[Tensor, Tensor]:
        keys = ((scores := logits.sigmoid()) + bias).view(tokens, 8, -1)
        dropped = keys.topk(2).values.sum(2).topk(4, largest=False).indices
        chosen = keys.scatter(1, dropped[..., None].expand(-1, -1, keys.shape[2]), -torch.inf).flatten(1).topk(top_k)
        return functional.normalize(scores.gather(1, chosen.indices), p=1), chosen.indices

    ours: Work = functools.partial(fused.topk_softmax, weights, ids, sources, logits)
    moved = logits.nbytes + 3 * ids.nbytes
    yield row("topk_softmax", stock=lambda: logits.softmax(1).topk(top_k), ours=ours, moved=moved)
    ours = functools.partial(fused.grouped_topk, logits, 8, 4, top_k, True, 1.0, bias, 1)
    yield row("grouped_topk", stock=in_groups, ours=ours, moved=moved - ids.nbytes)
    ours = functools.partial(fused.moe_align_block_size, ids, 64, experts)
    yield row("moe_align_block_size against a sort", stock=ids.flatten().sort, ours=ours, moved=2 * ids.nbytes)
    rows, total = _randn(tokens, top_k, WIDTH // 2), _randn(tokens, WIDTH // 2)
    ours = functools.partial(fused.moe_sum, rows, total)
    yield row("moe_sum", stock=lambda: torch.sum(rows, 1, out=total), ours=ours, moved=rows.nbytes + total.nbytes)


def _quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scales).to(FP8), scales


def _rows(bench: Bench, tokens: int) -> Iterator[Row]:
    x, residual, weight = _randn(tokens, WIDTH), _randn(tokens, WIDTH), _randn(WIDTH)
    both, table = _randn(tokens, 2 * WIDTH), _randn(MANY, 64)
    heads, positions = x.view(tokens, -1, 128), torch.arange(tokens, device=x.device) % MANY

    def rotate() -> Tensor:
        angles = table[positions, None].repeat(1, 1, 2)
        return heads * angles + rotate_half(heads) * angles

    # Each has the bytes that it moves for an element of `x`.
    sides: dict[str, tuple[Work, Work, int]] = {
        "apply_rotary_pos_emb": (
            rotate,
            functools.partial(fused.apply_rotary_pos_emb, heads[:, :24], heads[:, 24:], table, table, positions),
            4,
        ),
        "act_and_mul": (lambda: _swiglu(both), lambda: fused.act_and_mul(both), 6),
        "scaled_fp8_quant by token": (
            lambda: _quantize(x, WIDTH),
            lambda: fused.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
            3,
        ),
        "per_token_group_quant_fp8": (
            lambda: _quantize(x, GROUP),
            lambda: fused.per_token_group_quant_fp8(x, GROUP),
            3,
        ),
        "silu_and_mul_per_block_quant": (
            lambda: _quantize(_swiglu(both), GROUP),
            lambda: fused.silu_and_mul_per_block_quant(both, GROUP, FP8),
            5,
        ),
        "rms_norm_dynamic_per_token_quant": (
            lambda: _quantize(functional.rms_norm(residual.add_(x), [WIDTH], weight, 1e-6), WIDTH),
            lambda: fused.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FP8, None, residual),
            7,
        ),
    }
    for name, (stock, ours, each) in sides.items():
        yield _row(bench, name, tokens, stock, ours, each * x.numel())


def _sampling(bench: Bench, tokens: int) -> Iterator[Row]:
    logits = _randn(tokens, VOCABULARY, dtype=torch.float32) * 3
    k, p, seen = logits.new_full([tokens], 50, dtype=torch.int32), logits.new_full([tokens], 0.9), logits > 6
    penalties = torch.ones_like(p)  # So that the logits stay as they are from call to call.

    def penalize() -> Tensor:
        factors = penalties[:, None].where(seen | seen, 1)
        return logits.mul_(torch.where(logits > 0, 1 / factors, factors))

    def sample() -> Tensor:
        ordered, order = logits.sort(descending=True)
        chances = ordered.masked_fill_(ordered < ordered.gather(1, k.long()[:, None] - 1), -torch.inf).softmax(1)
        chances.masked_fill_(chances.cumsum(1) - chances >= p[:, None], 0)
        return order.gather(1, (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True))

    ours: Work = functools.partial(fused.apply_repetition_penalties, logits, seen, seen.clone(), penalties)
    yield _row(bench, "apply_repetition_penalties", tokens, penalize, ours, 10 * logits.numel())
    ours = functools.partial(fused.top_k_top_p_sampling_from_logits, logits, k, p)
    yield _row(bench, "top_k_top_p_sampling_from_logits", tokens, sample, ours, logits.nbytes)


def layers(bench: Bench) -> Iterator[Row]:
    for tokens in FEW, MANY, STREAMED:
        yield from _routing(bench, tokens)
        yield from _rows(bench, tokens)
    for tokens in 1, 64, 256:
        yield from _sampling(bench, tokens)
    for name in MIXTURES:
        for tokens in FEW, MANY:
            yield from _experts(bench, name, tokens)
