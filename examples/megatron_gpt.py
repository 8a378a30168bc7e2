"""Train a small GPT in fp16 with Megatron-Core, which takes tritops for Apex and TransformerEngine. It needs a GPU.

pip install "megatron-core==0.16.*"
python examples/megatron_gpt.py --steps 20 --checkpoint run
python examples/megatron_gpt.py --steps 40 --checkpoint run    # goes on from step 20
python examples/megatron_gpt.py --steps 40 --provide           # Megatron's own fallback, to compare with
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import tritops

TEXT = torch.tensor(list("".join(f"{a} times {b} is {a * b}. " for a in range(30) for b in range(30)).encode()))
VOCABULARY, LENGTH, BATCH = 256, 16, 4


def build(distributed_optimizer: bool, precision_aware: bool) -> tuple:
    """Megatron looks for Apex and TransformerEngine as it is imported, so that waits until now."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    fp16 = {"fp16": True, "params_dtype": torch.float16}
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=2, hidden_dropout=0.0, attention_dropout=0.0, **fp16
    )
    gpt = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda())
    sharding = {"use_distributed_optimizer": distributed_optimizer}
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=precision_aware, **sharding)
    model = DistributedDataParallel(config, buffers, gpt)
    scaling = {"initial_loss_scale": 2.0**18, "hysteresis": 1}  # So high that the first steps overflow.
    precision = fp16 | {"use_precision_aware_optimizer": precision_aware}
    settings = OptimizerConfig(lr=3e-3, weight_decay=0.1, clip_grad=1.0, **scaling, **sharding, **precision)
    return model, get_megatron_optimizer(settings, [model])


def train(steps: int, checkpoint: Path | None, distributed_optimizer: bool, precision_aware: bool) -> None:
    (model, optimizer), done = build(distributed_optimizer, precision_aware), 0
    inner = type(optimizer.optimizer)
    print(f"Megatron steps with {inner.__module__}.{inner.__name__}")
    if checkpoint and (checkpoint / "state.pt").exists():
        saved = torch.load(checkpoint / "state.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if distributed_optimizer:
            optimizer.load_parameter_state(checkpoint / "shards.pt")
        done = saved["steps"]

    positions = torch.arange(LENGTH).expand(BATCH, -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    for step in range(done, steps):
        starts = torch.randint(len(TEXT) - LENGTH, (BATCH,), generator=torch.Generator().manual_seed(step))
        text = TEXT.unfold(0, LENGTH + 1, 1)[starts].cuda()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(text[:, :-1], positions, future, labels=text[:, 1:]).mean()
        optimizer.scale_loss(loss).backward()
        model.finish_grad_sync()
        updated, norm, _ = optimizer.step()  # It unscales, checks, clips, updates and copies back to fp16.
        outcome = f"gradient norm {float(norm):.4f}" if updated else "skipped"
        print(f"step {step + 1}: loss {loss.item():.6f}, scale {optimizer.get_loss_scale().item():.0f}, {outcome}")

    if checkpoint:
        checkpoint.mkdir(parents=True, exist_ok=True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": max(done, steps)}
        torch.save(state, checkpoint / "state.pt")
        if distributed_optimizer:
            optimizer.save_parameter_state(checkpoint / "shards.pt")
    print("tritops served:", {name: record.served for name, record in tritops.stats().items()})


def main() -> None:
    libraries = ["apex", "amp_C", "transformer_engine"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it has a run, and to save to")
    parser.add_argument("--provide", nargs="*", choices=libraries, default=libraries, help="what tritops stands in for")
    parser.add_argument("--distributed-optimizer", action="store_true", help="use Megatron's sharded optimizer")
    parser.add_argument("--precision-aware", action="store_true", help="and have FusedAdam keep the master weights")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("Megatron-Core needs a GPU")
    if options.provide:
        tritops.compat.install(*options.provide)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")  # There is only this process.
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/rendezvous", rank=0, world_size=1)
        train(options.steps, options.checkpoint, options.distributed_optimizer, options.precision_aware)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
