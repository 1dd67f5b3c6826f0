"""Multi-head latent attention, as in DeepSeek-V2."""

from typing import Any

import torch
from torch import Tensor, nn

import seqmix
from seqmix.nn import absorbing, rotary
from seqmix.nn.attention import advance, cached_lengths, places
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Layout, Mixer, carried, checked_size
from seqmix.ops.attention.dropout import checked_dropout
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.runtime import checks, sequences

_MOST_ABSORBED = 128  # mean tokens of a sequence in one call. Near here, expanding them takes fewer products.


class LatentAttention(Mixer):
    """Causal self-attention whose cache has one row for each token: a latent, and a rotary key that all heads share.

    Args:
        width: of the model.
        heads: of the queries, and of the keys and values that the latent expands to.
        latent_size: from which a token's keys and values are projected.
        head_size: of a query or key, without its rotary channels.
        rotary_size: those channels. It may be 0.
        value_size: `head_size` by default.
        query_rank: if given, queries pass through a normalised latent of this size too.
        rotary_base: of the rotary embeddings. None leaves those channels unrotated.
        dropout: of the attention weights, in training.
        eps: of the latents' RMS norms.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        latent_size: int = 512,
        head_size: int = 128,
        rotary_size: int = 64,
        value_size: int | None = None,
        query_rank: int | None = None,
        rotary_base: float | None = 10000.0,
        dropout: float = 0.0,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        width, heads = checked_size("width", width), checked_size("heads", heads)
        latent_size = checked_size("latent_size", latent_size, MAX_VALUE_SIZE)
        head_size = checked_size("head_size", head_size, MAX_VALUE_SIZE)
        value_size = checked_size("value_size", head_size if value_size is None else value_size, MAX_VALUE_SIZE)
        rotary_size = checks.checked_integer("rotary_size", rotary_size, 0, MAX_KEY_SIZE - max(latent_size, head_size))
        rotary.check_base(rotary_base)
        checked_dropout(dropout)
        if rotary_base is not None and rotary_size % 2 != 0:
            raise ValueError(f"rotary_size must be even, got {rotary_size}")
        if checks.check_number("eps", eps) < 0:
            raise ValueError(f"eps must be at least 0, got {eps}")
        self.width, self.heads, self.latent_size, self.head_size = width, heads, latent_size, head_size
        self.rotary_size, self.value_size, self.rotary_base, self.dropout = (
            rotary_size,
            value_size,
            rotary_base,
            dropout,
        )
        queries = heads * (head_size + rotary_size)
        self.q: nn.Module
        if query_rank is None:
            self.q = nn.Linear(width, queries, bias=False)
        else:
            rank = checked_size("query_rank", query_rank)
            self.q = nn.Sequential(nn.Linear(width, rank, False), _Norm(rank, eps), nn.Linear(rank, queries, False))
        self.down = nn.Linear(width, latent_size + rotary_size, bias=False)
        self.norm = _Norm(latent_size, eps)
        self.up = nn.Linear(latent_size, heads * (head_size + value_size), bias=False)
        self.out = nn.Linear(heads * value_size, width, bias=False)
        self.cache_shapes = {"latent": (1, latent_size + rotary_size), "lengths": ()}

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` tokens of each sequence."""
        shape = checked_count(sequences), checked_size("capacity", capacity, checks.MAX_TOKENS)
        latent = self.norm.weight.new_zeros(*shape, *self.cache_shapes["latent"])
        return new_cache(latent=latent, lengths=latent.new_zeros(sequences, dtype=torch.int32))

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        lengths = None if cache is None else cached_lengths(x, layout, cache, cache["latent"])
        q = self.q(x).unflatten(-1, (self.heads, -1))
        latent, shared_key = self.down(x)[:, :, None].split([self.latent_size, self.rotary_size], -1)
        if self.rotary_base is not None and self.rotary_size:
            positions = rotary.positions(x, layout, lengths)
            turned = rotary.rotated(q[..., self.head_size :], positions, self.rotary_base)
            q = torch.cat([q[..., : self.head_size], turned], -1)
            shared_key = rotary.rotated(shared_key, positions, self.rotary_base)
        rows = torch.cat([self.norm(latent), shared_key], -1)
        if cache is None or lengths is None:
            dropout = self.dropout if self.training else 0.0
            out = carried("attention", None, "", layout, q, *self._expanded(rows), causal=True, dropout=dropout)
        else:
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):  # the cache has the parameters' dtype
                q, rows = q.to(cache["latent"].dtype), rows.to(cache["latent"].dtype)
                out = self._on_cache(q, rows, cache["latent"], {"lengths": lengths, **places(layout)})
            advance(x, layout, cache)
        return self.out(out.flatten(2))

    def _expanded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        both = self.up(rows[:, :, 0, : self.latent_size]).unflatten(-1, (self.heads, -1))
        k, v = both.split([self.head_size, self.value_size], -1)
        return torch.cat([k, rows[..., self.latent_size :].expand(-1, -1, self.heads, -1).to(k.dtype)], -1), v

    def _on_cache(self, q: Tensor, rows: Tensor, pool: Tensor, where: Layout) -> Tensor:
        size, bounds = self.latent_size, where["cu_seqlens"]
        on_pool: dict[str, Any] = where | {"k_cache": pool, "v_cache": pool[..., :size], "scale": q.shape[3] ** -0.5}
        up = absorbing.up_projection(self.up, rows[..., :size], self.head_size, self.value_size)
        if up is not None and q.shape[1] <= _MOST_ABSORBED * sequences.count(1, bounds):
            return up.outputs(seqmix.attention_step(up.queries(q), rows, rows[..., :size], **on_pool))

        # This step only appends. Its lse is NaN where the rows do not fit, and -inf for padding.
        own_lse = seqmix.attention_step(rows, rows, rows[..., :size], **on_pool, window=1, return_lse=True)[1]
        if up is None:
            k, v = self._expanded(pool)
            added = q.shape[1] if bounds is None else sequences.canonical(bounds).diff()
            out = seqmix.attention_step(q, k_cache=k, v_cache=v, **where | {"lengths": where["lengths"] + added})
        else:  # the new tokens expanded, and the earlier ones absorbed
            out, lse = seqmix.attention(q, *self._expanded(rows), causal=True, cu_seqlens=bounds, return_lse=True)
            past, past_lse = seqmix.attention_step(up.queries(q), **on_pool, causal=False, return_lse=True)
            share = (past_lse - lse).sigmoid().mT[..., None].masked_fill(lse.mT[..., None] == -torch.inf, 0)
            out = torch.lerp(out.to(share.dtype), up.outputs(past).to(share.dtype), share).to(q.dtype)
        status = own_lse.mT[..., None]
        return out.masked_fill(status == -torch.inf, 0).masked_fill(status.isnan(), torch.nan)


class _Norm(nn.RMSNorm):
    """Under autocast, its input is narrower than its weight."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)
