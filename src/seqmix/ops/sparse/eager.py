"""Sparse attention in PyTorch, which gathers the keys of a band of queries at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops.attention.eager import cache, sinks
from seqmix.ops.sparse.problem import Problem, Queries, Step
from seqmix.picks import listing, spans
from seqmix.runtime.precision import wide, without_autocast
from seqmix.runtime.protocols import Gradients
from seqmix.softmax.kv_cache import FP8


class _Part(NamedTuple):
    """A band of queries, for the heads that share their picks and their key head."""

    at: tuple[int, slice, slice]  # which index [batch, time, heads]
    rows: Tensor  # [queries, keys]
    key_head: int
    q: Tensor
    k: Tensor  # [queries, keys, D]
    v: Tensor
    weights: Tensor  # [queries, heads, keys]
    lse: Tensor
    is_padding: Tensor  # [queries, 1]


def unsupported(p: Queries) -> str | None:
    return None


def _parts(p: Problem | Step) -> Iterator[_Part]:
    heads, group, dtype = p.q.shape[2], p.group, wide(p.q)
    width, alone = p.q.shape[3] + p.values.shape[3] + 2 * group, isinstance(p, Problem) and p.deterministic
    for band in listing.bands(p.layout, p.indices, p.block, width, alone):
        is_padding = band.spans.is_padding[:, None]
        for first in range(0, heads, group):
            number, key_head = first * p.indices.shape[2] // heads, first * p.keys.shape[2] // heads
            at, rows = (*band.tokens, slice(first, first + group)), band.rows[:, number]
            k, v = (spans.gathered(x, rows, key_head).to(dtype) for x in (p.keys, p.values))
            if isinstance(p, Step) and p.keys.dtype == FP8:
                k, v = k * p.cache.key_scale.of(key_head), v * p.cache.value_scale.of(key_head)
            q = p.q[at].to(dtype).masked_fill(is_padding[..., None], 0)
            scores = (q @ k.mT * p.scores.scale_for(p.q)).masked_fill(rows[:, None] < 0, -torch.inf)
            lse = scores.logsumexp(2)
            if p.scores.sinks is not None:
                lse = lse.logaddexp(p.scores.sinks[at[2]].to(dtype))
            lse = lse.masked_fill(~band.is_valid[:, number, None], torch.nan)
            weights = (scores - lse.masked_fill(lse == -torch.inf, 0)[..., None]).exp()
            yield _Part(at, rows, key_head, q, k, v, weights, lse.masked_fill(is_padding, 0), is_padding)


def _attend(p: Problem | Step, out: Tensor, lse: Tensor) -> None:
    for part in _parts(p):
        out[part.at] = (part.weights @ part.v).masked_fill(part.lse.isnan()[..., None], torch.nan).to(out.dtype)
        lse.mT[part.at] = part.lse


@without_autocast
def forward(p: Problem) -> list[Tensor]:
    _attend(p, *(results := p.new_results()))
    return results


@without_autocast
def step(p: Step, out: Tensor, lse: Tensor) -> None:
    cache.append_all(appending := p.appending(), list(cache.sequences(appending)))
    _attend(p, out, lse)


@without_autocast
def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found = {"q": p.new_gradient("q"), "k": p.k.new_zeros(p.k.shape, dtype=wide(p.q))}
    if p.has_own_values:
        found["v"] = p.k.new_zeros(p.values.shape, dtype=wide(p.q))
    row_sums = torch.zeros_like(kept[1])
    for part in _parts(p):
        d_out = grads[0][part.at].to(part.q.dtype)
        d_weights = d_out @ part.v.mT
        sums = (part.weights * d_weights).sum(2) - (0 if grads[1] is None else grads[1].mT[part.at])
        d_scores = (part.weights * (d_weights - sums[..., None]) * p.scores.scale_for(p.q)).masked_fill(
            part.is_padding[..., None], 0
        )
        found["q"][part.at] = (d_scores @ part.k).to(p.q.dtype)
        listing.add_rows(found["k"], part.rows, part.key_head, d_scores.mT @ part.q)
        listing.add_rows(found.get("v", found["k"]), part.rows, part.key_head, part.weights.mT @ d_out)
        row_sums.mT[part.at] = sums.masked_fill(part.is_padding, 0)
    if p.scores.sinks is not None:
        found["sinks"] = sinks.gradient(p.scores.sinks, kept[1], row_sums)
    return found
