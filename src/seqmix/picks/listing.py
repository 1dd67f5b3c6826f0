"""Key lists in PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.picks.spans import KeyLayout, Spans, rows_of, spans_of
from seqmix.runtime import checks

MAX_LISTED = 2**24  # keys of one query
_BAND_ELEMENTS = 2**24  # of the keys that are gathered at once


class Band(NamedTuple):
    """The key lists of some queries of one row of the batch."""

    tokens: tuple[int, slice]  # which index [batch, time]
    rows: Tensor  # [queries, groups, keys], with -1 for none
    is_valid: Tensor  # [queries, groups]
    spans: Spans  # [queries]


def check_indices(name: str, indices: Tensor, q: Tensor, block: int) -> None:
    checks.check_tensor(name, indices, q.device)
    if indices.dim() != 4 or indices.shape[2] == 0 or q.shape[2] % indices.shape[2]:
        needed = f"[batch, queries, groups, picks], with groups dividing the {q.shape[2]} heads"
        raise ValueError(f"{name} must have shape {needed}, got {list(indices.shape)}")
    meaning = "[batch, queries, groups, picks]"
    checks.check_integers(name, indices, q.device, meaning, (*q.shape[:2], *indices.shape[2:]))
    if not torch.compiler.is_compiling() and indices.shape[3] * block > MAX_LISTED:
        raise ValueError(f"{name} must name at most {MAX_LISTED} keys for a query, got {indices.shape[3]} x {block}")


def out_of_range(indices: Tensor, keys: Tensor, block: int) -> Tensor:
    """`keys` lacks the last two axes of `indices`."""
    return (indices < -1) | (indices >= (keys[..., None, None] + block - 1) // block)


def check_values(name: str, indices: Tensor, spans: Spans, block: int) -> None:
    """On the CPU."""
    bad = out_of_range(indices, spans.keys, block) & ~spans.is_padding[..., None, None]
    if bad.any():
        place = bad.nonzero()[0].tolist()
        limit = -(-int(spans.keys[place[0], place[1]]) // block)
        raise ValueError(f"{name} must be -1, or from 0 to below {limit}, got {name}{place} = {indices[tuple(place)]}")


def bands(layout: KeyLayout, indices: Tensor, block: int, width: int, alone: bool = False) -> Iterator[Band]:
    """`width` counts the elements that the caller holds for each listed key. With `alone`, a band is one query."""
    spans, offsets = spans_of(layout, indices.device), torch.arange(block, device=indices.device)
    size = 1 if alone else max(_BAND_ELEMENTS // max(indices.shape[3] * block * width, 1), 1)
    for row in range(layout.batch):
        for first in range(0, layout.queries, size):
            tokens = row, slice(first, first + size)
            own, picks = Spans(*(x[tokens] for x in spans)), indices[tokens].long().sort(2).values
            bad = out_of_range(picks, own.keys, block)
            picks = picks.masked_fill(bad | (picks == picks.roll(1, 2)) & _after_first(picks), -1)
            keys = (picks[..., None] * block + offsets).flatten(2)
            seen = (keys >= 0) & (keys < own.visible[:, None, None])
            rows = torch.full_like(keys, -1)
            if layout.capacity:
                rows = rows_of(layout, own.outer[:, None, None], (own.origin[:, None, None] + keys) * seen)
            is_valid = own.is_valid[:, None] & ~bad.any(2) & ~(seen & (rows < 0)).any(2)
            yield Band(tokens, rows.masked_fill(~seen, -1), is_valid | own.is_padding[:, None], own)


def _after_first(picks: Tensor) -> Tensor:
    return torch.arange(picks.shape[2], device=picks.device) > 0


def add_rows(sums: Tensor, rows: Tensor, head: int, terms: Tensor) -> None:
    """Add `terms` to one head of these rows of `sums` [outer, length, heads, channels], in a fixed order."""
    flat, listed = sums.flatten(0, 1)[:, head, : terms.shape[-1]], rows >= 0
    if flat.is_cpu:
        flat.index_add_(0, rows[listed], terms[listed])
    else:
        flat.index_put_((rows[listed],), terms[listed], accumulate=True)
