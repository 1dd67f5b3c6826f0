"""A checked call of `indexer_loss`."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.picks import listing, spans
from seqmix.picks.spans import KeyLayout
from seqmix.runtime import protocols, sequences
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along


@dataclass(kw_only=True, eq=False)
class Attention:
    """The call of attention whose weights are the target."""

    q: Tensor
    k: Tensor
    lse: Tensor
    scale: float
    ratio: int  # of its keys to the indexer's. Unless it is 1, its keys are the queries' tokens.


@dataclass(kw_only=True, eq=False)
class Problem(protocols.Problem):
    LEAD, CONSTANTS = "index_q", ("q", "k", "lse")

    index_q: Tensor
    index_k: Tensor  # [batch, keys, 1, D]
    weights: Tensor | None
    indices: Tensor
    attention: Attention
    relu: bool
    stride: int
    pool: int
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None  # the index keys'
    key_ranges: Tensor | None
    deterministic: bool
    backend: str

    @property
    def layout(self) -> KeyLayout:
        sizes = self.index_q.shape[0], self.index_q.shape[1], self.index_k.shape[0], self.index_k.shape[1]
        return KeyLayout(*sizes, self.cu_seqlens, self.cu_seqlens_k, self.key_ranges, stride=self.stride)

    @property
    def packings(self) -> list[sequences.Packing]:
        if self.cu_seqlens is None:
            return []
        return [
            sequences.Packing("cu_seqlens", self.index_q.shape[1], {"out": 1, "slopes": 1, "index_q": 1, "weights": 1}),
            sequences.Packing("cu_seqlens_k", self.index_k.shape[1], {"index_k": 1}),
        ]

    def new_results(self) -> list[Tensor]:
        """Each query's and group's divergence, and its derivative by the scores of the keys on that key list."""
        *lists, count = self.indices.shape
        return [self.index_q.new_empty(x, dtype=wide(self.index_q)) for x in (lists, (*lists, count * self.pool))]

    def check_extent(self) -> None:
        self.layout.check_extent()

    def check_values(self) -> None:
        if self.index_q.is_cpu:
            sequences.check_packings(self)
            listing.check_values("indices", self.indices, spans.spans_of(self.layout, self.index_q.device), self.pool)

    def shardings(self) -> list[Sharding]:
        by_head = along(2, "index_q weights indices q k") | {"lse": 1}
        return [*self.by_batch("index_q index_k weights indices q k lse key_ranges out slopes"), by_head]
