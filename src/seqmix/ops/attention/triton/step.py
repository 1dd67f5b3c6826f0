"""Attention on a cache. One kernel serves in two forms, each of which leaves out the other's sequences.

A short sequence is bound by reading its cache once. A tile's rows are the queries of all the heads that share a key
head. Its keys are split across programs, each of which gives a normalised output and a log-sum-exp, and
`combine_splits` weighs those together. A long sequence has tall tiles of one head, and no splits.
"""

import triton
import triton.language as tl

from seqmix.ops.attention.masks import UNLIMITED
from seqmix.ops.attention.problem import Step
from seqmix.ops.attention.triton import gathered, parts, step_config
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_max
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.sequences import layout_arguments, locate, span
from seqmix.softmax.triton import kv_cache, online, scores
from seqmix.softmax.triton.combine import combine_splits, partial_row
from seqmix.softmax.triton.kv_cache import TABLE_SIZES


@triton.jit
def _real(
    key_mask: tl.tensor, strides: tl.tuple, sequence: tl.tensor, position: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    if key_mask is not None:
        at = key_mask + sequence.to(tl.int64) * strides[0] + position.to(tl.int64) * strides[1]
        exists &= tl.load(at, exists, other=0) != 0
    return exists


@triton.jit
def _attend_rows(
    q: tl.tuple, own: tl.tensor, keys: tl.tuple, source: tl.tuple, rule: tl.tuple, cfg: tl.constexpr
) -> tl.tuple:
    """The normalised output of the queries at the positions `own`, over a range of keys, and the lse in base 2."""
    begin, end = keys
    caches, table, key_mask, key_mask_strides, sequence, key_head = source
    score_inputs, scale, head, left, right = rule
    if cfg.quantized and q[0].dtype == tl.bfloat16:  # keys reach float16 in one instruction, so q goes there too
        q, q_scale = gathered.in_float16(q)
        scale *= q_scale
    own_scores = scores.of_head(score_inputs, scale, sequence, head, cfg)
    row_max, row_sum = tl.full([cfg.rows], float("-inf"), tl.float32), tl.zeros([cfg.rows], tl.float32)
    out = tl.zeros([cfg.rows, cfg.values], tl.float32)
    for first in range(begin, end, cfg.inner):
        position = first + tl.arange(0, cfg.inner)
        page, within, exists = kv_cache.find(table, sequence, position[:, None], end, cfg)
        exists = _real(key_mask, key_mask_strides, sequence, position[:, None], exists)
        k, v = gathered.load_keys(caches, page, within, key_head, exists, q[0].dtype, cfg)
        products, ahead = parts.pair_products(q, k, cfg), position[None, :] - own
        s, _ = scores.score(products, own_scores, own - first, tl.arange(0, cfg.inner)[None, :], cfg)
        _, _, visible = kv_cache.find(table, sequence, position[None, :], end, cfg)
        visible = _real(key_mask, key_mask_strides, sequence, position[None, :], visible)
        s = tl.where(visible & (ahead >= -left) & (ahead <= right), s, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        weights, rescale, row_sum = online.absorb(s, row_max, new_max, row_sum)
        row_max = new_max
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=cfg.precision)
    return out * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None], (row_max + tl.log2(row_sum))[:, None]


