"""Attention's scores in PyTorch, for a band of queries at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.attention import dropout
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide


class Band(NamedTuple):
    """Some queries against the keys that any of them sees. Matrices are [batch, heads, rows, columns]."""

    rows: slice
    columns: slice | Tensor
    scores: Tensor  # -inf where masked
    capped: Tensor | None  # tanh(s / softcap)
    distance: Tensor
    kept: Tensor | None


class Batch:
    """Sequences with equal lengths, seen as [batch, heads, tokens, dim] in the wide dtype."""

    def __init__(self, p: Problem, numbers: Tensor, queries: Any, keys: Any) -> None:
        """`queries` and `keys` index the batch and time axes of q and of k."""
        self.p, self.numbers, self.queries, self.keys = p, numbers, queries, keys
        self.q, self.k = self.read(p.q, queries), self.read(p.k, keys)

    def read(self, x: Tensor, where: Any) -> Tensor:
        return x[where].transpose(1, 2).to(wide(x)).contiguous()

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
        height = min(self.p.block_queries or 128, 128) if self.q.is_cpu else 256
        for first in range(0, queries if len(self.numbers) else 0, height):
            rows = slice(first, min(first + height, queries))
            begin = min(max(rows.start + keys - queries - self.p.left, 0), keys)
            yield self._band(rows, slice(begin, max(begin, min(rows.stop + keys - queries + self.p.right, keys))))

    def _band(self, rows: slice, reach: slice) -> Band:
        p, device, heads = self.p, self.q.device, self.q.shape[1]
        i, j = torch.arange(rows.start, rows.stop, device=device), torch.arange(reach.start, reach.stop, device=device)
        columns: slice | Tensor = reach
        allowed = None
        if p.blocks is not None:
            # One more row and column of False stands for everything beyond the mask.
            blocks = torch.nn.functional.pad(self.own(p.blocks), (0, 1, 0, 1))
            allowed = blocks[:, :, (i // p.block_queries).clamp(max=blocks.shape[2] - 1)]
            allowed = allowed[..., (j // p.block_keys).clamp(max=blocks.shape[3] - 1)]
            if self.q.is_cpu:  # elsewhere, counting the keys that are used would stall the device
                used = allowed.flatten(0, 2).any(0)
                allowed, j = allowed[..., used], j[used]
                columns = j
        scores = self.times(self.q[:, :, rows] * p.score_scale, self.k[:, :, columns].mT)
        ahead = j - (i + self.k.shape[2] - self.q.shape[2])[:, None]
        capped = None
        if p.softcap is not None:
            capped = (scores / p.softcap).tanh_()
            scores = capped * p.softcap
        if p.alibi_slopes is not None:
            scores -= self.own(p.alibi_slopes).to(scores.dtype)[..., None, None] * ahead.abs()
        visible = (ahead >= -p.left) & (ahead <= p.right)
        scores.masked_fill_(~(visible if allowed is None else visible & allowed), -torch.inf)
        kept = None
        if p.seed is not None:
            streams = self.numbers[:, None] * heads + torch.arange(heads, device=device)
            kept = dropout.kept(p.seed, streams[..., None, None], i[:, None], j, p.dropout)
        return Band(rows, columns, scores, capped, ahead.abs(), kept)

    def softmax(self, band: Band) -> tuple[Tensor, Tensor]:
        """The weights, and each row's log-sum-exp."""
        p, scores = self.p, band.scores
        sink = scores.new_full((1,), -torch.inf) if p.sinks is None else p.sinks.to(scores.dtype)
        sink = sink[:, None, None].expand(*scores.shape[:3], 1)
        top = torch.maximum(scores.amax(-1, keepdim=True), sink) if scores.shape[3] else sink
        top = top.masked_fill(top == -torch.inf, 0)
        weights = (scores - top).exp_()
        total = weights.sum(-1, keepdim=True) + (sink - top).exp()
        return weights.div_(total.masked_fill(total == 0, 1)), top + total.log()


def batches(p: Problem) -> Iterator[Batch]:
    if p.cu_seqlens is None or p.cu_seqlens_k is None:
        for rows in sequences.rows(p.q.shape[0], p.deterministic):
            yield Batch(p, torch.arange(rows.start, rows.stop, device=p.q.device), rows, rows)
    else:
        packings = (p.cu_seqlens, p.q.shape[1]), (p.cu_seqlens_k, p.k.shape[1])
        for numbers, (queries, keys) in sequences.by_length(*packings, alone=p.deterministic):
            yield Batch(p, numbers, (0, queries), (0, keys))
