"""Causal self-attention with rotary embeddings."""

import torch
from torch import Tensor, nn

import seqmix
from seqmix.nn import rotary
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Layout, Mixer, carried, checked_size
from seqmix.ops.attention.dropout import checked_dropout
from seqmix.ops.attention.masks import checked_window
from seqmix.ops.attention.problem import MAX_VALUE_SIZE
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

    steps_exactly = True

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
        size = checked_size("head_size", head_size or width // heads, MAX_VALUE_SIZE)
        checked_window(window)
        checked_dropout(dropout)
        rotary.check_base(rotary_base)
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
        lengths = None if cache is None else cached_lengths(x, layout, cache, cache["k"])
        key_heads, size = self.key_shape
        qk, v = self.qkv(x).unflatten(-1, (-1, size)).split([self.heads + key_heads, key_heads], 2)
        if self.rotary_base is not None:
            qk = rotary.rotated(qk, rotary.positions(x, layout, lengths), self.rotary_base)
        q, k = qk.split([self.heads, key_heads], 2)
        if cache is None or lengths is None:
            dropout = self.dropout if self.training else 0.0
            out = carried("attention", None, "", layout, q, k, v, causal=True, window=self.window, dropout=dropout)
            return self.out(out.flatten(2))
        with torch.autocast(x.device.type, enabled=False):  # the cache has the parameters' dtype
            q, k, v = (part.to(cache["k"].dtype) for part in (q, k, v))
            out = seqmix.attention_step(
                q, k, v, k_cache=cache["k"], v_cache=cache["v"], lengths=lengths, window=self.window, **places(layout),
                deterministic=self.deterministic,
            )  # fmt: skip
        advance(x, layout, cache)
        return self.out(out.flatten(2))


def cached_lengths(x: Tensor, layout: Layout, cache: Cache, keys: Tensor) -> Tensor:
    """Each sequence's tokens before these."""
    if keys.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
        raise TypeError(f"cache must have the dtype of x, {x.dtype}, got {keys.dtype}")
    lengths = layout["batch"].lengths if "batch" in layout else cache["lengths"]
    checks.check_tensor("lengths", lengths, x.device)
    count = sequences.count(x.shape[0], layout["cu_seqlens"])
    checks.check_integers("lengths", lengths, x.device, "[sequences]", (count,))
    return lengths


def places(layout: Layout) -> Layout:
    """The keywords with which `attention_step` finds the sequences."""
    batch, bounds = layout.get("batch"), {"cu_seqlens": layout["cu_seqlens"]}
    if batch is None:
        return bounds
    return bounds | ({"slots": batch.slots} if batch.pages is None else {"pages": batch.pages})


def advance(x: Tensor, layout: Layout, cache: Cache) -> None:
    """Count the call's tokens, unless an engine does."""
    if "batch" not in layout:
        bounds = layout["cu_seqlens"]
        added = x.shape[1] if bounds is None else sequences.checked("cu_seqlens", bounds, x.shape[1]).diff()
        cache["lengths"] = cache["lengths"] + added
