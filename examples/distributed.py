"""Train a small model with DDP or FSDP2 and a tritops optimizer.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--shard]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tritops


def train(shard: bool, device: str) -> None:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(nn.Linear(16, 65), nn.GELU(), nn.Linear(65, 1)).to(device)
    if shard:
        fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = tritops.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    scaler = tritops.optim.GradScaler(device, init_scale=2.0**10)

    torch.manual_seed(dist.get_rank())
    for step in range(1, 51):
        x = torch.randn(64, 16, device=device)
        with torch.autocast(device, torch.float16):
            loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # All ranks see the same norm, and skip an overflowing step together.
        scaler.update()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", action="store_true", help="use FSDP2 instead of DDP")
    shard, device = parser.parse_args().shard, "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # The model must be freed first. If DDP holds the last reference to a gloo group, freeing it can deadlock.
    train(shard, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
