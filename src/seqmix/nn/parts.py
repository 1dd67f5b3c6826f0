"""What the layers share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import seqmix
from seqmix import distributed
from seqmix.distributed.shards import Group, find_shards
from seqmix.nn import projection
from seqmix.nn.cache import Cache, check_cache, commit
from seqmix.ops.conv.problem import MAX_WIDTH
from seqmix.runtime import checks, private, sequences

Layout = dict[str, Any]  # the operators' keywords for where the sequences lie
_MOST_STEPPED = 8
_PLACES = "slots", "token_slots", "cu_seqlens", "initial_slots", "snapshot_counts", "snapshot_slots", "accepted"


class Batch(NamedTuple):
    """Where the sequences of one call of `serve` lie. Each field is that of `delta_rule_step` or of `attention_step`.

    `lengths` counts each sequence's tokens before these. Only attention needs it, and `pages`.
    """

    slots: Tensor
    cu_seqlens: Tensor | None = None
    lengths: Tensor | None = None
    pages: Tensor | None = None
    initial_slots: Tensor | None = None
    token_slots: Tensor | None = None
    snapshot_counts: Tensor | None = None
    snapshot_slots: Tensor | None = None
    accepted: Tensor | None = None


def checked_size(name: str, size: int, most: int | None = None) -> int:
    if not checks.is_integer(size) or size < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")
    return checks.checked_integer(name, int(size), 1, most)


def uniform_like(parameter: Tensor, low: float, high: float) -> Tensor:
    """In float32 at least: in bfloat16 a draw near 1 would round to it, and its logarithm to 0."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty_like(parameter, dtype=dtype).uniform_(low, high)


class Mixer(nn.Module):
    """The call that all layers have. `cache_shapes` has the last sizes of each entry of a cache.

    If `deterministic` is set, a sequence's mixing does not depend on its batch, and with a cache gives the same bits.
    """

    width: int
    deterministic = False
    steps_exactly = False  # whether it can keep that promise with a cache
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
        self._check_input(x)
        if cu_seqlens is not None:
            checks.check_tensor("cu_seqlens", cu_seqlens)
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, (x if group is None else cu_seqlens).device, x.shape[0])
        layout: Layout = {"cu_seqlens": cu_seqlens}
        if group is not None:
            if cache is not None:
                raise ValueError("cache must be None when sequences are split across ranks, got one")
            if self.deterministic:
                raise ValueError("group must be None for a deterministic layer, as ranks round their shards apart")
            shards = find_shards(type(self).__name__, {"x": x}, 1, {}, group, cu_seqlens, shard_lengths)
            layout |= {"group": group, "shard_lengths": shards}
        elif shard_lengths is not None:
            raise ValueError("shard_lengths needs a process group, got group=None")
        if self.deterministic:
            layout["deterministic"] = True
        if cache is None:
            return self._mix(x, layout, None)
        self._check_cache(x, sequences.count(x.shape[0], cu_seqlens), cache)
        staged = dict(cache)
        out = self._mix(x, layout, staged)
        commit(cache, staged)
        return out

    @torch.no_grad()
    def serve(self, x: Tensor, pool: Cache, batch: Batch) -> Tensor:
        """Mix `x` for a serving engine, going on from the states or pages in `pool` and updating them in place.

        A pool is `new_cache(slots)`, or for attention `new_cache(pages, page size)`.
        """
        self._check_input(x)
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be a seqmix.nn.Batch, got {type(batch).__name__}")
        self._check_cache(x, None, pool)
        exact = {"deterministic": True} if self.deterministic else {}
        return self._mix(x, {"cu_seqlens": batch.cu_seqlens, "batch": batch} | exact, pool)

    def _check_cache(self, x: Tensor, count: int | None, cache: Cache) -> None:
        if self.deterministic and not self.steps_exactly:
            raise ValueError(f"cache must be None for a deterministic {type(self).__name__}, which has no such step")
        check_cache(x, count, cache, self._shapes_of(cache))

    def _shapes_of(self, cache: Cache) -> dict[str, tuple[int, ...]]:
        return self.cache_shapes

    def _check_input(self, x: Tensor) -> None:
        checks.check_float("x", x)
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must have shape [batch, time, {self.width}], got {list(x.shape)}")

    def _reset_own_parameters(self) -> None:
        """Those outside its submodules, if it has any."""

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        """Only a decoding kernel writes into the tensors of `cache`. Anything else replaces them."""
        raise NotImplementedError


def step_places(x: Tensor, layout: Layout, cache: Cache | None) -> dict[str, Any] | None:
    """The keywords with which steps serve a call, or None. Outside `serve` they take a few tokens, with no gradient."""
    if "batch" in layout:
        return {name: getattr(layout["batch"], name) for name in _PLACES}
    if cache is not None and "pending" in cache:
        return {"cu_seqlens": layout["cu_seqlens"]}
    few = x.shape[1] <= _MOST_STEPPED and layout["cu_seqlens"] is None
    return {} if cache is not None and few and not torch.is_grad_enabled() else None


def carried(name: str, cache: Cache | None, key: str, layout: Layout, *args: Any, **options: Any) -> Tensor:
    """Call an operator: across ranks if given a group, and going on from `cache[key]` if there is a cache."""
    operator = getattr(distributed if "group" in layout else seqmix, name)
    exact = "deterministic" in layout
    if name == "causal_conv":  # which is always deterministic
        layout = without_promise(layout)
    if cache is None:
        return operator(*args, **layout, **options)
    if name != "scan" and (places := step_places(args[0], layout, cache)) is not None:
        state = cache[key]
        if "pending" in cache and key == "state":
            options |= {"pending": cache["pending"], "deterministic": exact}
        elif "pending" in cache and places.get("accepted") is None:  # the convolution's rows for drafts are unused
            state = state[:, : args[1].shape[1] - 1]
        return getattr(seqmix, f"{name}_step")(*args, **options, **places, state=state)
    out, cache[key] = operator(*args, **layout, **options, initial_state=cache[key].clone(), return_state=True)
    return out


def without_promise(layout: Layout) -> Layout:
    return {name: x for name, x in layout.items() if name != "deterministic"}


def initial_steps(like: Tensor) -> Tensor:
    """Biases whose softplus is log-uniform from 0.001 to 0.1."""
    return uniform_like(like, math.log(0.001), math.log(0.1)).exp().expm1().log()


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

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        return carried("causal_conv", cache, "conv", layout, x, self.weight, self.bias, activation=self.activation)

    def takes_parts(self, layout: Layout, cache: Cache | None) -> bool:
        return cache is None and "group" not in layout and not private.has_hooks(self)

    def of_parts(self, parts: Sequence[Tensor], layout: Layout) -> list[Tensor]:
        return projection.convolve_parts(
            parts, self.weight, self.bias, activation=self.activation, **without_promise(layout)
        )
