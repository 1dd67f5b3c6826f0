"""What the layers share."""

from typing import Any

import torch
from torch import Tensor, nn

import seqmix
from seqmix.runtime import checks, sequences

Cache = dict[str, Tensor]
_MOST_STEPPED = 8


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_call(x: Tensor, width: int, cu_seqlens: Tensor | None, cache: Cache | None, shapes: dict[str, Any]) -> None:
    """Check everything before any part of the cache is written. `shapes` has each entry's last sizes."""
    checks.check_float("x", x)
    if x.dim() != 3 or x.shape[2] != width:
        raise ValueError(f"x must have shape [batch, time, {width}], got {list(x.shape)}")
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, x.shape[0])
    if cache is None:
        return
    if cache.keys() != shapes.keys():
        raise ValueError(f"cache must come from this layer's new_cache, with {list(shapes)}, got {list(cache)}")
    count = sequences.count(x.shape[0], cu_seqlens)
    for name, last in shapes.items():
        checks.check_tensor(f"cache[{name!r}]", cache[name], x.device)
        free = cache[name].shape[1 : cache[name].dim() - len(last)]
        checks.check_shape(f"cache[{name!r}]", cache[name], "[sequences, ...]", (count, *free, *last))


def can_step(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether the decoding kernels serve: they take a few tokens, and have no gradient."""
    return x.shape[1] <= _MOST_STEPPED and cu_seqlens is None and not torch.is_grad_enabled()


def carried(operator: Any, state: Tensor | None, *args: Any, **options: Any) -> Tensor:
    """Call an operator that takes a state, going on from `state` and updating it, if there is one."""
    if state is None:
        return operator(*args, **options)
    out, final = operator(*args, **options, initial_state=state.clone(), return_state=True)
    state.copy_(final.detach())
    return out


class ShortConvolution(nn.Module):
    def __init__(self, channels: int, width: int, activation: str | None, bias: bool) -> None:
        super().__init__()
        if width not in (2, 3, 4):
            raise ValueError(f"conv_width must be 2, 3 or 4, got {width!r}")
        self.activation, self.state_shape = activation, (width - 1, channels)
        self.weight = nn.Parameter(torch.empty(channels, width).uniform_(-(width**-0.5), width**-0.5))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def new_state(self, count: int) -> Tensor:
        return self.weight.new_zeros(count, *self.state_shape)

    def forward(self, x: Tensor, cu_seqlens: Tensor | None, state: Tensor | None) -> Tensor:
        if state is not None and can_step(x, cu_seqlens):
            return seqmix.causal_conv_step(x, self.weight, self.bias, state=state, activation=self.activation)
        options = {"activation": self.activation, "cu_seqlens": cu_seqlens}
        return carried(seqmix.causal_conv, state, x, self.weight, self.bias, **options)
