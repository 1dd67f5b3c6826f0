"""Causal self-attention with rotary embeddings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import seqmix
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Layout, Mixer, carried, checked_size
from seqmix.ops.attention.api import checked_dropout, checked_window
from seqmix.ops.attention.problem import MAX_HEAD_SIZE
from seqmix.runtime import checks, sequences


class Attention(Mixer):
    """Causal self-attention.

    Args:
        width: of the model.
        heads: of the queries.
        key_heads: of the keys and values, `heads` by default.
        head_size: `width // heads` by default.
        window: how many keys a query sees, its own included. All by default.
        rotary_base: of the rotary embeddings, which pair a head's two halves. None leaves them out.
        dropout: of the attention weights, in training.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        window: int | None = None,
        rotary_base: float | None = 10000.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        width, heads = checked_size("width", width), checked_size("heads", heads)
        key_heads = checked_size("key_heads", key_heads or heads)
        size = checked_size("head_size", head_size or width // heads, MAX_HEAD_SIZE)
        checked_window(window)
        checked_dropout(dropout)
        if rotary_base is not None and checks.check_number("rotary_base", rotary_base) <= 0:
            raise ValueError(f"rotary_base must be positive, or None, got {rotary_base}")
        if heads % key_heads != 0:
            raise ValueError(f"key_heads must divide heads, {heads}, got {key_heads}")
        if rotary_base is not None and size % 2 != 0:
            raise ValueError(f"head_size must be even for rotary embeddings, got {size}")
        self.width, self.heads, self.key_shape = width, heads, (key_heads, size)
        self.window, self.rotary_base, self.dropout = window, rotary_base, dropout
        self.qkv = nn.Linear(width, (heads + 2 * key_heads) * size, bias=False)
        self.out = nn.Linear(heads * size, width, bias=False)
        self.cache_shapes = {"k": self.key_shape, "v": self.key_shape, "lengths": ()}

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` tokens of each sequence."""
        shape = checked_count(sequences), checked_size("capacity", capacity, checks.MAX_TOKENS), *self.key_shape
        k, v = (self.out.weight.new_zeros(shape) for _ in "kv")
        return new_cache(k=k, v=v, lengths=k.new_zeros(sequences, dtype=torch.int32))

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        if cache is not None and cache["k"].dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(f"cache must have the dtype of x, {x.dtype}, got {cache['k'].dtype}")
        if cache is not None and layout["cu_seqlens"] is not None:
            return self._fill_cache(x, layout["cu_seqlens"], cache)
        key_heads, size = self.key_shape
        qk, v = self.qkv(x).unflatten(-1, (-1, size)).split([self.heads + key_heads, key_heads], 2)
        if self.rotary_base is not None:
            qk = _rotated(qk, _positions(x, layout, cache), self.rotary_base)
        q, k = qk.split([self.heads, key_heads], 2)
        if cache is None:
            dropout = self.dropout if self.training else 0.0
            out = carried("attention", None, "", q, k, v, causal=True, window=self.window, dropout=dropout, **layout)
        else:
            with torch.autocast(x.device.type, enabled=False):  # the cache has the parameters' dtype
                q, k, v = (part.to(cache["k"].dtype) for part in (q, k, v))
                out = seqmix.attention_step(
                    q, k, v, k_cache=cache["k"], v_cache=cache["v"], lengths=cache["lengths"], window=self.window
                )
            cache["lengths"] = cache["lengths"] + x.shape[1]
        return self.out(out.flatten(2))

    def _fill_cache(self, x: Tensor, cu_seqlens: Tensor, cache: Cache) -> Tensor:
        """Packed prompts go into their caches one by one, which reads the boundaries on the host."""
        bounds, capacity = cu_seqlens.cpu(), cache["k"].shape[1]
        sequences.check_boundaries("cu_seqlens", bounds, x.shape[1])
        if ((needed := cache["lengths"].cpu() + bounds.diff()) > capacity).any():
            raise ValueError(f"cache must have room for {needed.max().item()} tokens, got a capacity of {capacity}")
        out = torch.zeros_like(x)
        for i, (start, end) in enumerate(pairwise(bounds.tolist())):
            own = {name: part[i : i + 1] for name, part in cache.items()}
            out[:, start:end] = self._mix(x[:, start:end], {"cu_seqlens": None}, own)
        cache["lengths"] = cache["lengths"] + cu_seqlens.diff()
        return out


def _positions(x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
    """Each token's position in its sequence, [1 or batch, time]."""
    tokens, bounds = torch.arange(x.shape[1], device=x.device)[None], layout["cu_seqlens"]
    if (shards := layout.get("shard_lengths")) is not None:
        tokens, bounds = tokens + shards.first_token, shards.bounds
    if bounds is not None:
        bounds = bounds.long().contiguous()
        return tokens - bounds[(torch.bucketize(tokens, bounds, right=True) - 1).clamp(min=0)]
    return tokens if cache is None else tokens + cache["lengths"][:, None]


def _rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    dtype, size = torch.promote_types(x.dtype, torch.float32), x.shape[-1]
    angles = positions[..., None, None] * base ** (torch.arange(0, size, 2, device=x.device, dtype=dtype) / -size)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
