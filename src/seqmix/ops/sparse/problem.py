"""Checked calls of sparse attention."""

import math
from dataclasses import dataclass

from torch import Tensor

from seqmix.ops.attention import problem as dense
from seqmix.ops.attention.dropout import Dropout
from seqmix.ops.attention.masks import UNLIMITED, Mask, Window
from seqmix.picks import listing, spans
from seqmix.picks.spans import KeyLayout
from seqmix.runtime import overlap, protocols, sequences
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along
from seqmix.softmax.kv_cache import KVCache
from seqmix.softmax.scores import Scores


@dataclass(kw_only=True, eq=False)
class Queries(protocols.Problem):
    """The fields that training and decoding share."""

    q: Tensor
    indices: Tensor  # [batch, queries, groups, picks]
    block: int
    causal: bool
    scores: Scores
    cu_seqlens: Tensor | None
    backend: str

    @property
    def keys(self) -> Tensor:
        raise NotImplementedError

    @property
    def values(self) -> Tensor:
        raise NotImplementedError

    @property
    def layout(self) -> KeyLayout:
        raise NotImplementedError

    @property
    def values_lie_in_keys(self) -> bool:
        return self.values.shape[3] <= self.keys.shape[3] and overlap.starts_alike(self.keys, self.values)

    @property
    def group(self) -> int:
        """How many neighbouring heads share both their picks and their key head."""
        heads = int(self.q.shape[2])
        return math.gcd(heads // int(self.indices.shape[2]), heads // int(self.keys.shape[2]))

    def new_results(self) -> list[Tensor]:
        """The output, and the log-sum-exp."""
        q, (batch, queries, heads, _) = self.q, self.q.shape
        out = q.new_empty((batch, queries, heads, self.values.shape[3]))
        return [out, q.new_empty((batch, heads, queries), dtype=wide(q))]

    def shardings(self) -> list[Sharding]:
        by_head = along(2, "q k v indices out k_cache v_cache") | {"lse": 1} | along(0, "sinks k_scale v_scale")
        return [*self.by_batch("q k v indices out lse key_ranges k_cache v_cache lengths"), by_head]


@dataclass(kw_only=True, eq=False)
class Problem(Queries):
    k: Tensor
    v: Tensor | None  # see `has_own_values`
    value_size: int
    cu_seqlens_k: Tensor | None  # given whenever cu_seqlens is
    key_ranges: Tensor | None
    deterministic: bool

    @property
    def keys(self) -> Tensor:
        return self.k

    @property
    def values(self) -> Tensor:
        if self.v is not None and self.has_own_values:
            return self.v
        return self.k.as_strided((*self.k.shape[:3], self.value_size), self.k.stride())

    @property
    def has_own_values(self) -> bool:
        """Otherwise they are the keys' first channels, whose gradient then includes theirs."""
        return self.v is not None and self.v.dtype.is_floating_point

    @property
    def layout(self) -> KeyLayout:
        sizes = self.q.shape[0], self.q.shape[1], self.k.shape[0], self.k.shape[1]
        return KeyLayout(*sizes, self.cu_seqlens, self.cu_seqlens_k, self.key_ranges, causal=self.causal)

    def on_all_keys(self, k: Tensor, v: Tensor) -> dense.Problem:
        """Attention to every key that the queries see."""
        window = Window(left=UNLIMITED, right=0 if self.causal and self.key_ranges is None else UNLIMITED)
        return dense.Problem(
            q=self.q, k=k, v=v, scores=self.scores, window=window, mask=Mask(key_ranges=self.key_ranges),
            dropout=Dropout(), cu_seqlens=self.cu_seqlens, cu_seqlens_k=self.cu_seqlens_k,
            deterministic=self.deterministic, backend=self.backend,
        )  # fmt: skip

    @property
    def packings(self) -> list[sequences.Packing]:
        return self.on_all_keys(self.k, self.k).packings

    def check_extent(self) -> None:
        self.layout.check_extent()

    def check_values(self) -> None:
        if self.q.is_cpu:
            sequences.check_packings(self)
            listing.check_values("indices", self.indices, spans.spans_of(self.layout, self.q.device), self.block)


@dataclass(kw_only=True, eq=False)
class Step(Queries, protocols.Step):
    cache: KVCache
    out: Tensor | None

    @property
    def has_separate_rows(self) -> bool:
        return self.cu_seqlens is None and self.cache.is_one_for_each(self.q.shape[0])

    @property
    def keys(self) -> Tensor:
        return self.cache.k_cache

    @property
    def values(self) -> Tensor:
        return self.cache.v_cache

    @property
    def layout(self) -> KeyLayout:
        cache = self.cache
        return KeyLayout(
            self.q.shape[0], self.q.shape[1], cache.k_cache.shape[0], cache.k_cache.shape[1], self.cu_seqlens,
            lengths=cache.lengths, pages=cache.pages, causal=self.causal,
            appended=-1 if cache.k is not None and self.cu_seqlens is not None else cache.appended,
        )  # fmt: skip

    def appending(self) -> dense.Step:
        """A step of attention that appends the same keys, and needs only the queries' own pages."""
        return dense.Step(
            deterministic=False, q=self.q, cache=self.cache, scores=self.scores, window=Window(left=0, right=0),
            key_mask=None, cu_seqlens=self.cu_seqlens, out=None, backend=self.backend,
        )  # fmt: skip

    @property
    def written(self) -> list[Tensor]:
        return self.cache.written

    @property
    def packings(self) -> list[sequences.Packing]:
        return self.appending().packings

    def check_extent(self) -> None:
        self.layout.check_extent()
        self.cache.check_extent()

    def check_values(self) -> None:
        if not self.q.is_cpu:
            return
        self.appending().check_values()
        listing.check_values("indices", self.indices, spans.spans_of(self.layout, self.q.device), self.block)
        for band in listing.bands(self.layout, self.indices, self.block, 1) if self.cache.pages is not None else ():
            if not band.is_valid.all():
                row = int(band.spans.outer[~band.is_valid.all(1)][0])
                raise ValueError(f"pages must name a page for every picked key, got one without in pages[{row}]")
