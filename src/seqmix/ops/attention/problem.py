"""Checked calls of attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks, overlap, sequences, slots
from seqmix.runtime.precision import wide
from seqmix.runtime.registration import present

# A side of the window that no sequence reaches. Sums of it with two lengths still fit in 32 bits.
UNLIMITED = 2**29
MAX_HEAD_SIZE = 512
FP8 = torch.float8_e4m3fn
_LONGEST_UNCUT = 4096


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None  # [1 or sequences, heads]
    sinks: Tensor | None
    key_ranges: Tensor | None  # [batch, queries, 2], along the time axis of k
    key_mask: Tensor | None
    blocks: Tensor | None  # [1 or sequences, 1 or heads, query blocks, key blocks]
    seed: Tensor | None  # two 32-bit words, as int64, when there is dropout
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None  # given whenever cu_seqlens is
    scale: float | None
    left: int  # query i sees the keys from c - left to c + right, where c = i + keys - queries
    right: int
    block_queries: int
    block_keys: int
    dropout: float
    softcap: float | None
    deterministic: bool
    backend: str

    @property
    def differentiable(self) -> list[str]:
        return present(self, "q", "k", "v", "alibi_slopes", "sinks")

    @property
    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def ranged(self) -> bool:
        """Whether tensors say which keys each query sees."""
        return self.key_ranges is not None or self.key_mask is not None

    @property
    def block_shape(self) -> tuple[int, int]:
        """The block mask's sizes, or zeros. Tiles are listed for whole blocks, so one far past the batch is cut."""
        return _cut(int(self.block_queries), self.q.shape[1]), _cut(int(self.block_keys), self.k.shape[1])

    @property
    def packings(self) -> list[sequences.Packing]:
        if self.cu_seqlens is None:
            return []
        most_queries = most_keys = None
        if self.blocks is not None:
            most_queries, most_keys = self.blocks.shape[2] * self.block_queries, self.blocks.shape[3] * self.block_keys
        return [
            sequences.Packing("cu_seqlens", self.q.shape[1], {"out": 1, "lse": 2, "q": 1}, most_queries),
            sequences.Packing("cu_seqlens_k", self.k.shape[1], {"k": 1, "v": 1}, most_keys),
        ]

    def new_results(self) -> list[Tensor]:
        """The output, and the log-sum-exp."""
        q = self.q
        batch, queries, heads, _ = q.shape
        return [
            q.new_empty((batch, queries, heads, self.v.shape[3])),
            q.new_empty((batch, heads, queries), dtype=wide(q)),
        ]

    def new_gradient(self, name: str) -> Tensor:
        x = getattr(self, name)
        return x.new_empty(x.shape)

    def check_extent(self) -> None:
        checks.check_extent("q", sequences.count(self.q.shape[0], self.cu_seqlens), self.q.shape[1])
        checks.check_extent("k", 0, self.k.shape[1])

    def check_values(self) -> None:
        sequences.check_packings(self)
        if self.blocks is not None and self.cu_seqlens is not None and not sequences.with_canonical_boundaries(self)[1]:
            longest = [int(sequences.canonical(getattr(self, x.field)).diff().max()) for x in self.packings]
            covered = [x.longest for x in self.packings]
            raise ValueError(f"block_mask must cover the longest sequence's {longest} queries and keys, got {covered}")


def _cut(block: int, length: int) -> int:
    bound = _LONGEST_UNCUT
    while bound < block and bound < length:
        bound *= 2
    return min(block, bound)


