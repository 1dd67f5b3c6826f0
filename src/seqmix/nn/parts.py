"""What the layers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import seqmix
from seqmix import distributed
from seqmix.distributed.shards import Group, checked_lengths
from seqmix.ops.conv.problem import MAX_WIDTH
from seqmix.runtime import checks, sequences

Cache = dict[str, Tensor]
Layout = dict[str, Any]  # the operators' keywords for where the sequences lie
_MOST_STEPPED = 8


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


class Mixer(nn.Module):
    """The call that all layers have. `cache_shapes` has the last sizes of each entry of a cache."""

    width: int
    cache_shapes: dict[str, tuple[int, ...]]

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        group: Group = None,
        shard_lengths: Sequence[int] | None = None,
    ) -> Tensor:
        """Mix `x` [batch, time, width]. With `group`, `x` is this rank's shard, as in `seqmix.distributed`."""
        checks.check_float("x", x)
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must have shape [batch, time, {self.width}], got {list(x.shape)}")
        if cu_seqlens is not None:
            checks.check_tensor("cu_seqlens", cu_seqlens)
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, (x if group is None else cu_seqlens).device, x.shape[0])
        layout: Layout = {"cu_seqlens": cu_seqlens}
        if group is not None:
            if cache is not None:
                raise ValueError("cache must be None when sequences are split across ranks, got one")
            layout |= {"group": group, "shard_lengths": checked_lengths(x, 1, group, shard_lengths)}
        elif shard_lengths is not None:
            raise ValueError("shard_lengths needs a process group, got group=None")
        elif cache is not None:
            _check_cache(x, cu_seqlens, cache, self.cache_shapes)
        return self._mix(x, layout, cache)

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        raise NotImplementedError


def _check_cache(x: Tensor, cu_seqlens: Tensor | None, cache: Cache, shapes: dict[str, Any]) -> None:
    """Check everything before any part of the cache is written."""
    if cache.keys() != shapes.keys():
        raise ValueError(f"cache must come from this layer's new_cache, with {list(shapes)}, got {list(cache)}")
    count = sequences.count(x.shape[0], cu_seqlens)
    for name, last in shapes.items():
        checks.check_tensor(f"cache[{name!r}]", cache[name], x.device)
        free = cache[name].shape[1 : cache[name].dim() - len(last)]
        checks.check_shape(f"cache[{name!r}]", cache[name], "[sequences, ...]", (count, *free, *last))


def can_step(x: Tensor, layout: Layout) -> bool:
    """Whether the decoding kernels serve: they take a few tokens, and have no gradient."""
    return x.shape[1] <= _MOST_STEPPED and layout["cu_seqlens"] is None and not torch.is_grad_enabled()


def carried(name: str, state: Tensor | None, *args: Any, **options: Any) -> Tensor:
    """Call an operator: across ranks if given a group, and going on from `state` and updating it, if there is one."""
    operator = getattr(distributed if "group" in options else seqmix, name)
    if state is None:
        return operator(*args, **options)
    out, final = operator(*args, **options, initial_state=state.clone(), return_state=True)
    state.copy_(final.detach())
    return out


class ShortConvolution(nn.Module):
    def __init__(self, channels: int, width: int, activation: str | None, bias: bool) -> None:
        super().__init__()
        if width not in range(2, MAX_WIDTH + 1):
            raise ValueError(f"conv_width must be from 2 to {MAX_WIDTH}, got {width!r}")
        self.activation, self.state_shape = activation, (width - 1, channels)
        self.weight = nn.Parameter(torch.empty(channels, width).uniform_(-(width**-0.5), width**-0.5))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def new_state(self, count: int) -> Tensor:
        return self.weight.new_zeros(count, *self.state_shape)

    def forward(self, x: Tensor, layout: Layout, state: Tensor | None) -> Tensor:
        if state is not None and can_step(x, layout):
            return seqmix.causal_conv_step(x, self.weight, self.bias, state=state, activation=self.activation)
        return carried("causal_conv", state, x, self.weight, self.bias, activation=self.activation, **layout)
