"""Train a small transformers hybrid on packed documents, with each row's tokens split across the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_transformers_split.py

It takes a GPU for each rank if there are any, and otherwise runs on the CPU. The documents are Python's own sources.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqmix.hf


def packed_row(files: list[Path], length: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """The beginnings of random files, as bytes. A document's first token is no other's label."""
    documents: list[torch.Tensor] = []
    while sum(map(len, documents)) < length:
        file, size = (int(torch.randint(n, (), generator=generator)) for n in (len(files), length // 2))
        documents.append(torch.tensor(list(files[file].read_bytes()[: size + 2]), dtype=torch.long))
    ids = torch.cat(documents)[None, :length]
    positions = torch.cat([torch.arange(len(x)) for x in documents])[None, :length]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--length", type=int, default=2048, help="of a row, over all ranks")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=2, head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4,
        linear_key_head_dim=32, linear_value_head_dim=32,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    seqmix.hf.enable(model, group=dist.group.WORLD)
    mesh = init_device_mesh(device, (ranks,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    files, generator = sorted(Path(os.__file__).parent.glob("*.py")), torch.Generator().manual_seed(0)
    for step in range(options.steps):
        row = packed_row(files, options.length, generator)  # the same on every rank
        # A rank's last token has its label on the next rank. seqmix fetches it, and divides by all ranks' labels.
        loss = model(**{name: x.tensor_split(ranks, 1)[rank].to(device) for name, x in row.items()}).loss
        (loss * ranks).backward()  # as FSDP averages the gradients
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step} loss {total:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
