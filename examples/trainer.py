"""Train a small GPT-2 with the Hugging Face Trainer, fused layers and a tritops optimizer."""

import tempfile
from pydoc_data.topics import topics

import torch
import transformers

import tritops


def main() -> None:
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=256))
    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 64, 64)
    with tempfile.TemporaryDirectory() as folder:
        # The optimizer clips, in the pass that it makes anyway, so the Trainer's own clipping is off.
        arguments = transformers.TrainingArguments(
            folder, max_steps=30, logging_steps=10, max_grad_norm=0, fp16=torch.cuda.is_available(), report_to="none"
        )
        trainer = transformers.Trainer(
            tritops.patch(model),
            arguments,
            train_dataset=[{"input_ids": window, "labels": window} for window in windows],
            optimizer_cls_and_kwargs=(tritops.optim.AdamW, {"lr": 3e-3, "max_grad_norm": 1.0}),
        )
        print(f"mean loss {trainer.train().training_loss:.3f}")


if __name__ == "__main__":
    main()
