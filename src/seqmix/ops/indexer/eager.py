"""The indexer's loss in PyTorch, which gathers the keys of a band of queries at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops.indexer import reference
from seqmix.ops.indexer.problem import Problem
from seqmix.picks import listing, spans
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, without_autocast
from seqmix.runtime.protocols import Gradients


class _Part(NamedTuple):
    """A band of queries, for one group."""

    band: listing.Band
    group: int
    at: tuple[int, slice, slice]  # which index [batch, time, index heads]
    q: Tensor
    k: Tensor  # [queries, keys, D]
    weights: Tensor  # [queries, heads, 1]
    terms: Tensor  # [queries, heads, keys]: the products, after any ReLU


def unsupported(p: Problem) -> str | None:
    return None


def _parts(p: Problem) -> Iterator[_Part]:
    dtype, heads, attention = wide(p.index_q), p.index_q.shape[2] // p.indices.shape[2], p.attention
    width = p.index_q.shape[3] + heads + attention.ratio * (attention.q.shape[3] + attention.q.shape[2])
    for band in listing.bands(p.layout, p.indices, p.pool, width, p.deterministic):
        is_padding = band.spans.is_padding[:, None, None]
        for group in range(p.indices.shape[2]):
            at = *band.tokens, slice(group * heads, (group + 1) * heads)
            q, k = (
                p.index_q[at].to(dtype).masked_fill(is_padding, 0),
                spans.gathered(p.index_k, band.rows[:, group], 0).to(dtype),
            )
            weights = (
                q.new_ones(1, 1, 1)
                if p.weights is None
                else p.weights[at][..., None].to(dtype).masked_fill(is_padding, 0)
            )
            yield _Part(band, group, at, q, k, weights, (q @ k.mT).relu() if p.relu else q @ k.mT)


def _targets(p: Problem, band: listing.Band, group: int) -> Tensor:
    """Attention's weights, summed over a group's heads and over the keys that an index key stands for."""
    attention, rows, dtype = p.attention, band.rows[:, group], wide(p.index_q)
    (_, tokens, heads, _), key_heads = attention.q.shape, attention.k.shape[2]
    if attention.ratio > 1:
        first: Tensor | int = band.tokens[0] * tokens
        if p.cu_seqlens is not None:
            first = p.cu_seqlens[sequences.owners(p.cu_seqlens, tokens)[band.tokens[1]], None, None]
        key = rows - (band.spans.outer * p.index_k.shape[1] + band.spans.origin)[:, None]
        own = first + key[..., None] * attention.ratio + torch.arange(attention.ratio, device=rows.device)
        rows = own.masked_fill((rows[..., None] < 0) | (own >= len(attention.k) * tokens), -1).flatten(1)
    of_group = heads // p.indices.shape[2]
    together, sums = math.gcd(of_group, heads // key_heads), torch.zeros_like(rows, dtype=dtype)
    for head in range(group * of_group, (group + 1) * of_group, together):
        at = *band.tokens, slice(head, head + together)
        scores = attention.q[at].to(dtype) @ spans.gathered(attention.k, rows, head * key_heads // heads).to(dtype).mT
        sums += (scores * attention.scale - attention.lse.mT[at][..., None]).exp().sum(1)
    return sums.masked_fill(rows < 0, 0).unflatten(1, (-1, attention.ratio)).sum(2)


@without_autocast
def forward(p: Problem) -> list[Tensor]:
    losses, slopes = p.new_results()
    for part in _parts(p):
        at, is_picked = (*part.band.tokens, part.group), part.band.rows[:, part.group] >= 0
        scores, targets = (part.terms * part.weights).sum(1), _targets(p, part.band, part.group)
        is_invalid = ~part.band.is_valid[:, part.group]
        losses[at] = reference.divergence(scores, targets, is_picked).masked_fill(is_invalid, torch.nan)
        total, own = targets.sum(1, keepdim=True), scores.masked_fill(~is_picked, -torch.inf).softmax(1)
        slopes[at] = (
            (own - targets / total)
            .masked_fill(~is_picked | (total == 0), 0)
            .masked_fill(is_invalid[:, None], torch.nan)
        )
    return [losses, slopes]


@without_autocast
def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name) for name in p.differentiable}
    found["index_k"] = found["index_k"].to(wide(p.index_q)).zero_()
    for part in _parts(p):
        at = *part.band.tokens, part.group
        slopes = (kept[1][at] * grads[0][at][:, None]).masked_fill(part.band.spans.is_padding[:, None], 0)[:, None]
        d_products = slopes * part.weights * (part.terms > 0 if p.relu else torch.ones_like(part.terms))
        found["index_q"][part.at] = (d_products @ part.k).to(p.index_q.dtype)
        listing.add_rows(found["index_k"], part.band.rows[:, part.group], 0, d_products.mT @ part.q)
        if p.weights is not None:
            found["weights"][part.at] = (slopes * part.terms).sum(2).to(p.weights.dtype)
    return found
