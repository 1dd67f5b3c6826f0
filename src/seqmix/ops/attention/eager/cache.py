"""One sequence of a step, and its keys in the cache."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from seqmix.ops.attention.problem import Problem, Step
from seqmix.runtime.precision import wide
from seqmix.softmax.kv_cache import FP8


class CachedSequence:
    """`tokens` indexes its queries and its new keys along [batch, time]."""

    def __init__(self, p: Step, number: int, start: int, length: int, tokens: tuple[slice, slice]) -> None:
        self.p, self.number, self.start, self.length, self.tokens = p, number, start, length, tokens
        self.total = length + (0 if p.cache.k is None else p.cache.k[tokens].shape[1])
        self.fits = 0 <= length and self.total <= p.cache.capacity
        self.sides = (
            (p.cache.k_cache, p.cache.k, *p.cache.key_scale),
            (p.cache.v_cache, p.cache.v, *p.cache.value_scale),
        )

    def append(self) -> Tensor:
        """Returns the places that it wrote, as rows of a flattened cache."""
        page, place, exists = self._find(self.length)
        for cache, x, scales, factor in self.sides:
            if x is None:
                continue
            rows = x[self.tokens][0, exists]
            if cache.dtype == FP8:
                largest = torch.finfo(FP8).max
                rows = (rows.float() / _scale(scales, factor)).clamp(-largest, largest).to(FP8)
            _indexable(cache)[page[exists], place[exists]] = _indexable(rows)
        return (page * self.p.cache.k_cache.shape[1] + place)[exists]

    def has_pages(self) -> bool:
        """Whether every key in use has a page, or else the sequence names none, and is padding."""
        exists = self._find(min(self._first_seen(), self.length))[2]
        return self.p.cache.pages is None or bool(exists.all() or (self.p.cache.pages[self.number] < 0).all())

    def _first_seen(self) -> int:
        queries = self.p.q[self.tokens].shape[1]
        return min(max(self.start, self.total - queries - self.p.window.left, 0), self.total)

    def problem(self) -> Problem:
        """Attention to the keys that its queries may see."""
        p, q = self.p, self.p.q[self.tokens]
        page, place, exists = self._find(self._first_seen())
        if p.key_mask is not None:
            exists &= p.key_mask[self.number, self.total - len(exists) : self.total]
        q, gathered = q.to(wide(q)) if p.cache.k_cache.dtype == FP8 else q, []
        for cache, _, scales, factor in self.sides:
            gathered.append(rows := q.new_zeros(1, len(page), *cache.shape[2:]))
            rows[0, exists] = _indexable(cache)[page[exists], place[exists]].view(cache.dtype).to(q.dtype)
            if cache.dtype == FP8:
                rows *= _scale(scales, factor)
        scores = p.scores.of_sequences(slice(self.number, self.number + 1))
        return p.dense(q, gathered[0], gathered[1], scores, None if exists.all() else exists[None])

    def _find(self, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """For its keys from `first` on: their pages, their places in them, and which of those pages exist."""
        p, position = self.p, torch.arange(first, self.total, device=self.p.q.device)
        count, page_size = p.cache.k_cache.shape[:2]
        page = (
            torch.full_like(position, self.number)
            if p.cache.pages is None
            else p.cache.pages[self.number, position // page_size]
        )
        return page.long(), position % page_size, (page >= 0) & (page < count)


def append_all(p: Step, sequences: list[CachedSequence]) -> None:
    """A place that the page table gives to two new keys becomes NaN."""
    if written := [sequence.append() for sequence in sequences if sequence.fits]:
        places, counts = torch.cat(written).unique(return_counts=True)
        contested, page_size = places[counts > 1], p.cache.k_cache.shape[1]
        if len(contested):
            nan = torch.tensor(torch.nan, device=p.q.device).to(p.cache.k_cache.dtype)
            _indexable(p.cache.k_cache)[contested // page_size, contested % page_size] = _indexable(nan)


def sequences(p: Step) -> Iterator[CachedSequence]:
    starts = [0] * len(p.cache.lengths) if p.cache.starts is None else p.cache.starts.tolist()
    tokens = [(slice(i, i + 1), slice(None)) for i in range(len(starts))]
    if p.cu_seqlens is not None:
        tokens = [(slice(1), slice(*span)) for span in pairwise(p.cu_seqlens.tolist())]
    return (CachedSequence(p, i, *own) for i, own in enumerate(zip(starts, p.cache.lengths.tolist(), tokens)))


def _scale(scales: Tensor | None, factor: float) -> Tensor | float:
    return factor if scales is None else scales.float()[:, None]


def _indexable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == FP8 else x
