"""Stock transformers models, with random weights and their default attention, on text of changing length."""

from __future__ import annotations

import random
from typing import Any

import torch
import transformers
from torch import Tensor

from tritops.harness.programs.program import Program, Trial, train_step

PADDING, IGNORED = 0, -100


def _model(trial: Trial, model_class: Any, **config: object) -> Any:
    """The types are open because transformers' annotations leave out `generate` and each configuration's fields."""
    with torch.device(trial.device):
        return model_class(model_class.config_class(**config))


def _qwen_sizes(trial: Trial) -> dict[str, int]:
    width = trial.size(512, 16)
    return {"hidden_size": width, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}


def sampling(trial: Trial) -> Program:
    """Prompts grow by more than an answer's length. So every token meets a new length of cache, and the larger
    size classes appear late."""
    vocab_size, answer, growth = trial.size(32_000, 64), trial.size(16, 2), trial.size(26, 3)
    sizes = {"vocab_size": vocab_size, "intermediate_size": trial.size(1536, 48), "num_hidden_layers": trial.size(4, 1)}
    model = _model(trial, transformers.Qwen3ForCausalLM, **_qwen_sizes(trial), **sizes).eval()
    rng = random.Random(trial.seed)
    lengths = [8 + growth * index + rng.randrange(growth - answer) for index in range(trial.steps)]
    text = torch.randint(1, vocab_size, (2, lengths[-1]), device=trial.device)
    options = {"do_sample": True, "top_p": 0.9, "top_k": 50, "temperature": 0.7, "repetition_penalty": 1.1}
    options |= {
        "max_new_tokens": answer,
        "pad_token_id": PADDING,
        "return_dict_in_generate": True,
        "output_logits": True,
    }

    def step(index: int) -> Tensor:
        prompts = text[:, : lengths[index]]
        mask = torch.ones_like(prompts)
        mask[0, :3] = 0  # The shorter prompt is padded on the left.
        return model.generate(prompts, attention_mask=mask, eos_token_id=None, **options).sequences

    return Program(model, step)


def experts(trial: Trial) -> Program:
    """Each expert's share of the tokens changes too."""
    vocab_size, longest = trial.size(8000, 64), trial.size(1024, 12)
    model = _model(
        trial,
        transformers.Qwen3MoeForCausalLM,
        **_qwen_sizes(trial),
        vocab_size=vocab_size,
        num_hidden_layers=trial.size(2, 1),
        moe_intermediate_size=trial.size(256, 8),
        num_experts=trial.size(16, 4),
        num_experts_per_tok=2,
        output_router_logits=True,
        use_cache=False,
    ).to(torch.float32 if trial.device == "cpu" else torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    text = torch.randint(vocab_size, (trial.size(4, 2), longest), device=trial.device)
    lengths = trial.random_sizes(longest // 4, longest)

    def step(index: int) -> Tensor:
        tokens = text[:, : lengths[index]].contiguous()
        return train_step(model, optimizer, model(tokens, labels=tokens).loss, clip=1.0)

    return Program(model, step)


def _padded_training(
    trial: Trial, model: transformers.PreTrainedModel, batch: int, longest: int, labelled: float
) -> Program:
    """Each batch is padded to its longest text, and masked. The share `labelled` of its tokens counts in the loss."""
    with torch.device(trial.device):
        text = (model.config.vocab_size ** torch.rand(batch, longest)).long()  # As skewed as words are.
        unlabelled, positions = torch.rand(batch, longest) >= labelled, torch.arange(longest)
        unlabelled[:, 0] = False  # A batch without a label has no loss.
        filled = torch.linspace(1, 0.5, batch).unsqueeze(1)
    optimizer, lengths = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        trial.random_sizes(longest // 4, longest),
    )

    def step(index: int) -> Tensor:
        length = lengths[index]
        padding = positions[:length] >= filled * length
        tokens = text[:, :length].masked_fill(padding, PADDING)
        labels = tokens.masked_fill(padding | unlabelled[:, :length], IGNORED)
        with torch.autocast(trial.device, torch.bfloat16):
            loss = model(input_ids=tokens, attention_mask=(~padding).long(), labels=labels).loss
        return train_step(model, optimizer, loss, clip=1.0)

    return Program(model, step)


def bert(trial: Trial) -> Program:
    model = _model(
        trial,
        transformers.BertForMaskedLM,
        vocab_size=trial.size(30_522, 64),
        hidden_size=trial.size(768, 16),
        intermediate_size=trial.size(3072, 32),
        num_hidden_layers=trial.size(12, 1),
        num_attention_heads=trial.size(12, 2),
    )
    return _padded_training(trial, model, trial.size(16, 2), trial.size(512, 12), labelled=0.15)


def llama(trial: Trial) -> Program:
    model = _model(
        trial,
        transformers.LlamaForCausalLM,
        vocab_size=trial.size(32_000, 64),
        hidden_size=trial.size(2048, 16),
        intermediate_size=trial.size(5632, 32),
        num_hidden_layers=trial.size(8, 1),
        num_attention_heads=trial.size(32, 2),
        num_key_value_heads=trial.size(4, 1),
        use_cache=False,
    )
    return _padded_training(trial, model, trial.size(4, 2), trial.size(1024, 12), labelled=1.0)