@kernel(
    "seqmix_attention_step", *TABLE_SIZES, "total", "group", "tiles", "splits", "room", "most_short", "left", "right",
)  # fmt: skip
def _attend(
    q: tl.tensor, q_strides: tl.tuple, k_cache: tl.tensor, k_cache_strides: tl.tuple, k_scale: tl.tensor,
    k_scale_stride: tl.tensor, k_factor: tl.tensor, v_cache: tl.tensor, v_cache_strides: tl.tuple, v_scale: tl.tensor,
    v_scale_stride: tl.tensor, v_factor: tl.tensor, partials: tl.tensor, partial_lse: tl.tensor, out: tl.tensor,
    lse: tl.tensor, starts: tl.tensor, key_mask: tl.tensor, key_mask_strides: tl.tuple,
    score_inputs: scores.ScoreInputs, sinks: tl.tensor, left: tl.tensor, right: tl.tensor, lengths: tl.tensor,
    pages: tl.tensor, width: tl.tensor, count: tl.tensor, capacity: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, appended: tl.tensor, key_heads: tl.tensor, group: tl.tensor,
    tiles: tl.tensor, splits: tl.tensor, room: tl.tensor, most_short: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `partials` [rows, heads, splits, DV] and their lse in base 2, or without them `out` and `lse`.

    A short sequence has `tiles` programs for each split and key head, which go round its tiles.
    """
    layout, table, heads = (cu_seqlens, sequences, total), (pages, width, count, capacity), key_heads * group
    if cfg.short:
        first_head, program, members = tl.program_id(0) % key_heads * group, tl.program_id(0) // key_heads, group
        first_tile, split, sequence = program % tiles, program // tiles % splits, program // tiles // splits
    else:
        first_head, split, members = tl.program_id(0) % heads, 0, 1
        sequence, first_tile = locate(layout, tiles - 1 - tl.program_id(0) // heads, cfg.rows)
    batch, start, queries = span(layout, sequence)
    new = appended if cu_seqlens is None else tl.minimum(appended, queries)
    length, fits = kv_cache.extent(table, lengths, sequence, new)
    keys, key_head = tl.where(fits, length + new, 0), (first_head // group).to(tl.int64)
    first_key = 0 if starts is None else tl.minimum(tl.maximum(tl.load(starts + sequence), 0), keys).to(tl.int32)
    source = (k_cache, k_cache_strides, v_cache, v_cache_strides), table, key_mask, key_mask_strides, sequence, key_head
    scale = score_inputs.scale * kv_cache.load_scale(k_scale, k_scale_stride, k_factor, key_head)

    rows = tl.where((queries <= most_short) == cfg.short, queries * members, 0)
    for first_row in tl.range(first_tile * cfg.rows, rows, tiles * cfg.rows, num_stages=1, disable_licm=True):
        row = first_row + tl.arange(0, cfg.rows)[:, None]
        query, head = row // members, (first_head + row % members).to(tl.int64)
        begin = tl.maximum(first_key, keys - queries + first_row // members - left)
        end = tl.minimum(keys, keys - queries + (first_row + cfg.rows - 1) // members + right + 1)
        share = tl.cdiv(tl.maximum(end - begin, 0), splits * cfg.inner) * cfg.inner
        key_range = begin + split * share, tl.minimum(begin + (split + 1) * share, end)

        q_tile = gathered.load_parts(q, q_strides, batch, start + query, head, row < rows, cfg)
        rule = score_inputs, scale, head, left, right
        mean, logs = _attend_rows(q_tile, keys - queries + query, key_range, source, rule, cfg)
        mean *= kv_cache.load_scale(v_scale, v_scale_stride, v_factor, key_head)
        valid = fits & kv_cache.has_pages(table, sequence, key_range[0], key_range[1], cfg)
        logs, position = tl.where(valid, logs, float("nan")), batch * total + start + query
        channel = tl.arange(0, cfg.values)[None, :]
        stored = (row < rows) & (channel < cfg.value_size)
        if partials is None:
            weight, of_sink, row_max = online.with_sink(logs, logs, sinks, head)
            whole = weight + of_sink
            tl.store(
                out + (position * heads + head) * cfg.value_size + channel,
                mean * (weight / tl.where(whole == 0, 1.0, whole)),
                stored,
            )
            tl.store(
                lse + (batch * heads + head) * total + start + query, (row_max + tl.log2(whole)) / LOG2_E, row < rows
            )
        else:
            index = (partial_row(position, sequence, query, room) * heads + head) * splits + split
            tl.store(partials + index * cfg.value_size + channel, mean, stored)
            tl.store(partial_lse + index, logs, row < rows)


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    most_short = step_config.most_short(p)
    begin_step(plan, p, out, lse, most_short)
    if most_short is not None:
        cfg = step_config.choose(plan.gpu, p, short=False)
        tiles = sequences.tile_ids(p.q.shape[0], p.q.shape[1], p.cu_seqlens, cfg.rows)
        whole = {
            "partials": None,
            "partial_lse": None,
            "splits": 1,
            "room": 0,
            "most_short": most_short,
            "out": out,
            "lse": lse,
        }
        plan.launch(_attend, tiles * p.q.shape[2], cfg, **_arguments(plan, p), **whole, tiles=tiles)


def begin_step(plan: Plan, p: Step, out: Array, lse: Array, most_short: int | None) -> None:
    """All but the long sequences' attention."""
    (batch, total, heads, _), key_heads = p.q.shape, p.cache.k_cache.shape[2]
    layout = layout_arguments(batch, total, p.cu_seqlens)
    kv_cache.append(plan, p.cache, p.cu_seqlens)
    if most_short == 0 or (most_short is not None and p.cu_seqlens is None):
        return
    cfg, count = step_config.choose(plan.gpu, p, short=True), layout["sequences"]
    queries = sym_max(step_config.usual_queries(p), 1)
    tiles = ceil_div(queries * (heads // key_heads), cfg.rows)
    splits = step_config.splits(plan.gpu, p, count * key_heads * tiles)
    room = most_short if most_short is not None and count * most_short < total else 0
    shared = {"partials": None, "partial_lse": None, "out": out, "lse": lse, "splits": splits, "room": room}
    shared["most_short"] = UNLIMITED if most_short is None else most_short
    if splits > 1:
        rows = (count * room if room else batch * total) * heads
        shared |= {
            "partials": plan.new("partials", (rows, splits, cfg.value_size)),
            "partial_lse": plan.new("partial_lse", (rows, splits)),
        }
    plan.launch(_attend, count * key_heads * tiles * splits, cfg, **_arguments(plan, p), **shared, tiles=tiles)
    if splits > 1:
        combine_splits(plan, shared, p.scores.sinks, layout, queries)


def _arguments(plan: Plan, p: Step) -> Arguments:
    """Those that both forms of the kernel have."""
    return kv_cache.cache_arguments(plan, p.cache, p.cu_seqlens) | {
        "q": readable(plan, p.q),
        "total": p.q.shape[1],
        "group": p.q.shape[2] // p.cache.k_cache.shape[2],
        "starts": plan.dense(p.cache.starts),
        "key_mask": p.key_mask,
        "left": p.window.left,
        "right": p.window.right,
        "score_inputs": scores.inputs_of(plan, p.scores, p.q),
        "sinks": plan.dense(p.scores.sinks),
    }
