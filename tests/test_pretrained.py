"""Pretrained models give PyTorch's answers on our kernels alone. `pytest --pretrained` downloads and runs them."""

import pytest
import torch
import transformers
from support import DEVICE, on

import tritops

pytestmark = pytest.mark.pretrained


def load(kind, name):
    return kind.from_pretrained(name).to(DEVICE).eval(), transformers.AutoTokenizer.from_pretrained(name)


def assert_ours(*names):
    stats = tritops.stats()
    assert all(stats[name].served and not stats[name].handed_back for name in names), stats


@torch.no_grad()
def test_bert_fills_masks():
    model, tokenizer = load(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased")
    texts = "The capital of France is [MASK].", "She drank a glass of cold [MASK] after the long run."
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    masked = inputs.input_ids == tokenizer.mask_token_id
    stock = model(**inputs).logits[masked].softmax(-1).topk(5)
    with on():
        ours = model(**inputs).logits[masked].softmax(-1).topk(5)
    assert_ours("addmm", "scaled_dot_product_attention", "native_layer_norm", "gelu", "topk")
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)
    assert tokenizer.decode(ours.indices[0, 0]) == "paris"


def test_distilgpt2_continues_a_prompt():
    model, tokenizer = load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    inputs = tokenizer(["The library was quiet, and", "On the first day of spring"], return_tensors="pt").to(DEVICE)
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    stock = model.generate(**inputs, **options)
    with on():
        ours = model.generate(**inputs, **options)
    assert_ours("addmm", "mm", "scaled_dot_product_attention", "native_layer_norm", "argmax")
    assert tokenizer.batch_decode(ours.sequences) == tokenizer.batch_decode(stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-6)
