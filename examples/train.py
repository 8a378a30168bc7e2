"""Train GPT-2 on a text file twice, on stock PyTorch and on tritops, with the same unchanged loop."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table

import tritops

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)


def train(model: torch.nn.Module, batches: torch.Tensor, title: str) -> Run:
    """An ordinary mixed-precision loop. The scale starts too high, so the first steps overflow and are skipped."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if ON_GPU else 3e-3, fused=True)
    scaler, run = torch.amp.GradScaler(DEVICE, init_scale=2.0**20), Run()
    for step, tokens in enumerate(track(batches, title, console=Console(stderr=True)), 1):
        scale, started = scaler.get_scale(), time.perf_counter()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(input_ids=tokens, labels=tokens).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        run.seconds.append(time.perf_counter() - started)
        run.skipped += [step] * (scaler.get_scale() < scale)
    return run


def load(name: str | None, text: str) -> tuple[transformers.PreTrainedModel, list[int]]:
    """A model and the text's tokens. Dropout is off, so that two runs can be compared step by step."""
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    tiny = {} if ON_GPU else {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 256}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**tiny)).eval(), list(text.encode())


def report(stock: Run, ours: Run) -> None:
    console, steps = Console(markup=False, highlight=False), len(stock.losses)
    curves = Table("step", "PyTorch loss", "tritops loss")
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        curves.add_row(str(step + 1), f"{stock.losses[step]:.4f}", f"{ours.losses[step]:.4f}")
    ops = Table("op", "served", "handed back")
    for name, record in tritops.stats().items():
        ops.add_row(name, str(record.served), ", ".join(f"{n} ({why})" for why, n in record.reasons.items()))
    console.print(ops, curves)
    gap = max(abs(a - b) for a, b in zip(stock.losses, ours.losses))
    print(f"Largest gap between the curves: {gap:.4f}")
    print(f"Steps skipped for overflow: PyTorch {stock.skipped}, tritops {ours.skipped}")
    times = [statistics.median(run.seconds) * 1e3 for run in (stock, ours)]
    print(f"Median step: PyTorch {times[0]:.1f} ms, tritops {times[1]:.1f} ms")
    if not ON_GPU:
        print("There is no GPU here, so the kernels ran in an interpreter: these times mean nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text; by default Python's language reference")
    parser.add_argument("--model", metavar="NAME", help="a pretrained model, such as openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=200 if ON_GPU else 12)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    lines = filter(None, map(str.rstrip, unicodedata.normalize("NFKC", text).splitlines()))
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    try:
        model, tokens = load(options.model, "\n".join(lines))
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {options.model}: {error}")
    if len(tokens) < 2:
        parser.error(f"{options.text} has too little text to train on")
    length = min(1024 if ON_GPU else 32, model.config.max_position_embeddings, len(tokens))
    windows = torch.tensor(tokens, device=DEVICE).unfold(0, length, 1)
    batches = windows[torch.randint(len(windows), (options.steps, 8 if ON_GPU else 4))]

    stock = train(copy.deepcopy(model).to(DEVICE), batches, "PyTorch")
    tritops.enable(backend=None if ON_GPU else "interpreter")
    ours = train(model.to(DEVICE), batches, "tritops")
    tritops.disable()
    report(stock, ours)


if __name__ == "__main__":
    main()
