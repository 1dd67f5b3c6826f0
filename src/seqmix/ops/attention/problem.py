"""A checked call of attention."""

from typing import NamedTuple

from torch import Tensor

from seqmix.runtime import sequences
from seqmix.runtime.operator import present
from seqmix.runtime.precision import wide

# A side of the window that no sequence reaches. Sums of it with two lengths still fit in 32 bits.
UNLIMITED = 2**29


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None  # [1 or sequences, heads]
    sinks: Tensor | None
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

    def check_values(self) -> None:
        if self.cu_seqlens is None or self.cu_seqlens_k is None or not self.q.is_cpu:
            return
        sequences.check_boundaries("cu_seqlens", self.cu_seqlens, self.q.shape[1])
        sequences.check_boundaries("cu_seqlens_k", self.cu_seqlens_k, self.k.shape[1])
        if self.blocks is not None:
            longest = [max(bounds.diff().tolist(), default=0) for bounds in (self.cu_seqlens, self.cu_seqlens_k)]
            covered = [self.blocks.shape[2] * self.block_queries, self.blocks.shape[3] * self.block_keys]
            if longest[0] > covered[0] or longest[1] > covered[1]:
                raise ValueError(
                    f"block_mask must cover the longest sequence's {longest} queries and keys, got {covered}"
                )
