"""Checked calls of attention."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.ops.attention.dropout import Dropout
from seqmix.ops.attention.masks import Mask, Window
from seqmix.runtime import checks, protocols, sequences
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along
from seqmix.softmax.kv_cache import KVCache
from seqmix.softmax.scores import Scores

MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512


@dataclass(kw_only=True, eq=False)
class Queries(protocols.Problem):
    """The fields that training and decoding share."""

    q: Tensor
    scores: Scores
    window: Window
    cu_seqlens: Tensor | None
    backend: str

    @property
    def score_scale(self) -> float:
        return self.scores.scale_for(self.q)

    def _new_results(self, value_size: int) -> list[Tensor]:
        """The output, and the log-sum-exp."""
        q = self.q
        batch, queries, heads, _ = q.shape
        return [q.new_empty((batch, queries, heads, value_size)), q.new_empty((batch, heads, queries), dtype=wide(q))]

    def shardings(self) -> list[Sharding]:
        rows = "q k v out lse key_ranges key_mask blocks alibi_slopes k_cache v_cache lengths starts"
        by_head = along(2, "q k v out k_cache v_cache") | along(1, "lse alibi_slopes blocks")
        return [*self.by_batch(rows), by_head | along(0, "sinks k_scale v_scale")]


@dataclass(kw_only=True, eq=False)
class Problem(Queries):
    k: Tensor
    v: Tensor
    cu_seqlens_k: Tensor | None  # given whenever cu_seqlens is
    mask: Mask
    dropout: Dropout
    deterministic: bool

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.mask.block_shape(self.q.shape[1], self.k.shape[1])

    @property
    def packings(self) -> list[sequences.Packing]:
        if self.cu_seqlens is None:
            return []
        most_queries = most_keys = None
        if (blocks := self.mask.blocks) is not None:
            most_queries, most_keys = blocks.shape[2] * self.mask.block_queries, blocks.shape[3] * self.mask.block_keys
        return [
            sequences.Packing("cu_seqlens", self.q.shape[1], {"out": 1, "lse": 2, "q": 1}, most_queries),
            sequences.Packing("cu_seqlens_k", self.k.shape[1], {"k": 1, "v": 1}, most_keys),
        ]

    def new_results(self) -> list[Tensor]:
        return self._new_results(self.v.shape[3])

    def check_extent(self) -> None:
        checks.check_extent("q", sequences.count(self.q.shape[0], self.cu_seqlens), self.q.shape[1])
        checks.check_extent("k", 0, self.k.shape[1])

    def check_values(self) -> None:
        sequences.check_packings(self)
        if self.mask.blocks is not None and not sequences.with_canonical_boundaries(self)[1]:
            longest = [int(sequences.canonical(getattr(self, x.field)).diff().max()) for x in self.packings]
            covered = [x.longest for x in self.packings]
            raise ValueError(f"block_mask must cover the longest sequence's {longest} queries and keys, got {covered}")


@dataclass(kw_only=True, eq=False)
class Step(Queries, protocols.Step):
    """Its `cu_seqlens` divides the queries and the new keys."""

    cache: KVCache
    key_mask: Tensor | None  # [sequences, capacity]
    out: Tensor | None
    deterministic: bool

    @property
    def exact(self) -> bool:
        return self.deterministic

    def dense(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores, key_mask: Tensor | None) -> Problem:
        """Attention with this step's options."""
        return Problem(
            q=q, k=k, v=v, scores=scores, window=self.window, mask=Mask(key_mask=key_mask), dropout=Dropout(),
            cu_seqlens=None, cu_seqlens_k=None, deterministic=self.deterministic, backend=self.backend,
        )  # fmt: skip

    @property
    def has_separate_rows(self) -> bool:
        return self.cu_seqlens is None and self.cache.is_one_for_each(self.q.shape[0])

    @property
    def written(self) -> list[Tensor]:
        return self.cache.written

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.q.shape[1], {"out": 1, "lse": 2})

    def new_results(self) -> list[Tensor]:
        return self._new_results(self.cache.v_cache.shape[3])

    def check_extent(self) -> None:
        checks.check_extent("q", *self.q.shape[:2])
        self.cache.check_extent()

    def check_values(self) -> None:
        if self.q.is_cpu and len(self.cache.lengths):
            sequences.check_packings(self)
            self.cache.check_values(self.q, self.cu_seqlens, self.window.left)
