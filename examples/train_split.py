"""Train the model of train_hybrid.py on one packed row that is split in time across the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_split.py [TEXT]

It takes a GPU per rank, or else runs on the CPU.
"""

import os
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import torch.nn.functional as F
import typer
from train_hybrid import Model, read_bytes


def main(
    text: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    steps: Annotated[int, typer.Option(min=1)] = 50,
    length: Annotated[int, typer.Option(min=3, help="Bytes per row, over all ranks.")] = 8192,
) -> None:
    """Print each step's loss in nats per byte."""
    data = torch.tensor(bytearray(read_bytes(text)), dtype=torch.uint8)
    if len(data) <= length:
        raise typer.BadParameter(f"needs more than {length} bytes, got {len(data)}", param_hint="TEXT")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # all ranks draw the same rows
    model = torch.nn.parallel.DistributedDataParallel((Model(512, 8, 2) if on_gpu else Model(128, 8, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step, start in enumerate(torch.randint(len(data) - length, (steps,)).tolist(), 1):
        row = data[None, start : start + length + 1].long()
        inputs, targets = row[:, :-1].tensor_split(ranks, 1), row[:, 1:].tensor_split(ranks, 1)
        layout = {
            "group": dist.group.WORLD,
            "cu_seqlens": torch.tensor([0, length // 3, length]),  # two sequences, wherever the shards end
            "shard_lengths": [shard.shape[1] for shard in inputs],
        }
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            logits = model(inputs[rank].to(device), **layout)
            loss = F.cross_entropy(logits[0], targets[rank][0].to(device), reduction="sum") / length
        (loss * ranks).backward()  # the ranks' gradients are parts of one sum, which DDP averages
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step:5}  loss {total.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
