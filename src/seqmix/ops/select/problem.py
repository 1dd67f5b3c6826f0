"""A checked call of `select_keys`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqmix.picks import listing, spans
from seqmix.picks.spans import KeyLayout
from seqmix.runtime import protocols, sequences
from seqmix.runtime.protocols import Sharding, along


@dataclass(kw_only=True, eq=False)
class Choice:
    """Which candidates win."""

    count: int
    first: int
    last: int
    within: Tensor | None  # [batch, queries, 1 or groups, picks]
    within_size: int


@dataclass(kw_only=True, eq=False)
class Problem(protocols.Step):
    q: Tensor
    k: Tensor  # [outer, length, 1, D]
    weights: Tensor | None
    choice: Choice
    groups: int
    relu: bool
    stride: int
    pool: int
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None
    key_ranges: Tensor | None
    lengths: Tensor | None
    pages: Tensor | None
    backend: str
    out = None

    @property
    def heads(self) -> int:
        """Of a group."""
        return self.q.shape[2] // self.groups

    @property
    def layout(self) -> KeyLayout:
        return KeyLayout(
            self.q.shape[0], self.q.shape[1], self.k.shape[0], self.k.shape[1], self.cu_seqlens, self.cu_seqlens_k,
            self.key_ranges, self.lengths, self.pages, stride=self.stride,
        )  # fmt: skip

    @property
    def written(self) -> list[Tensor]:
        return []

    @property
    def packings(self) -> list[sequences.Packing]:
        found = sequences.packings(self.cu_seqlens, self.q.shape[1], {"out": 1})
        return found if self.cu_seqlens_k is None else [*found, sequences.Packing("cu_seqlens_k", self.k.shape[1], {})]

    def new_results(self) -> list[Tensor]:
        return [self.q.new_empty((*self.q.shape[:2], self.groups, self.choice.count), dtype=torch.int32)]

    def check_extent(self) -> None:
        self.layout.check_extent()

    def check_values(self) -> None:
        if not self.q.is_cpu:
            return
        sequences.check_packings(self)
        found = spans.spans_of(self.layout, self.q.device)
        spans.check_lengths(self.layout, found)
        if self.choice.within is not None:
            listing.check_values("within", self.choice.within, found, self.pool * self.choice.within_size)
        if self.pages is not None and not (has_pages := spans.have_pages(self.layout, found)).all():
            row = int(found.outer[~has_pages][0])
            raise ValueError(
                f"pages must name a page for all keys in use, got pages[{row}] = {self.pages[row].tolist()}"
            )

    def shardings(self) -> list[Sharding]:
        rows = "q weights within key_ranges lengths out " + ("k" if self.pages is None else "pages")
        return [*self.by_batch(rows), along(2, "q weights within")]
