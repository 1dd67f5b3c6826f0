"""Sample from a small hybrid, score the same tokens with the training forward, and count the bits that differ.

    python examples/exact_decoding.py

Reinforcement learning wants the sampler's log-probabilities to equal the trainer's. seqmix's mixers see to their part
with `deterministic`. The rest of a model must not depend on the batch either, and PyTorch's matrix products and norms
do. Here they are summed in float64, which is slow but short. A real model would use batch-invariant kernels.
"""

from collections import defaultdict
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqmix.nn import Attention, GatedDeltaNet, KimiDeltaAttention, Mamba2

WIDTH, VOCABULARY = 256, 256


class BatchInvariant(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (F.linear, F.rms_norm):
            return function(*args, **kwargs or {})
        wide = [x.double() if isinstance(x, Tensor) else x for x in args]
        options = {name: x.double() if isinstance(x, Tensor) else x for name, x in (kwargs or {}).items()}
        return function(*wide, **options).to(args[0].dtype)


class Model(nn.Module):
    def __init__(self, deterministic: bool) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        mixers = GatedDeltaNet(WIDTH, 2), KimiDeltaAttention(WIDTH, 2), Mamba2(WIDTH, 4), Attention(WIDTH, 2)
        for mixer in mixers:
            mixer.deterministic = deterministic
        self.mixers = nn.ModuleList(mixers)

    def forward(self, tokens: Tensor, caches: list[Any] | None = None) -> Tensor:
        x = self.embedding(tokens)
        for i, mixer in enumerate(self.mixers):
            x = x + mixer(F.rms_norm(x, [WIDTH], eps=1e-6), cache=caches[i] if caches else None)
        return self.head(x)


@torch.no_grad()
def sample(model: Model, prompts: Tensor, count: int) -> tuple[Tensor, Tensor, dict[Any, list[Tensor]]]:
    """All the tokens, their logits, and each mixer's inputs and outputs."""
    caches = [mixer.new_cache(len(prompts), prompts.shape[1] + count) for mixer in model.mixers]
    seen, tokens, logits = defaultdict(list), [prompts], []
    hooks = [mixer.register_forward_hook(lambda m, args, out: seen[m].append((args[0], out))) for mixer in model.mixers]
    for _ in range(count):
        logits.append(model(tokens[-1], caches))
        tokens.append(torch.multinomial(logits[-1][:, -1].float().softmax(-1), 1))
    for hook in hooks:
        hook.remove()
    joined = {mixer: [torch.cat(parts, 1) for parts in zip(*calls)] for mixer, calls in seen.items()}
    return torch.cat(tokens[:-1], 1), torch.cat(logits, 1), joined


def report(name: str, sampled: Tensor, scored: Tensor) -> int:
    flipped = sampled.view(torch.int16) ^ scored.detach().view(torch.int16)
    count = sum(int((flipped >> bit & 1).sum()) for bit in range(16))
    print(f"{name:20}{count:9,} of {16 * flipped.numel():,} bits differ")
    return count


def main(
    batch: Annotated[int, typer.Option(min=1)] = 3,
    prompt: Annotated[int, typer.Option(min=1, help="Tokens of each prompt.")] = 50,
    steps: Annotated[int, typer.Option(min=1)] = 30,
    deterministic: bool = True,
    seed: int = 0,
) -> None:
    """Exit with status 1 if a mixer, given the same inputs, gives other bits in training than in decoding."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(deterministic).to(device, torch.bfloat16)
    with BatchInvariant():
        tokens, logits, seen = sample(model, torch.randint(VOCABULARY, (batch, prompt), device=device), steps)
        counts = [report(type(mixer).__name__, out, mixer(x)) for mixer, (x, out) in seen.items()]
        report("logits", logits, model(tokens))
    raise typer.Exit(int(any(counts)))


if __name__ == "__main__":
    typer.run(main)
