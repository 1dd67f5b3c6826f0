"""Attention's scores in PyTorch, for a band of queries at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.attention import dropout
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, widest


class Band(NamedTuple):
    """Some queries against the keys that any of them sees. Matrices are [batch, heads, rows, columns]."""

    rows: slice
    columns: slice | Tensor
    scores: Tensor  # -inf where masked
    derivative: Callable[[], Tensor | float]  # of the scores by the scaled products
    distance: Tensor
    kept: Tensor | None


class Batch:
    """Sequences with equal lengths, seen as [batch, heads, tokens, dim] in the wide dtype."""

    def __init__(self, p: Problem, numbers: Tensor, queries: Any, keys: Any, hides_order: bool) -> None:
        """`queries` and `keys` index the batch and time axes of q and of k.

        Working in float64 `hides_order` of sums from results in 16 bits.
        """
        self.hides_order = hides_order
        self.p, self.numbers, self.queries, self.keys = p, numbers, queries, keys
        self.q = self.read(p.q, queries)
        self.ranges, self.live = self._own_ranges(), None if p.mask.key_mask is None else p.mask.key_mask[keys]
        if self.ranges is not None:
            covered = _covered(self.ranges, self._key_count())
            self.live = covered if self.live is None else self.live & covered
        self.k = self.read_keys(p.k)

    def _key_count(self) -> int:
        return self.p.k.shape[1] if isinstance(self.keys, slice) else self.keys[1].shape[1]

    def _own_ranges(self) -> Tensor | None:
        """`key_ranges` [batch, queries, 2], counted from each sequence's first key and cut to the window."""
        if self.p.mask.key_ranges is None:
            return None
        ranges, keys = self.p.mask.key_ranges[self.queries].long(), self._key_count()
        ranges = ranges.clamp(0, self.p.k.shape[1])
        if not isinstance(self.keys, slice) and keys:
            ranges = ranges - self.keys[1][:, :1, None]
        own = torch.arange(keys - self.q.shape[2], keys, device=ranges.device)
        first = torch.maximum(ranges[..., 0], own - self.p.window.left).clamp(0, keys)
        end = torch.minimum(ranges[..., 1], own + self.p.window.right + 1).clamp(max=keys)
        return torch.stack([first, torch.maximum(end, first)], -1)

    def read_keys(self, x: Tensor) -> Tensor:
        """k or v, with zeros for the keys that no query sees: a product with zero would still spread their NaNs."""
        x = self.read(x, self.keys)
        return x if self.live is None else torch.where(self.live[:, None, :, None], x, 0)

    def read(self, x: Tensor, where: Any) -> Tensor:
        x = x[where].transpose(1, 2)
        return (widest(x) if self.hides_order else x.to(wide(x))).contiguous()

    def write(self, x: Tensor, where: Any, values: Tensor) -> None:
        x[where] = values.transpose(1, 2).to(x.dtype)

    def grouped(self, x: Tensor) -> Tensor:
        """[batch, heads, rows, n] with the heads that share a key head stacked into its rows."""
        return x.unflatten(1, (self.k.shape[1], -1)).flatten(2, 3)

    def times(self, x: Tensor, shared: Tensor) -> Tensor:
        """The product of a matrix per query head with one per key head."""
        return (self.grouped(x) @ shared).view(*x.shape[:3], shared.shape[3])

    def own(self, x: Tensor) -> Tensor:
        """These sequences' part of a tensor that has one entry for each sequence, or one for all."""
        return x if x.shape[0] == 1 else x[self.numbers]

    def bands(self) -> Iterator[Band]:
        queries, keys = self.q.shape[2], self.k.shape[2]
        height = min(self.p.mask.block_queries or 128, 128) if self.q.is_cpu else 256
        for first in range(0, queries if len(self.numbers) else 0, height):
            rows = slice(first, min(first + height, queries))
            begin = min(max(rows.start + keys - queries - self.p.window.left, 0), keys)
            end = min(rows.stop + keys - queries + self.p.window.right, keys)
            if self.ranges is not None and self.q.is_cpu:  # elsewhere, reading them would stall the device
                firsts, ends = self.ranges[:, rows].unbind(-1)
                begin, end = int(firsts.where(firsts < ends, keys).min()), int(ends.where(firsts < ends, 0).max())
            yield self._band(rows, slice(begin, max(begin, end)))

    def _in_blocks(self, rows: slice, seen: slice) -> Tensor:
        """The keys within reach whose blocks any of the rows sees."""
        p = self.p
        assert p.mask.blocks is not None
        own = self.own(
            p.mask.blocks[:, :, rows.start // p.mask.block_queries : (rows.stop - 1) // p.mask.block_queries + 1]
        )
        used = own.flatten(0, 2).any(0).nonzero()
        keys = (used * p.mask.block_keys + torch.arange(min(p.mask.block_keys, seen.stop))).flatten()
        return keys[(keys >= seen.start) & (keys < seen.stop)]

    def _visible(self, rows: slice, i: Tensor, j: Tensor, ahead: Tensor) -> Tensor:
        p = self.p
        visible = (ahead >= -p.window.left) & (ahead <= p.window.right)
        if self.ranges is not None:
            firsts, ends = self.ranges[:, None, rows].split(1, -1)
            visible = (j >= firsts) & (j < ends)
        if self.live is not None:
            visible = visible & self.live[:, None, None, j]
        if p.mask.blocks is not None:
            row, column, (most_rows, most_columns) = (
                i // p.mask.block_queries,
                j // p.mask.block_keys,
                p.mask.blocks.shape[2:],
            )
            visible = visible & (row < most_rows)[:, None] & (column < most_columns)
            if most_rows and most_columns:
                pairs = row.clamp(max=most_rows - 1)[:, None], column.clamp(max=most_columns - 1)
                visible = visible & self.own(p.mask.blocks[:, :, pairs[0], pairs[1]])
        return visible

    def _band(self, rows: slice, seen: slice) -> Band:
        p, device, heads = self.p, self.q.device, self.q.shape[1]
        i = torch.arange(rows.start, rows.stop, device=device)
        columns: slice | Tensor
        if p.mask.blocks is not None and self.q.is_cpu:
            columns = j = self._in_blocks(rows, seen)
        else:
            columns, j = seen, torch.arange(seen.start, seen.stop, device=device)
        scores = self.times(self.q[:, :, rows] * p.score_scale, self.k[:, :, columns].mT)
        ahead = j - (i + self.k.shape[2] - self.q.shape[2])[:, None]
        scores, derivative = p.scores.of_sequences(self.numbers).evaluate(scores, ahead)
        scores.masked_fill_(~self._visible(rows, i, j, ahead), -torch.inf)
        kept = None
        if p.dropout.seed is not None:
            streams = self.numbers[:, None] * heads + torch.arange(heads, device=device)
            kept = dropout.kept(p.dropout.seed, streams[..., None, None], i[:, None], j, p.dropout.probability)
        return Band(rows, columns, scores, derivative, ahead.abs(), kept)

    def softmax(self, band: Band) -> tuple[Tensor, Tensor]:
        """The weights, and each row's log-sum-exp."""
        p, scores = self.p, band.scores
        sink = scores.new_full((1,), -torch.inf) if p.scores.sinks is None else p.scores.sinks.to(scores.dtype)
        sink = sink[:, None, None].expand(*scores.shape[:3], 1)
        row_max = torch.maximum(scores.amax(-1, keepdim=True), sink) if scores.shape[3] else sink
        row_max = row_max.masked_fill(row_max == -torch.inf, 0)
        weights = (scores - row_max).exp_()
        row_sum = weights.sum(-1, keepdim=True) + (sink - row_max).exp()
        return weights.div_(row_sum.masked_fill(row_sum == 0, 1)), row_max + row_sum.log()


def _covered(ranges: Tensor, keys: int) -> Tensor:
    """Which keys [batch, keys] lie in any range."""
    (firsts, ends), changes = ranges.unbind(-1), ranges.new_zeros(len(ranges), keys + 1)
    changes.scatter_add_(1, firsts, torch.ones_like(firsts)).scatter_add_(1, ends, torch.full_like(ends, -1))
    return changes.cumsum(1)[:, :keys] > 0


def batches(p: Problem, hides_order: bool = False) -> Iterator[Batch]:
    if p.cu_seqlens is None or p.cu_seqlens_k is None:
        for rows in sequences.rows(p.q.shape[0], p.deterministic):
            yield Batch(p, torch.arange(rows.start, rows.stop, device=p.q.device), rows, rows, hides_order)
    else:
        for numbers, (queries, keys) in sequences.by_length(p.cu_seqlens, p.cu_seqlens_k, alone=p.deterministic):
            yield Batch(p, numbers, (0, queries), (0, keys), hides_order)
