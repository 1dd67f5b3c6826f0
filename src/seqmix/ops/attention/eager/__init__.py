"""Attention in PyTorch, a band of queries at a time, so that memory is linear in the length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqmix.ops.attention.eager import cache, fused, sinks
from seqmix.ops.attention.eager.scores import batches
from seqmix.ops.attention.problem import Problem, Step
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, without_autocast
from seqmix.runtime.protocols import Gradients


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Step) and p.exact and (p.q.element_size(), p.cache.k_cache.element_size()) != (2, 2):
        return f"it gives training's bits only in 16 bits, got {p.q.dtype} and a cache in {p.cache.k_cache.dtype}"
    return None


@without_autocast
def forward(p: Problem) -> list[Tensor]:
    if fused.serves(p):
        return fused.forward(p)
    out, lse = (x.zero_() for x in p.new_results())
    for batch in batches(p, hides_order=p.deterministic and p.q.element_size() == 2):
        v = batch.read_keys(p.v)
        rows = v.new_empty(*batch.q.shape[:3], v.shape[3])
        sums = v.new_empty(*batch.q.shape[:3], 1)
        for band in batch.bands():
            weights, sums[:, :, band.rows] = batch.softmax(band)
            if band.kept is not None:
                weights.mul_(band.kept).div_(1 - p.dropout.probability)
            rows[:, :, band.rows] = batch.times(weights, v[:, :, band.columns])
        batch.write(out, batch.queries, rows)
        batch.write(lse.mT, batch.queries, sums[..., 0])
    return [out, lse]


@without_autocast
def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    out, lse = kept
    if grads[1] is None and fused.serves(p):
        return fused.backward(p, out, lse, grads[0])
    found = {name: p.new_gradient(name).zero_() for name in "qkv"}
    row_sums = torch.zeros_like(lse)
    d_slopes = lse.new_zeros(sequences.count(p.q.shape[0], p.cu_seqlens), p.q.shape[2])
    for batch in batches(p):
        q, k, v, d_out = batch.q, batch.k, batch.read_keys(p.v), batch.read(grads[0], batch.queries)
        sums = d_out.new_zeros(*q.shape[:3]) if grads[1] is None else -batch.read(grads[1].mT, batch.queries)
        d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for band in batch.bands():
            rows, columns = band.rows, band.columns
            weights, _ = batch.softmax(band)
            used = weights if band.kept is None else weights * band.kept / (1 - p.dropout.probability)
            d_v[:, :, columns] += batch.grouped(used).mT @ batch.grouped(d_out[:, :, rows])
            d_scores = batch.times(d_out[:, :, rows], v[:, :, columns].mT).mul_(used)
            sums[:, :, rows] += d_scores.sum(-1)
            d_scores -= weights * sums[:, :, rows, None]
            if p.scores.alibi_slopes is not None:
                d_slopes[batch.numbers] -= (d_scores * band.distance).sum((2, 3))
            d_scores *= p.score_scale * band.derivative()
            d_q[:, :, rows] = batch.times(d_scores, k[:, :, columns])
            d_k[:, :, columns] += batch.grouped(d_scores).mT @ batch.grouped(q[:, :, rows])
        batch.write(found["q"], batch.queries, d_q)
        batch.write(found["k"], batch.keys, d_k)
        batch.write(found["v"], batch.keys, d_v)
        batch.write(row_sums.mT, batch.queries, sums)
    if p.scores.alibi_slopes is not None:
        found["alibi_slopes"] = d_slopes.sum(0, keepdim=True) if p.scores.alibi_slopes.shape[0] == 1 else d_slopes
    if p.scores.sinks is not None:
        found["sinks"] = sinks.gradient(p.scores.sinks, lse, row_sums)
    return found


def step(p: Step, out: Tensor, lse: Tensor) -> None:
    """A sequence at a time, with its lengths and pages read on the host."""
    if p.cu_seqlens is not None:
        out.zero_()
        lse.zero_()
    cached = list(cache.sequences(p))
    cache.append_all(p, cached)
    for sequence in cached:
        if not (sequence.fits and sequence.has_pages()):
            out[sequence.tokens], lse.mT[sequence.tokens] = torch.nan, torch.nan
            continue
        own_out, own_lse = forward(sequence.problem())
        out[sequence.tokens], lse.mT[sequence.tokens] = own_out, own_lse.mT


@torch.no_grad()
@without_autocast
def probabilities(p: Problem) -> tuple[Tensor, Tensor]:
    """The weights before dropout, and which were kept, each [sequences, heads, most queries, most keys].

    A pair that is masked or padding has weight 0 and counts as kept.
    """
    p, _ = sequences.with_canonical_boundaries(p)  # with invalid ones, no pair is left
    groups = list(batches(p))
    queries, keys = max([b.q.shape[2] for b in groups], default=0), max([b.k.shape[2] for b in groups], default=0)
    weights = p.q.new_zeros(sequences.count(p.q.shape[0], p.cu_seqlens), p.q.shape[2], queries, keys, dtype=wide(p.q))
    kept = torch.ones_like(weights, dtype=torch.bool)
    for batch in groups:
        own_weights, own_kept = weights[batch.numbers], kept[batch.numbers]
        for band in batch.bands():
            own_weights[:, :, band.rows, band.columns] = batch.softmax(band)[0]
            if band.kept is not None:
                own_kept[:, :, band.rows, band.columns] = band.kept | (band.scores == -torch.inf)
        weights[batch.numbers], kept[batch.numbers] = own_weights, own_kept
    return weights, kept
