"""What the layers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import seqmix
from seqmix import distributed
from seqmix.distributed.shards import Group, find_shards
from seqmix.nn.cache import Cache, check_cache, commit
from seqmix.ops.conv.problem import MAX_WIDTH
from seqmix.runtime import checks

Layout = dict[str, Any]  # the operators' keywords for where the sequences lie
_MOST_STEPPED = 8


def checked_size(name: str, size: int, most: int | None = None) -> int:
    if not checks.is_integer(size) or size < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")
    return checks.checked_integer(name, int(size), 1, most)


def uniform_like(parameter: Tensor, low: float, high: float) -> Tensor:
    """In float32 at least: in bfloat16 a draw near 1 would round to it, and its logarithm to 0."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty_like(parameter, dtype=dtype).uniform_(low, high)


class Mixer(nn.Module):
    """The call that all layers have. `cache_shapes` has the last sizes of each entry of a cache."""

    width: int
    cache_shapes: dict[str, tuple[int, ...]]

    def reset_parameters(self) -> None:
        """Initialise the layer afresh, its submodules included."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        self._reset_own_parameters()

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
            shards = find_shards(type(self).__name__, {"x": x}, 1, {}, group, cu_seqlens, shard_lengths)
            layout |= {"group": group, "shard_lengths": shards}
        elif shard_lengths is not None:
            raise ValueError("shard_lengths needs a process group, got group=None")
        if cache is None:
            return self._mix(x, layout, None)
        check_cache(x, cu_seqlens, cache, self.cache_shapes)
        staged = dict(cache)
        out = self._mix(x, layout, staged)
        commit(cache, staged)
        return out

    def _reset_own_parameters(self) -> None:
        """Those outside its submodules, if it has any."""

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        """Only a decoding kernel writes into the tensors of `cache`. Anything else replaces them."""
        raise NotImplementedError


def can_step(x: Tensor, layout: Layout) -> bool:
    """Whether the decoding kernels serve: they take a few tokens, and have no gradient."""
    return x.shape[1] <= _MOST_STEPPED and layout["cu_seqlens"] is None and not torch.is_grad_enabled()


def carried(name: str, cache: Cache | None, key: str, *args: Any, **options: Any) -> Tensor:
    """Call an operator: across ranks if given a group, and going on from `cache[key]` if there is a cache."""
    operator = getattr(distributed if "group" in options else seqmix, name)
    if cache is None:
        return operator(*args, **options)
    out, cache[key] = operator(*args, **options, initial_state=cache[key].clone(), return_state=True)
    return out


class ShortConvolution(nn.Module):
    def __init__(self, channels: int, width: int, activation: str | None, bias: bool) -> None:
        super().__init__()
        if not checks.is_integer(width) or not 2 <= width <= MAX_WIDTH:
            raise ValueError(f"conv_width must be from 2 to {MAX_WIDTH}, got {width!r}")
        self.activation, self.state_shape = activation, (int(width) - 1, channels)
        self.weight = nn.Parameter(torch.empty(channels, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def new_state(self, count: int) -> Tensor:
        return self.weight.new_zeros(count, *self.state_shape)

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None, stepping: bool = False) -> Tensor:
        if cache is not None and stepping:
            return seqmix.causal_conv_step(x, self.weight, self.bias, state=cache["conv"], activation=self.activation)
        return carried("causal_conv", cache, "conv", x, self.weight, self.bias, activation=self.activation, **layout)
