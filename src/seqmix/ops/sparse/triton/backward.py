"""The backward on a key list. A program finds dQ for a tile of one query's heads, and scatters their dK and dV."""

from collections.abc import Sequence
from dataclasses import replace

import triton.language as tl

from seqmix.ops.attention.triton import gathered, parameters, parts
from seqmix.ops.sparse.problem import Problem
from seqmix.ops.sparse.triton import config
from seqmix.picks.triton import scattering
from seqmix.picks.triton.listing import list_keys, load_rows
from seqmix.picks.triton.spans import INVALID, PADDING
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.softmax.triton.kv_cache import rows_at


@kernel("seqmix_sparse_attention_backward", *config.SIZES)
def _differentiate(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    out: tl.tensor, out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, lse: tl.tensor, d_lse: tl.tensor,
    key_lists: tl.tensor, counts: tl.tensor, width: tl.tensor, scale: tl.tensor, d_q: tl.tensor, delta: tl.tensor,
    k_totals: tl.tensor, k_peaks: tl.tensor, v_totals: tl.tensor, v_peaks: tl.tensor, queries: tl.tensor,
    heads: tl.tensor, groups: tl.tensor, key_heads: tl.tensor, length: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Without `v_totals`, dV goes to the keys' first channels."""
    sizes = queries, heads, groups, key_heads
    batch, token, head, is_head, key_head, number = config.assign(tl.program_id(0), sizes, cfg)
    count = tl.load(counts + number)
    if count == PADDING:
        return
    q_tile = gathered.load_parts(q, q_strides, batch, token, head, is_head, cfg)
    in_value, at = tl.arange(0, cfg.values)[None, :] < cfg.value_size, (batch * heads + head) * queries + token
    d_o = tl.load(rows_at(d_out, d_out_strides, batch, token, head, cfg.values), is_head & in_value, other=0.0)
    o = tl.load(rows_at(out, out_strides, batch, token, head, cfg.values), is_head & in_value, other=0.0)
    row_sums = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)[:, None]
    if d_lse is not None:
        row_sums -= tl.load(d_lse + at, is_head, other=0.0)
    if delta is not None:
        tl.store(delta + at, row_sums, is_head)
    logs = tl.load(lse + at, is_head, other=float("inf")) * LOG2_E
    logs = tl.where(logs == float("-inf"), float("inf"), logs)
    sums = parts.zeros(cfg.rows, cfg.key_size)
    for first in range(0, count, cfg.inner):
        page, within, exists = load_rows(key_lists + number * width, first, count, length, cfg)
        k_tile, v_tile = gathered.load_keys(
            (k, k_strides, v, v_strides), page, within, key_head, exists, d_o.dtype, cfg
        )
        counts_pair = is_head & (first + tl.arange(0, cfg.inner)[None, :] < count)
        weights = tl.exp2(parts.pair_products(q_tile, k_tile, cfg) * (scale * LOG2_E) - logs)
        weights = tl.where(counts_pair, weights, 0.0)
        d_weights = tl.dot(d_o, tl.trans(v_tile), input_precision=cfg.precision)
        d_scores = tl.where(counts_pair, weights * (d_weights - row_sums), 0.0).to(d_o.dtype)
        if cfg.phase != "peaks":
            sums = parts.add_weighted(sums, d_scores, k_tile, cfg)
        row, by_key = (page * length + within) * key_heads + key_head, tl.trans(weights.to(d_o.dtype))
        joins: tl.constexpr = v_totals is None and cfg.values == cfg.first_part
        for i in tl.static_range(len(q_tile)):
            terms = tl.dot(tl.trans(d_scores), q_tile[i], input_precision=cfg.precision) * scale
            if joins and i == 0:
                terms = tl.dot(by_key, d_o, terms, input_precision=cfg.precision)
            scattering.add(
                k_totals, k_peaks, row, exists, terms, i * cfg.first_part, cfg.key_size, cfg.key_size, cfg.phase
            )
        if not joins:
            terms = tl.dot(by_key, d_o, input_precision=cfg.precision)
            if v_totals is None:
                scattering.add(k_totals, k_peaks, row, exists, terms, 0, cfg.value_size, cfg.key_size, cfg.phase)
            else:
                scattering.add(v_totals, v_peaks, row, exists, terms, 0, cfg.value_size, cfg.value_size, cfg.phase)
    if cfg.phase != "peaks":
        factor = tl.where(count == INVALID, float("nan"), scale)
        target = d_q + ((batch * queries + token) * heads + head) * cfg.key_size
        for i in tl.static_range(len(sums)):
            channel = i * cfg.first_part + tl.arange(0, sums[i].shape[1])[None, :]
            tl.store(target + channel, sums[i] * factor, is_head & (channel < cfg.key_size))


def scatter(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    lists, cfg = list_keys(plan, p.layout, p.indices, p.block), config.choose(plan.gpu, p, backward=True)
    found: Arrays = {"q": p.new_gradient("q")}
    scattered = {"k": p.k, "v": p.values} if p.has_own_values else {"k": p.k}
    sums = {name: scattering.new_sums(plan, x, p.deterministic) for name, x in scattered.items()}
    lse = plan.dense(kept[1])
    delta = None if p.scores.sinks is None else plan.new("delta", lse.shape)
    arguments = config.arguments(p, lists) | {"k": p.k, "v": p.values, "out": kept[0], "d_out": grads[0], "lse": lse}
    arguments |= {"d_lse": plan.dense(grads[1]), "scale": p.scores.scale_for(p.q), "d_q": found["q"], "delta": delta}
    for name in "kv":
        arguments[f"{name}_totals"], arguments[f"{name}_peaks"] = sums.get(name, (None, None))
    for phase in scattering.passes(p.deterministic):
        plan.launch(_differentiate, config.programs(p, cfg), replace(cfg, phase=phase), **arguments)
    found |= {name: scattering.finish(plan, own, p.new_gradient(name)) for name, own in sums.items()}
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p.on_all_keys(p.k, p.values), lse, delta)
    return found
