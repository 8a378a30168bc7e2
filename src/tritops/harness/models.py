"""Whole training steps, and decoding, on stock models with random weights."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import tritops
from tritops.harness.timing import Row, Work, compare, wall


@dataclass(frozen=True)
class Workload:
    build: Callable[[float], torch.nn.Module]  # From a dropout probability.
    batch: Callable[[], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor] = lambda model, tokens: model(input_ids=tokens, labels=tokens).loss


def _gpt2(dropout: float) -> Any:
    config = transformers.GPT2Config(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
    return transformers.GPT2LMHeadModel(config)


def _llama(dropout: float) -> Any:
    sizes: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 8,
        "vocab_size": 32000,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **sizes)
    )


def _bert(dropout: float) -> Any:
    config = transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    return transformers.BertForMaskedLM(config)


def _resnet(dropout: float) -> Any:
    import torchvision

    return torchvision.models.resnet50().to(memory_format=torch.channels_last)


def _tokens(vocabulary: int, *shape: int) -> Callable[[], tuple[torch.Tensor]]:
    """Skewed like words, which gives a model something to learn."""
    return lambda: ((vocabulary ** torch.rand(shape, device="cuda")).long() - 1,)


def _images() -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(128, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
    return images, *_tokens(1000, 128)()


WORKLOADS = {
    "GPT-2": Workload(_gpt2, _tokens(50257, 8, 1024)),
    "Llama": Workload(_llama, _tokens(32000, 4, 2048)),
    "ResNet-50": Workload(_resnet, _images, lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y)),
    "BERT": Workload(_bert, _tokens(30522, 16, 128)),
}


def trainer(workload: Workload, model: torch.nn.Module) -> Callable[..., torch.Tensor]:
    """One step on a batch: fp16 autocast, GradScaler, clipping to 1 and fused AdamW."""
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), torch.amp.GradScaler()

    def step(*batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16):
            loss = workload.loss(model, *batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _peak_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def work_for(name: str) -> Work:
    with torch.device("cuda"):
        model: Any = WORKLOADS["Llama" if name == "Llama decode" else name].build(0.1)
    if name == "Llama decode":
        model, (prompt,) = model.bfloat16().eval(), _tokens(32000, 1, 32)()
        return lambda: model.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False, pad_token_id=0)
    step, batch = trainer(WORKLOADS[name], model.train()), WORKLOADS[name].batch()
    return lambda: step(*batch)


def steps() -> Iterator[Row]:
    for name in (*WORKLOADS, "Llama decode"):
        work = work_for(name)
        row = compare(name, work, rounds=5)
        stock = _peak_bytes(work)
        with tritops.enabled():
            row.note = f"peak memory {_peak_bytes(work) / stock - 1:+.1%}"
        yield row


def first_step(name: str) -> Row:
    """The first step of this process with the library on, beside a later one without."""
    work, started = work_for(name), time.perf_counter()
    with tritops.enabled():
        switched = time.perf_counter() - started
        first = wall(work, 1)
    return Row(name, wall(work, 1), first, note=f"after {switched:.1f} s in enable()")


def losses(name: str, count: int = 200) -> Row:
    """The mean of the last ten losses, from the same weights and batches, with dropout off."""
    workload, curves = WORKLOADS[name], []
    with torch.device("cuda"):
        model = workload.build(0.0).train()
    for setting in (contextlib.nullcontext, tritops.enabled):
        step = trainer(workload, copy.deepcopy(model))
        torch.manual_seed(0)
        with setting():
            curves.append(torch.stack([step(*workload.batch()) for _ in range(count)]))
    gap = ((curves[1] - curves[0]).abs() / curves[0]).max().item()
    note = f"from {curves[0][0].item():.3f}; at most {gap:.2%} apart at any step"
    return Row(name, curves[0][-10:].mean().item(), curves[1][-10:].mean().item(), note=note)