class Step(NamedTuple):
    """A step. A contiguous cache is a paged one with one page for each sequence."""

    q: Tensor
    k: Tensor | None  # the new keys and values, if any
    v: Tensor | None
    k_cache: Tensor  # [pages, page size, key heads, dim]
    v_cache: Tensor
    out: Tensor | None
    lengths: Tensor  # where each sequence's cached keys end
    starts: Tensor | None  # and where they begin
    pages: Tensor | None  # [sequences, pages], or None for each sequence's own number
    key_mask: Tensor | None  # [sequences, capacity]
    cu_seqlens: Tensor | None  # of the queries and the new keys
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None  # [1 or key heads]
    v_scale: Tensor | None
    k_factor: float  # a scale that was given as a number
    v_factor: float
    scale: float | None
    left: int
    right: int
    softcap: float | None
    paged: bool  # else `pages` holds the caller's slots
    backend: str

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[1] * (1 if self.pages is None else self.pages.shape[1])

    @property
    def appended(self) -> int:
        """The length of the new keys' time axis."""
        return 0 if self.k is None else self.k.shape[1]

    @property
    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    def dense(self, q: Tensor, k: Tensor, v: Tensor, alibi_slopes: Tensor | None, key_mask: Tensor | None) -> Problem:
        """Attention with this step's options."""
        options = self.scale, self.left, self.right, 0, 0, 0.0, self.softcap, False, self.backend
        return Problem(q, k, v, alibi_slopes, self.sinks, None, key_mask, None, None, None, None, *options)

    @property
    def written(self) -> list[Tensor]:
        return [] if self.k is None else [self.k_cache, self.v_cache]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.q.shape[1], {"out": 1, "lse": 2})

    def new_results(self) -> list[Tensor]:
        return self.dense(self.q, self.k_cache, self.v_cache, None, None).new_results()

    def check_extent(self) -> None:
        checks.check_extent("q", *self.q.shape[:2])
        checks.check_extent("k_cache", 0, self.capacity)
        checks.check_extent("k", 0, self.appended)
        if self.k is not None and self.v is not None and overlap.may_overlap(self.k_cache, self.v_cache):
            # One cache can hold keys and values only if the values are the keys' first channels.
            if not (overlap.starts_alike(self.k_cache, self.v_cache) and overlap.starts_alike(self.k, self.v)):
                rule = "must not share memory with k_cache unless v is a view of k in the same way"
                raise ValueError(f"v_cache {rule}, got one that does")

    def check_values(self) -> None:
        if not self.q.is_cpu or not len(self.lengths):
            return
        sequences.check_packings(self)
        for name, scales in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if scales is not None and not ((scales > 0) & scales.isfinite()).all():
                raise ValueError(f"{name} must be positive and finite, got {scales.tolist()}")
        queries = torch.full_like(self.lengths, self.q.shape[1])
        if self.cu_seqlens is not None:
            queries = sequences.canonical(self.cu_seqlens).diff()
        new = queries * (self.k is not None) if self.cu_seqlens is not None else torch.full_like(queries, self.appended)
        if ((self.lengths < 0) | (self.lengths > self.capacity - new)).any():
            limits = f"at least 0, and leave room for {new.tolist()} more keys in a cache of {self.capacity}"
            raise ValueError(f"lengths must be {limits}, got {self.lengths.tolist()}")
        if self.pages is not None:
            self._check_pages(self.pages, "pages" if self.paged else "slots", queries[:, None], new[:, None])

    def _check_pages(self, pages: Tensor, name: str, queries: Tensor, new: Tensor) -> None:
        """A sequence with no page at all is padding. Pages that no query sees may have been freed."""
        (count, page_size), lengths = self.k_cache.shape[:2], self.lengths[:, None]
        ends = torch.where(queries + new > 0, lengths + new, 0)
        seen = (ends - queries - self.left).clamp(min=0 * ends if self.starts is None else self.starts[:, None])
        firsts = torch.arange(pages.shape[1]) * page_size
        slots.check_range(name, pages[firsts < ends], count)
        live = (pages >= 0).any(1, keepdim=True)
        used = live & (firsts < ends) & (firsts + page_size > seen.minimum(lengths))
        if (pages[used] < 0).any():
            row, column = (used & (pages < 0)).nonzero()[0].tolist()
            got = f"{name}[{row}, {column}] = {pages[row, column]}"
            raise ValueError(f"{name} must name a page for all keys in use, got {got}")
        rows, tokens = (torch.arange(int(new.max())) < new * live).nonzero(as_tuple=True)
        positions = self.lengths[rows] + tokens
        places = pages[rows, positions // page_size].long() * page_size + positions % page_size
        places, counts = places.unique(return_counts=True)
        if (counts > 1).any():
            shared = int(places[counts > 1][0]) // page_size
            raise ValueError(f"{name} must give each new key a place of its own, got {shared} for two of them")
