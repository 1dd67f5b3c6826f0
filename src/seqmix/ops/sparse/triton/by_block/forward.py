"""The forward by block of keys. Each entry gets a normalised output and an lse, which a second kernel combines."""

from collections.abc import Callable
from dataclasses import replace

import triton.language as tl

from seqmix.ops.sparse.problem import Problem
from seqmix.ops.sparse.triton.by_block import inverting
from seqmix.ops.sparse.triton.by_block.inverting import Config, Inverse
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import Size
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.softmax.triton.kv_cache import rows_at


@kernel("seqmix_sparse_attention_block_forward", "turn", "tokens", "heads", "key_heads")
def _attend(
    inverse: Inverse, turn: tl.tensor, q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, partials: tl.tensor, partial_lse: tl.tensor, scale: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, key_heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """`partials` is [size, picks, heads, DV], and `partial_lse` [size, picks, heads]."""
    if not inverting.has_work_tile(inverse, turn, heads, cfg):
        return
    work, outer, token, is_seen = inverting.work_tile(inverse, heads, cfg)
    key_head, channel = (work[2] // (heads // key_heads)).to(tl.int64), tl.arange(0, cfg.values)[None, :]
    in_key, in_value = tl.arange(0, cfg.keys)[None, :] < cfg.key_size, channel < cfg.value_size
    k_tile = tl.load(rows_at(k, k_strides, outer, token, key_head, cfg.keys), is_seen & in_key, other=0.0)
    v_tile = tl.load(rows_at(v, v_strides, outer, token, key_head, cfg.values), is_seen & in_value, other=0.0)
    first_token = turn * inverse.size - outer * tokens  # of the chunk, in this row of the batch
    for first in range(0, work[1], cfg.rows):
        exists, head, own, visible, place = inverting.rows_of(work, first, cfg)
        at = rows_at(q, q_strides, outer, (first_token + own)[:, None], head.to(tl.int64)[:, None], cfg.keys)
        scores = tl.dot(tl.load(at, exists[:, None] & in_key, other=0.0), tl.trans(k_tile)) * (scale * LOG2_E)
        scores = tl.where(tl.arange(0, cfg.inner)[None, :] < visible[:, None], scores, float("-inf"))
        row_max = tl.max(scores, 1)
        shift = tl.where(row_max == float("-inf"), 0.0, row_max)
        weights = tl.exp2(scores - shift[:, None])
        row_sum = tl.sum(weights, 1)
        mean = tl.dot(weights.to(v_tile.dtype), v_tile) * (1 / row_sum)[:, None]
        row = (own * inverse.picks + place).to(tl.int64) * heads + head
        tl.store(partials + row[:, None] * cfg.value_size + channel, mean, exists[:, None] & in_value)
        tl.store(partial_lse + row, shift + tl.log2(row_sum), exists)


@kernel("seqmix_sparse_attention_block_combine", "turn", "tokens", "heads")
def _combine(
    inverse: Inverse, turn: tl.tensor, partials: tl.tensor, partial_lse: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    lse: tl.tensor, tokens: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    own, query, head, exists, is_invalid = inverting.query_of_program(inverse, turn, heads, cfg)
    channel = tl.arange(0, cfg.values)[None, :]
    inside, sums = exists & (channel < cfg.value_size), tl.zeros([cfg.members, cfg.values], tl.float32)
    row_max, row_sum = tl.full([cfg.members, 1], float("-inf"), tl.float32), tl.zeros([cfg.members, 1], tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + head, exists, other=0.0).to(tl.float32) * LOG2_E
        row_sum = tl.where(row_max == float("-inf"), 0.0, 1.0)
    for place in tl.range(inverse.picks, loop_unroll_factor=4):
        row = (own * inverse.picks + place) * heads + head
        logs = tl.load(partial_lse + row, exists, other=float("-inf"))
        part = tl.load(partials + row * cfg.value_size + channel, inside)
        new_max = tl.maximum(row_max, logs)
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        weight, rescale = tl.exp2(logs - shift), tl.exp2(row_max - shift)
        sums = sums * rescale + tl.where(logs == float("-inf"), 0.0, part.to(tl.float32) * weight)
        row_max, row_sum = new_max, row_sum * rescale + weight
    row_sum = tl.where(is_invalid, float("nan"), row_sum)
    mean = sums * (1 / tl.where(row_sum == 0, 1.0, row_sum))
    tl.store(out + (query * heads + head) * cfg.value_size + channel, mean, inside)
    at = (query // tokens * heads + head) * tokens + query % tokens
    tl.store(lse + at, (row_max + tl.log2(row_sum)) / LOG2_E, exists)


def _launch(plan: Plan, p: Problem, programs: Size, cfg: Config, arguments: Arguments) -> None:
    cfg = replace(cfg, stages=3 if plan.gpu.roomy else 1)
    plan.launch(
        _attend,
        programs,
        cfg,
        **arguments,
        q=p.q,
        k=p.k,
        v=p.values,
        scale=p.scores.scale_for(p.q),
        key_heads=p.k.shape[2],
    )


def forward(
    plan: Plan,
    p: Problem,
    out: Array,
    lse: Array,
    attend: Callable[[Plan, Problem, Size, Config, Arguments], None] = _launch,
) -> None:
    """`attend` launches the kernel that finds the entries' results."""
    heads, picks, cfg = p.q.shape[2], p.indices.shape[3], inverting.config_of(p, 64)
    inverter = inverting.Inverter(plan, p, picks * heads * cfg.value_size * p.q.element_size())
    size, sinks = inverter.inverse.size, plan.dense(p.scores.sinks)
    shared: Arguments = inverter.sizes | {
        "inverse": inverter.inverse,
        "partials": plan.new("partials", (size, picks, heads, cfg.value_size), p.q.dtype),
        "partial_lse": plan.new("partial_lse", (size, picks, heads)),
    }
    with plan.repeated(inverter.turns) as turn:
        inverter.invert(turn, cfg, shared["partial_lse"])
        attend(plan, p, inverter.programs, cfg, shared | {"turn": turn})
        plan.launch(_combine, inverter.query_programs(cfg), cfg, **shared, turn=turn, sinks=sinks, out=out, lse=lse)
