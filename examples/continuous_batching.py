"""Run transformers' continuous batching on tritops' paged attention, and compare its tokens with plain `generate`."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor

import tritops
from tritops import fused

HAS_PAGES = "page_size" in inspect.signature(transformers.ContinuousBatchingConfig).parameters  # 5.17 has blocks.
# For a name like these, transformers passes the lengths of packed sequences and builds no mask.
IMPLEMENTATION = "tritops_flash" if HAS_PAGES else "paged|tritops_flash"


def pages_of(cache: Any, layer: int) -> tuple[int, Tensor, Tensor]:
    """The layer's group, and its keys and values as (blocks, block_size, heads, width)."""
    if HAS_PAGES:
        allocator = cache.layer_to_allocator[layer]
        return allocator.index, *allocator.get_cache_for_block_table(layer)
    group, index = cache.layer_index_to_group_indices[layer]
    return group, *(x[index].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))


def keep_the_cache(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """A layer that found the cache under its own name would gather the pages into packed tensors."""
    if "write_index" in kwargs:
        kwargs["paged_cache"] = kwargs.pop("cache")


def attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    if "paged_cache" in kwargs:
        return paged_attention(module.layer_idx, *(x[0].transpose(0, 1) for x in (query, key, value)), **kwargs), None
    # Before it makes the cache, transformers runs one plain sequence to see the shapes.
    return fused.attention(query, key, value, scale=kwargs["scaling"], causal=True).transpose(1, 2), None


def paged_attention(
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    paged_cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    read_index: list[Tensor],
    write_index: list[Tensor],
    scaling: float,
    **kwargs: Any,
) -> Tensor:
    """A layer with full attention. transformers gives every token's slot, from which each page's first is taken."""
    if kwargs.get("sliding_window"):
        raise NotImplementedError("transformers keeps a sliding window in a ring, which no block table describes")
    longest_q, longest_k = (kwargs.get(f"max_length_{x}", kwargs.get(f"max_seqlen_{x}")) for x in "qk")
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k, longest_k = cu_seq_lens_k["full_attention"], longest_k["full_attention"]
    group, key_cache, value_cache = pages_of(paged_cache, layer)
    fused.reshape_and_cache_flash(k, v, key_cache, value_cache, write_index[group])

    keys = {"cu_seqlens_k": cu_seq_lens_k}  # A batch of new prompts reads no cache.
    if len(slots := read_index[group]):
        page_size, k, v = key_cache.shape[1], key_cache, value_cache
        firsts = cu_seq_lens_k[:-1, None] + torch.arange(0, longest_k, page_size, device=q.device)
        keys = {"block_table": slots[firsts.clamp(max=len(slots) - 1)] // page_size, "seqused_k": cu_seq_lens_k.diff()}
    options = {"softmax_scale": scaling, "softcap": kwargs.get("softcap") or 0.0, "s_aux": kwargs.get("s_aux")}
    result = fused.flash_attn_varlen_func(q, k, v, longest_q, cu_seq_lens_q, longest_k, causal=True, **keys, **options)
    return result[None]


def generate_continuously(
    model: Any, prompts: list[list[int]], config: transformers.GenerationConfig
) -> list[list[int]]:
    """So few tokens fit in a batch that long prompts are cut up, and share their batches with generated tokens."""
    transformers.AttentionInterface.register(IMPLEMENTATION, attention)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(keep_the_cache, with_kwargs=True)
    model.config._attn_implementation = IMPLEMENTATION  # `set_attn_implementation` would look for FlashAttention.
    sizes = {"page_size" if HAS_PAGES else "block_size": 8, "num_blocks": 64, "max_batch_tokens": 24}
    batching = transformers.ContinuousBatchingConfig(**sizes, use_cuda_graph=False)
    outputs = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
    return [output.generated_tokens for output in outputs.values()]


def main() -> None:
    transformers.set_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Large weights make the tokens depend on what is attended to.
    llama = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(llama).to(device).eval()
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (5, 37, 1, 16)]
    config = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=2, pad_token_id=0)

    plain = [model.generate(torch.tensor([p], device=device), config)[0, len(p) :].tolist() for p in prompts]
    with tritops.enabled([], backend="interpreter" if device == "cpu" else None):
        batched = generate_continuously(model, prompts, config)
    for name, record in tritops.stats().items():
        print(name, record)
    print(f"generate:            {plain}\ncontinuous batching: {batched}")
    raise SystemExit(0 if batched == plain else "the tokens differ")


if __name__ == "__main__":
    main()
