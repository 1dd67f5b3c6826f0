"""Where each query's keys lie, and how many of them it sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks, sequences


class KeyLayout(NamedTuple):
    """A call's queries and keys, without their heads."""

    batch: int
    queries: int
    outer: int  # the keys' first axis: the batch, or a cache's slots or pages
    length: int  # their second
    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    key_ranges: Tensor | None = None  # [batch, queries, 2]
    lengths: Tensor | None = None  # [sequences]: the tokens in a cache, before those `appended`
    pages: Tensor | None = None
    appended: int = 0  # to each sequence, or -1 for as many as it has queries
    stride: int = 1  # tokens for each key
    causal: bool = True

    @property
    def table_width(self) -> int:
        return 1 if self.pages is None else self.pages.shape[1]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.length * self.table_width

    def check_extent(self) -> None:
        checks.check_extent("q", sequences.count(self.batch, self.cu_seqlens), self.queries)
        checks.check_extent("k", 0, self.capacity * self.stride)
        for name, rows in (("q", self.batch * self.queries), ("k", self.outer * self.length)):
            if rows > checks.MAX_PROGRAMS:
                raise ValueError(f"{name} must have at most {checks.MAX_PROGRAMS} tokens in all, got {rows}")


def checked_packing(
    q: Tensor, k: Tensor, cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None, key_ranges: Tensor | None
) -> Tensor | None:
    """The keys' boundaries."""
    checks.check_integers("key_ranges", key_ranges, q.device, "[batch, queries, 2]", (*q.shape[:2], 2))
    if key_ranges is not None and cu_seqlens is not None:
        raise ValueError("key_ranges already says where each sequence begins, so cu_seqlens must be None, got both")
    return checks.checked_packing(q, k, cu_seqlens, cu_seqlens_k)


class Spans(NamedTuple):
    """Each field is [batch, queries]."""

    outer: Tensor  # the sequence's place on the keys' first axis, or its row of `pages`
    origin: Tensor  # where it begins on their second
    visible: Tensor  # the keys from there that the query sees
    keys: Tensor  # and that an index may name
    is_valid: Tensor
    is_padding: Tensor  # it lies in no sequence


def spans_of(layout: KeyLayout, device: torch.device) -> Spans:
    shape, stride = (layout.batch, layout.queries), layout.stride
    token = torch.arange(layout.queries, device=device).expand(shape)
    outer, origin = torch.arange(layout.batch, device=device)[:, None].expand(shape), torch.zeros_like(token)
    queries, keys, is_valid, is_padding = origin + layout.queries, origin + layout.length, origin == 0, origin != 0
    if layout.cu_seqlens is not None:
        bounds = sequences.canonical(layout.cu_seqlens)
        is_padding = (token < bounds[0]) | (token >= bounds[-1])
        if len(bounds) == 1:
            return Spans(outer, origin, origin, origin, is_valid, is_padding)
        sequence = sequences.owners(bounds, layout.queries)[None]
        token, queries = token - bounds[sequence], bounds.diff()[sequence]
        if layout.cu_seqlens_k is None:
            outer = sequence
        else:
            bounds = sequences.canonical(layout.cu_seqlens_k)
            origin, keys = bounds[sequence], bounds.diff()[sequence]
    if layout.lengths is not None:
        cached = layout.lengths.long()[outer]
        tokens = cached + (queries if layout.appended < 0 else layout.appended)
        is_valid = is_padding | ((cached >= 0) & (tokens >= cached) & (tokens // stride <= layout.capacity))
        keys = tokens // stride
    else:  # the last query is the last token. Only a prompt may end with a key that is missing or unfinished.
        tokens = torch.where(queries > (keys - 1) * stride, queries.minimum((keys + 1) * stride - 1), keys * stride)
    visible = ((tokens - queries + token + 1) // stride).clamp(min=0).minimum(keys) if layout.causal else keys
    if layout.key_ranges is not None:
        origin, end = layout.key_ranges.long().clamp(0, layout.length).unbind(2)
        visible, keys = (end - origin).clamp(min=0), layout.length - origin
    exists = is_valid & ~is_padding
    visible = visible * exists
    if layout.pages is not None:  # a sequence that names no page at all is padding, and sees nothing
        visible = visible * (layout.pages >= 0).any(1)[outer]
    return Spans(outer, origin, visible, keys * exists, is_valid, is_padding)


def rows_of(layout: KeyLayout, outer: Tensor, position: Tensor) -> Tensor:
    """Keys' rows among the keys' first two axes, or -1 where a page is missing."""
    if layout.pages is None:
        return outer * layout.length + position
    page = layout.pages[outer, position // layout.length].long()
    return torch.where((page >= 0) & (page < layout.outer), page * layout.length + position % layout.length, -1)


def have_pages(layout: KeyLayout, spans: Spans) -> Tensor:
    """Whether all the keys that each query sees have pages."""
    if layout.pages is None or len(layout.pages) == 0:
        return spans.visible >= 0
    whole = ((layout.pages >= 0) & (layout.pages < layout.outer)).cumprod(1).sum(1) * layout.length
    return spans.visible <= whole[spans.outer]


def gathered(x: Tensor, rows: Tensor, head: int) -> Tensor:
    """One head of these rows of `x` [outer, length, heads, channels], with zeros where a row is -1."""
    if x.shape[0] * x.shape[1] == 0:
        return x.new_zeros(*rows.shape, x.shape[3])
    places, bits = rows.clamp(min=0), x.view(torch.uint8) if x.element_size() == 1 else x
    found = bits[places // x.shape[1], places % x.shape[1], head]
    return found.masked_fill_(rows[..., None] < 0, 0).view(x.dtype)


def check_lengths(layout: KeyLayout, spans: Spans) -> None:
    """On the CPU."""
    if layout.lengths is not None and not spans.is_valid.all():
        limit = (layout.capacity + 1) * layout.stride - 1
        raise ValueError(f"lengths must be from 0 to {limit}, got {layout.lengths.tolist()}")
