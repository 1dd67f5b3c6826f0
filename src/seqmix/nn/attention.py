"""Causal self-attention with rotary embeddings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import seqmix
from seqmix.nn.parts import Cache, Layout, Mixer, carried, check_sizes
from seqmix.runtime import sequences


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
        check_sizes(width=width, heads=heads)
        key_heads, size = key_heads or heads, head_size or width // heads
        check_sizes(key_heads=key_heads, head_size=size)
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
        check_sizes(capacity=capacity)
        k, v = (self.out.weight.new_zeros(sequences, capacity, *self.key_shape) for _ in "kv")
        return {"k": k, "v": v, "lengths": k.new_zeros(sequences, dtype=torch.int32)}

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        if cache is not None and layout["cu_seqlens"] is not None:
            return self._fill_cache(x, layout["cu_seqlens"], cache)
        key_heads, size = self.key_shape
        qk, v = self.qkv(x).unflatten(-1, (-1, size)).split([self.heads + key_heads, key_heads], 2)
        if self.rotary_base is not None:
            qk = _rotated(qk, _positions(x, layout, cache), self.rotary_base)
        q, k = qk.split([self.heads, key_heads], 2)
        if cache is None:
            dropout = self.dropout if self.training else 0.0
            out = carried("attention", None, q, k, v, causal=True, window=self.window, dropout=dropout, **layout)
        else:
            with torch.autocast(x.device.type, enabled=False):  # the cache has the parameters' dtype
                q, k, v = (part.to(cache["k"].dtype) for part in (q, k, v))
                out = seqmix.attention_step(
                    q, k, v, k_cache=cache["k"], v_cache=cache["v"], lengths=cache["lengths"], window=self.window
                )
            cache["lengths"] += x.shape[1]
        return self.out(out.flatten(2))

    def _fill_cache(self, x: Tensor, cu_seqlens: Tensor, cache: Cache) -> Tensor:
        """Packed prompts go into their caches one by one, which reads the boundaries on the host."""
        bounds, capacity = cu_seqlens.cpu(), cache["k"].shape[1]
        sequences.check_boundaries("cu_seqlens", bounds, x.shape[1])
        if ((needed := cache["lengths"].cpu() + bounds.diff()) > capacity).any():
            raise ValueError(f"cache must have room for {needed.max().item()} tokens, got a capacity of {capacity}")
        out = torch.zeros_like(x)
        for i, (start, end) in enumerate(pairwise(bounds.tolist())):
            out[:, start:end] = self.forward(
                x[:, start:end], cache={name: part[i : i + 1] for name, part in cache.items()}
            )
        return out


def _positions(x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
    """Each token's position in its sequence, [1 or batch, time]."""
    first = sum(layout["shard_lengths"][: torch.distributed.get_rank(layout["group"])]) if "group" in layout else 0
    tokens = torch.arange(first, first + x.shape[1], device=x.device)[None]
    if layout["cu_seqlens"] is not None:
        bounds = layout["cu_seqlens"].to(x.device, torch.int64).contiguous()
        return tokens - bounds[(torch.bucketize(tokens, bounds, right=True) - 1).clamp(min=0)]
    return tokens if cache is None else tokens + cache["lengths"][:, None]


def _rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    dtype, size = torch.promote_types(x.dtype, torch.float32), x.shape[-1]
    angles = positions[..., None, None] * base ** (torch.arange(0, size, 2, device=x.device, dtype=dtype) / -size)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
