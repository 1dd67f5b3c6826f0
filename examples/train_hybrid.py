"""Train a small byte-level language model whose layers take turns at recurrences and attention.

    python examples/train_hybrid.py [TEXT]

TEXT is any file. By default it is the Python standard library's own sources. A twentieth is held out.
"""

import os
import sysconfig
import time
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from seqmix.nn import RGLRU, Attention, GatedDeltaNet, Mamba2


class Recurrence(str, Enum):
    DELTA, MAMBA, SCAN = "delta", "mamba", "scan"

    def layer(self, width: int, heads: int) -> nn.Module:
        if self is Recurrence.DELTA:
            return GatedDeltaNet(width, heads, key_size=width // heads)
        return RGLRU(width, heads) if self is Recurrence.SCAN else Mamba2(width, width // 32, state_size=width // heads)


USUAL = Recurrence.DELTA, Recurrence.SCAN


class Block(nn.Module):
    def __init__(self, mixer: nn.Module, width: int) -> None:
        super().__init__()
        self.norm, self.mixer = nn.RMSNorm(width), mixer
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        x = x + self.mixer(self.norm(x), **options)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, width: int, heads: int, rounds: int, recurrences: Sequence[Recurrence] = USUAL) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(256, width), nn.ModuleList()
        for _ in range(rounds):
            mixers = *(kind.layer(width, heads) for kind in recurrences), Attention(width, heads)
            self.blocks.extend(Block(mixer, width) for mixer in mixers)
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor, caches: list[dict[str, Tensor]] | None = None, **layout: Any) -> Tensor:
        x = self.embedding(tokens)
        for i, block in enumerate(self.blocks):
            x = block(x, cache=caches[i] if caches else None, **layout)
        return self.head(x)

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int) -> list[int]:
        caches = [block.mixer.new_cache(1, len(prompt) + count) for block in self.blocks]
        tokens, written = prompt[None].long(), []
        for _ in range(count):
            tokens = torch.multinomial((self(tokens, caches)[:, -1] / 0.7).softmax(-1), 1)
            written.append(tokens)
        return [token.item() for token in written]


def read_bytes(text: Path | None) -> bytes:
    files = [text] if text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(file.read_bytes() for file in files)


def loss_on(model: nn.Module, data: Tensor, starts: Tensor, length: int) -> Tensor:
    rows = data[starts.to(data.device)[:, None] + torch.arange(length + 1, device=data.device)].long()
    with torch.autocast(data.device.type, torch.bfloat16, enabled=data.is_cuda):
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def main(
    text: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch: Annotated[int, typer.Option(min=1)] = 16,
    length: Annotated[int | None, typer.Option(min=1, help="Bytes per row: 2048 on a GPU, 64 on a CPU.")] = None,
    layer: Annotated[
        list[Recurrence] | None,
        typer.Option(help="A layer before each attention. Repeatable: delta and scan by default."),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Force a back end.")] = None,
    generate: Annotated[int, typer.Option(min=0, help="Bytes to write after training.")] = 200,
    seed: int = 0,
) -> None:
    """Train, print the loss in nats per byte, and continue the start of the held-out text."""
    if backend:
        os.environ["SEQMIX_BACKEND"] = backend
    on_gpu = torch.cuda.is_available()
    device, length = torch.device("cuda" if on_gpu else "cpu"), length or (2048 if on_gpu else 64)
    content = read_bytes(text)
    if len(content) < 20 * (length + 1):
        raise typer.BadParameter(
            f"needs {20 * (length + 1)} bytes at --length {length}, got {len(content)}", param_hint="TEXT"
        )
    data = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device)
    training, held_out = data[: -(len(data) // 20)], data[-(len(data) // 20) :]
    held_out_starts = torch.linspace(0, len(held_out) - length - 1, 32, dtype=torch.float64).long()

    torch.manual_seed(seed)
    model = Model(*((512, 4, 2) if on_gpu else (128, 2, 1)), layer or USUAL).to(device)
    starts = torch.randint(len(training) - length, (steps, batch)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0.0, fused=on_gpu)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / (steps + 1)))
    size = sum(p.numel() for p in model.parameters())
    print(f"{size / 1e6:.1f}M parameters, {len(data) / 1e6:.1f} MB of text, on {device}")

    begun, tokens = time.perf_counter(), 0
    for step in range(1, steps + 1):
        loss = loss_on(model, training, starts[step - 1], length)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        tokens += batch * length
        if step == 1 or step == steps or step % max(steps // 10, 1) == 0:
            value = loss.item()
            speed = tokens / (time.perf_counter() - begun)
            with torch.no_grad():
                held_out_loss = loss_on(model, held_out, held_out_starts, length).item()
            print(
                f"step {step:5}  training {value:.4f}  held-out {held_out_loss:.4f}  {speed:11,.0f} tokens/s",
                flush=True,
            )
            begun, tokens = time.perf_counter(), 0
    if generate:
        prompt = held_out[: min(length, 64)]
        print(ascii(bytes(prompt.tolist()))[2:-1], "->", ascii(bytes(model.generate(prompt, generate)))[2:-1], sep="\n")


if __name__ == "__main__":
    typer.run(main)
