"""Pretrained models give PyTorch's answers on our kernels alone. `pytest --pretrained` downloads and runs them."""

import copy

import pytest
import torch
import transformers

import tritops
from tests.support import DEVICE, on

MARGIN = 2  # A whole model's error against fp64, as a norm, may be this many times PyTorch's.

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


def test_patched_distilgpt2_has_gradients_as_accurate_as_stock():
    stock, tokenizer = load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    tokens = tokenizer("The library was quiet, and nobody looked up.", return_tensors="pt").input_ids.to(DEVICE)

    def gradient(model):
        model.lm_head.train()  # So that the logits are deferred, with dropout off.
        with on([]):
            grads = torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    ours, theirs = gradient(tritops.patch(copy.deepcopy(stock), defer_logits=True)), gradient(stock)
    assert_ours("cross_entropy_slice", "cross_entropy_backward")
    # The usual loss would round the logits to fp32.
    stock.loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
    exact = gradient(stock.double())
    assert (ours - exact).norm() < MARGIN * (theirs - exact).norm()
