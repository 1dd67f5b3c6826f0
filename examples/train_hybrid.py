"""Train a small byte-level language model whose layers take turns at the delta rule, the scan and attention.

    python examples/train_hybrid.py [TEXT]

TEXT is any file. By default it is the Python standard library's own sources. A twentieth is held out.
"""

import math
import sysconfig
import time
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import seqmix


class GatedDelta(nn.Module):
    def __init__(self, width: int, heads: int, backend: str | None) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
        self.qkv, self.gates = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 2 * heads)
        self.previous = nn.Parameter(torch.full((width,), 0.5))
        self.A_log = nn.Parameter(torch.linspace(0, math.log(16), heads))
        self.dt_bias = nn.Parameter(torch.linspace(math.log(0.001), math.log(0.1), heads))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.previous * F.pad(x, (0, 0, 1, -1))  # a key that sees the byte before can recall what followed it
        q, k, v = F.silu(self.qkv(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        beta, raw_gate = self.gates(x).chunk(2, -1)
        out = seqmix.delta_rule(
            q, k, v, beta, raw_gate, normalize_qk=True, beta_logits=True, A_log=self.A_log, dt_bias=self.dt_bias,
            backend=self.backend,
        )  # fmt: skip
        return F.rms_norm(out, out.shape[-1:], eps=1e-6).flatten(2)


class GatedScan(nn.Module):
    def __init__(self, width: int, heads: int, backend: str | None) -> None:
        super().__init__()
        self.backend, self.project = backend, nn.Linear(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        keep, value, gate = self.project(x).chunk(3, -1)
        states = seqmix.scan(F.logsigmoid(keep), torch.sigmoid(-keep) * value, log_gates=True, backend=self.backend)
        return states * F.silu(gate)


class Attention(nn.Module):
    """The recurrent layers below it already carry position."""

    def __init__(self, width: int, heads: int, backend: str | None) -> None:
        super().__init__()
        self.heads, self.backend, self.qkv = heads, backend, nn.Linear(width, 3 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return seqmix.attention(q, k, v, causal=True, backend=self.backend).flatten(2)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build_model(width: int, heads: int, layers: int, backend: str | None) -> nn.Module:
    blocks = []
    for i in range(layers):
        mixer = (GatedDelta, GatedScan, Attention)[i % 3](width, heads, backend)
        blocks.append(Residual(nn.RMSNorm(width), mixer, nn.Linear(width, width, bias=False)))
        blocks.append(Residual(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)))
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.RMSNorm(width), nn.Linear(width, 256))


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
    backend: Annotated[str | None, typer.Option(help="Force a back end.")] = None,
    seed: int = 0,
) -> None:
    """Train, and print the loss in nats per byte."""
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
    model = (build_model(512, 4, 6, backend) if on_gpu else build_model(128, 2, 3, backend)).to(device)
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


if __name__ == "__main__":
    typer.run(main)
