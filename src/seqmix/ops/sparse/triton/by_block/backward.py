"""The backward by block of keys. A work tile sums its dK and dV in registers, and adds to dQ with atomics."""

from collections.abc import Sequence
from dataclasses import replace

import triton.language as tl

from seqmix.ops.attention.triton import parameters
from seqmix.ops.sparse.problem import Problem
from seqmix.ops.sparse.triton.by_block import inverting
from seqmix.ops.sparse.triton.by_block.inverting import Inverse
from seqmix.picks.triton import scattering
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.softmax.triton.kv_cache import rows_at


@kernel("seqmix_sparse_attention_block_prepare", "turn", "tokens", "heads")
def _prepare(
    inverse: Inverse, turn: tl.tensor, out: tl.tensor, out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple,
    lse: tl.tensor, d_lse: tl.tensor, delta: tl.tensor, statistics: tl.tensor, q_totals: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Zero `q_totals` [size, heads, D], and write `statistics` [size, heads, 2]: the lse in base 2, and delta."""
    own, query, head, exists, _ = inverting.query_of_program(inverse, turn, heads, cfg)
    batch, token, row = query // tokens, query % tokens, own * heads + head
    inside, at = exists & (tl.arange(0, cfg.values)[None, :] < cfg.value_size), (batch * heads + head) * tokens + token
    o = tl.load(rows_at(out, out_strides, batch, token, head, cfg.values), inside, other=0.0)
    d_o = tl.load(rows_at(d_out, d_out_strides, batch, token, head, cfg.values), inside, other=0.0)
    row_sums = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)[:, None]
    if d_lse is not None:
        row_sums -= tl.load(d_lse + at, exists, other=0.0)
    if delta is not None:
        tl.store(delta + at, row_sums, exists)
    logs = tl.load(lse + at, exists, other=0.0) * LOG2_E
    tl.store(statistics + 2 * row, tl.where(logs == float("-inf"), float("inf"), logs), exists)
    tl.store(statistics + 2 * row + 1, row_sums, exists)
    channel = tl.arange(0, cfg.keys)[None, :]
    tl.store(q_totals + row * cfg.key_size + channel, 0.0, exists & (channel < cfg.key_size))


@kernel("seqmix_sparse_attention_block_backward", "turn", "tokens", "heads", "key_heads", "length")
def _differentiate(
    inverse: Inverse, turn: tl.tensor, q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, statistics: tl.tensor,
    q_totals: tl.tensor, k_totals: tl.tensor, v_totals: tl.tensor, scale: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, key_heads: tl.tensor, length: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are [keys, rows]."""
    if not inverting.has_work_tile(inverse, turn, heads, cfg):
        return
    work, outer, token, is_seen = inverting.work_tile(inverse, heads, cfg)
    key_head, channel = (work[2] // (heads // key_heads)).to(tl.int64), tl.arange(0, cfg.keys)[None, :]
    in_key, in_value = channel < cfg.key_size, tl.arange(0, cfg.values)[None, :] < cfg.value_size
    k_tile = tl.load(rows_at(k, k_strides, outer, token, key_head, cfg.keys), is_seen & in_key, other=0.0)
    v_tile = tl.load(rows_at(v, v_strides, outer, token, key_head, cfg.values), is_seen & in_value, other=0.0)
    d_k, d_v = tl.zeros([cfg.inner, cfg.keys], tl.float32), tl.zeros([cfg.inner, cfg.values], tl.float32)
    first_token = turn * inverse.size - outer * tokens
    for first in range(0, work[1], cfg.rows):
        exists, head, own, visible, _place = inverting.rows_of(work, first, cfg)
        row, own_token, own_head = own * heads + head, (first_token + own)[:, None], head.to(tl.int64)[:, None]
        q_tile = tl.load(
            rows_at(q, q_strides, outer, own_token, own_head, cfg.keys), exists[:, None] & in_key, other=0.0
        )
        at = rows_at(d_out, d_out_strides, outer, own_token, own_head, cfg.values)
        d_o = tl.load(at, exists[:, None] & in_value, other=0.0)
        logs, delta = (
            tl.load(statistics + 2 * row, exists, other=0.0),
            tl.load(statistics + 2 * row + 1, exists, other=0.0),
        )
        counts = tl.arange(0, cfg.inner)[:, None] < visible[None, :]
        weights = tl.where(counts, tl.exp2(tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - logs[None, :]), 0.0)
        d_v = tl.dot(weights.to(d_o.dtype), d_o, d_v)
        d_scores = tl.where(counts, weights * (tl.dot(v_tile, tl.trans(d_o)) - delta[None, :]), 0.0).to(d_o.dtype)
        d_k = tl.dot(d_scores, q_tile, d_k)
        target = q_totals + row[:, None] * cfg.key_size + channel
        tl.atomic_add(target, tl.dot(tl.trans(d_scores), k_tile), exists[:, None] & in_key, sem="relaxed")
    key_row = (outer * length + token) * key_heads + key_head
    scattering.add(k_totals, None, key_row, is_seen, d_k * scale, 0, cfg.key_size, cfg.key_size, "floats")
    scattering.add(v_totals, None, key_row, is_seen, d_v, 0, cfg.value_size, cfg.value_size, "floats")


@kernel("seqmix_sparse_attention_block_finish", "turn", "heads")
def _finish(
    inverse: Inverse, turn: tl.tensor, q_totals: tl.tensor, d_q: tl.tensor, scale: tl.tensor, heads: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    own, query, head, exists, is_invalid = inverting.query_of_program(inverse, turn, heads, cfg)
    channel = tl.arange(0, cfg.keys)[None, :]
    inside = exists & (channel < cfg.key_size)
    totals = tl.load(q_totals + (own * heads + head) * cfg.key_size + channel, inside)
    factor = tl.where(is_invalid, float("nan"), scale)
    tl.store(d_q + (query * heads + head) * cfg.key_size + channel, totals * factor, inside)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    heads, lse, cfg = p.q.shape[2], plan.dense(kept[1]), inverting.config_of(p, 64 if plan.gpu.roomy else 32)
    tiles = replace(cfg, warps=8 if cfg.inner * (cfg.keys + cfg.values) > 2**13 else 4, stages=1 + plan.gpu.roomy)
    inverter, scale = inverting.Inverter(plan, p, 4 * heads * cfg.key_size), p.scores.scale_for(p.q)
    found: Arrays = {"q": p.new_gradient("q")}
    sums = {name: scattering.new_sums(plan, x, False) for name, x in (("k", p.k), ("v", p.values))}
    delta, d_lse = None if p.scores.sinks is None else plan.new("delta", lse.shape), plan.dense(grads[1])
    size, by_query = inverter.inverse.size, inverter.query_programs(cfg)
    totals = {"inverse": inverter.inverse, "q_totals": plan.new("q_totals", (size, heads, cfg.key_size))}
    shared = totals | inverter.sizes | {"statistics": plan.new("statistics", (size, heads, 2)), "d_out": grads[0]}
    with plan.repeated(inverter.turns) as turn:
        inverter.invert(turn, cfg)
        plan.launch(_prepare, by_query, cfg, **shared, turn=turn, out=kept[0], lse=lse, d_lse=d_lse, delta=delta)
        plan.launch(
            _differentiate, inverter.programs, tiles, **shared, turn=turn, q=p.q,
            k=p.k, v=p.values, k_totals=sums["k"].totals, v_totals=sums["v"].totals, scale=scale,
            key_heads=p.k.shape[2], length=p.k.shape[1],
        )  # fmt: skip
        plan.launch(_finish, by_query, cfg, **totals, turn=turn, d_q=found["q"], scale=scale, heads=heads)
    found |= {name: scattering.finish(plan, own, p.new_gradient(name)) for name, own in sums.items()}
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p.on_all_keys(p.k, p.values), lse, delta)
    return found
