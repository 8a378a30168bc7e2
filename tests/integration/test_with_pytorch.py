"""The library beside the rest of PyTorch, up to whole models."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritops
from tests.support import DEVICE, assert_values, on, randn, served, tensor

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 67}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))

    def forward(self, x):
        return self.body(x).add_(x).relu_()


def resnet():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    return model.to(memory_format=torch.channels_last)


MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=67)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TINY)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **TINY)),
    "resnet": resnet,
}


@pytest.mark.parametrize("name", MODELS)
def test_every_gradient_of_a_tiny_model(name):
    stock = MODELS[name]().to(DEVICE).train(name == "resnet")  # Evaluation mode only turns dropout off.
    ours = copy.deepcopy(stock)
    tokens, images = torch.randint(67, (2, 9), device=DEVICE), randn(4, 3, 12, 12)

    def step(model):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            if name == "resnet":
                loss = F.cross_entropy(model(images), tokens[0, :4] % 5)
            else:
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        return loss, {key: param.grad for key, param in model.named_parameters()}, dict(model.named_buffers())

    with on():
        results = step(ours)
    torch.testing.assert_close(results, step(stock))
    records = [record for key, record in tritops.stats().items() if key not in ("mm", "addmm")]
    assert sum(record.served for record in records) > 10 * sum(record.handed_back for record in records) >= 0
    assert tritops.stats()["nll_loss_backward"].served == 1


def test_greedy_decoding_gives_the_same_tokens():
    model, prompt = MODELS["llama"]().to(DEVICE).eval(), torch.randint(67, (1, 5), device=DEVICE)
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
    with on():
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
    assert torch.equal(tokens, expected) and tritops.stats()["argmax"].served


def test_autocast_picks_the_same_dtypes():
    x, weight = randn(4, 8), randn(8, 8)

    def run():
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = x @ weight
            return hidden + 1, hidden.softmax(1), hidden.sum()

    with served("_to_copy", "add", "_softmax", "sum"):
        results = run()
    torch.testing.assert_close(results, run())


def test_inference_mode_makes_inference_tensors():
    with served("add", "_foreach_mul_"), torch.inference_mode():
        result = tensor([1]) + 1
        torch._foreach_mul_([result], 3)
    assert result.is_inference() and result == 6


def test_activation_checkpointing_and_double_backward():
    x = randn(3, 5, dtype=torch.float64).requires_grad_()
    with served("silu", "_softmax"):
        assert torch.autograd.gradgradcheck(
            lambda x: checkpoint(lambda x: F.silu(x).softmax(1), x, use_reentrant=False), x, fast_mode=True
        )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile(backend):
    def function(x):
        y = F.threshold(x, 0, -5) + 1
        torch._dynamo.graph_break()
        return y, torch._dynamo.disable(torch.mul)(x, 2)

    with on():
        result, doubled = torch.compile(function, backend=backend)(tensor([-1, 2]))
    assert_values(torch.cat([result, doubled]), [-4, 3, -2, 4])
    assert tritops.stats()["mul"].served


def test_a_lazy_clone_is_copied_before_it_is_written():
    x = tensor([1, 2])
    lazy = torch._lazy_clone(x)
    with served("add_"):
        lazy.add_(1)
    assert (x.tolist(), lazy.tolist()) == ([1, 2], [2, 3])


@pytest.mark.gpu
def test_a_first_call_during_graph_capture():
    x, graph = randn(3, 50_001, dtype=torch.float16), torch.cuda.CUDAGraph()
    with served("asinh", "_foreach_norm", "_log_softmax"), torch.cuda.graph(graph):
        [norm] = torch._foreach_norm([x.asinh().log_softmax(1)])
    x.normal_()
    graph.replay()
    torch.testing.assert_close(norm, x.asinh().log_softmax(1).norm())


@pytest.mark.gpu
def test_the_profiler_shows_kernels_under_their_op():
    x = randn(100)
    with served("threshold"):
        F.threshold(x, 0, 1)
        with torch.profiler.profile() as profile:
            F.threshold(x, 0, 1)
            torch.cuda.synchronize()
    [event] = [event for event in profile.events() if event.name == "aten::threshold"]
    assert [kernel.name for kernel in event.kernels] == ["tritops_threshold_flat"]


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    x, tokens = randn(4000, 1001), (500 ** torch.rand(4000, device=DEVICE)).long() - 1
    weight = randn(1001).requires_grad_()

    def run():
        table = torch.ops.aten.embedding_dense_backward(x, tokens, 500, -1, False)
        normalised = torch.autograd.grad(F.layer_norm(x, [1001], weight), weight, x)
        return x.sum(), x.var(0), table, normalised, torch._foreach_norm([x])

    with served("sum", "var", "embedding_dense_backward", "native_layer_norm_backward", "_foreach_norm"):
        first = run()
        for _ in range(10):
            torch.testing.assert_close(run(), first, rtol=0, atol=0)
