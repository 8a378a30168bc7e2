"""Whole training steps, and decoding, on stock models with random weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from tritops.harness.benchmarks.timing import Bench, Context, Work, accelerator, device_times, wall
from tritops.reports.results import Row


@dataclass(frozen=True)
class Workload:
    build: Callable[[float], nn.Module]  # From a dropout probability.
    batch: Callable[[], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor] = lambda model, tokens: model(input_ids=tokens, labels=tokens).loss


def _gpt2(dropout: float) -> nn.Module:
    config = transformers.GPT2Config(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
    return transformers.GPT2LMHeadModel(config)


def _llama(dropout: float, vocab_size: int = 32000) -> nn.Module:
    sizes: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 8,
        "vocab_size": vocab_size,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **sizes)
    )


def _bert(dropout: float) -> nn.Module:
    config = transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    return transformers.BertForMaskedLM(config)


def _resnet(dropout: float) -> nn.Module:
    import torchvision

    return torchvision.models.resnet50().to(memory_format=torch.channels_last)


def _tokens(vocab_size: int, *shape: int) -> Callable[[], tuple[torch.Tensor]]:
    """Skewed like words, which gives a model something to learn."""
    return lambda: ((vocab_size ** torch.rand(shape, device=accelerator())).long() - 1,)


def _images() -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(128, 224, 224, 3, device=accelerator()).permute(0, 3, 1, 2)
    return images, *_tokens(1000, 128)()


WORKLOADS = {
    "GPT-2": Workload(_gpt2, _tokens(50257, 8, 1024)),
    "Llama": Workload(_llama, _tokens(32000, 4, 2048)),
    "ResNet-50": Workload(_resnet, _images, lambda model, x, y: nn.functional.cross_entropy(model(x), y)),
    "BERT": Workload(_bert, _tokens(30522, 16, 128)),
}
LARGE_VOCABULARY = Workload(functools.partial(_llama, vocab_size=151936), _tokens(151936, 1, 1024))


def trainer(workload: Workload, model: nn.Module, dtype: torch.dtype = torch.float16) -> Callable[..., torch.Tensor]:
    """One step on a batch: autocast, a GradScaler for fp16, clipping to 1 and fused AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler(accelerator(), enabled=dtype is torch.float16)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(accelerator(), dtype):
            loss = workload.loss(model, *batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peak_bytes(work: Work) -> int:
    device = torch.get_device_module(accelerator())
    device.reset_peak_memory_stats()
    work()
    return device.max_memory_allocated()


def build(workload: Workload, dropout: float = 0.1) -> nn.Module:
    with torch.device(accelerator()):
        return workload.build(dropout).train()


def training(workload: Workload, model: nn.Module) -> Work:
    return functools.partial(trainer(workload, model), *workload.batch())


def decoding(model: nn.Module) -> Work:
    llama: Any = model.bfloat16().eval()  # mypy takes `generate` for a tensor or a submodule.
    (prompt,) = _tokens(32000, 1, 32)()
    return lambda: llama.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False, pad_token_id=0)


def work_for(name: str) -> Work:
    if name == "Llama decode":
        return decoding(build(WORKLOADS["Llama"]))
    return training(WORKLOADS[name], build(WORKLOADS[name]))


def steps(bench: Bench) -> Iterator[Row]:
    for name in (*WORKLOADS, "Llama decode"):
        work = work_for(name)
        row = bench.compare(name, work, rounds=5)
        stock = peak_bytes(work)
        with bench.enabled():
            row.note = f"peak memory {peak_bytes(work) / stock - 1:+.1%}"
        yield row


def first_steps(bench: Bench) -> Iterator[Row]:
    """Each model's first step with the library on, beside a later one without. Later models find kernels loaded."""
    for name in WORKLOADS:
        work = work_for(name)
        with bench.enabled():
            first = wall(work, 1)
        yield Row(name, wall(work, 1), first)


def coverage(bench: Bench) -> Iterator[Row]:
    """A step's device time, and the share of it that our kernels take."""
    for name in (*WORKLOADS, "Llama decode"):
        work, times = work_for(name), []
        for setting in (contextlib.nullcontext, bench.enabled):
            with setting():
                wall(work, 2)
                times.append(device_times(work, 1))
        stock, ours = times
        others = [(kernel, time) for kernel, time in ours.most_common() if not kernel.startswith("tritops_")]
        share = 1 - sum(time for _, time in others) / ours.total()
        note = f"{share:.2%} in our kernels" + "".join(f"; {kernel[:70]} {time:.0f}" for kernel, time in others[:3])
        yield Row(name, stock.total(), ours.total(), note=note)


def losses(bench: Bench) -> Iterator[Row]:
    return (loss_row(name, lambda model: bench.enabled()) for name in WORKLOADS)


def loss_row(
    name: str,
    switch_on: Callable[[nn.Module], Context],
    dtype: torch.dtype = torch.float16,
    count: int = 200,
) -> Row:
    """The mean of the last ten losses, from the same weights and batches, with dropout off."""
    workload, curves = WORKLOADS[name], []
    start = build(workload, 0.0)
    for setting in (contextlib.nullcontext, switch_on):
        step = trainer(workload, model := copy.deepcopy(start), dtype)
        torch.manual_seed(0)
        curve = []
        for _ in range(count):
            batch = workload.batch()  # With the library off, whose random numbers are not PyTorch's.
            with setting(model):
                curve.append(step(*batch))
        curves.append(torch.stack(curve))
    stock_curve, our_curve = curves
    gap = ((our_curve - stock_curve).abs() / stock_curve).max().item()
    note = f"from {stock_curve[0].item():.3f}; at most {gap:.2%} apart at any step"
    stock, ours = (losses[-10:].mean().item() for losses in curves)
    if not math.isfinite(stock + ours):
        return Row(name, unit="loss", error=f"the losses end at {stock} and {ours}")
    return Row(name, stock, ours, unit="loss", note=note)
