"""Attention to a key list. A few queries have their lists split across programs, as in a step of attention."""

import torch
import triton.language as tl

from seqmix.ops.attention.masks import UNLIMITED
from seqmix.ops.attention.triton import gathered, parts
from seqmix.ops.sparse.problem import Problem, Step
from seqmix.ops.sparse.triton import config
from seqmix.picks.triton.listing import list_keys, load_rows
from seqmix.picks.triton.spans import INVALID, PADDING
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_max, sym_min
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sequences import layout_arguments
from seqmix.softmax.kv_cache import FP8, Scale
from seqmix.softmax.triton import kv_cache, online
from seqmix.softmax.triton.combine import MOST_SPLITS, combine_splits

_LEAST_SPLIT_KEYS, _PROGRAMS_PER_PROCESSOR = 128, 2


@kernel("seqmix_sparse_attention_forward", *config.SIZES, "splits", "k_scale_stride", "v_scale_stride")
def _attend(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, k_scale: tl.tensor, k_scale_stride: tl.tensor,
    k_factor: tl.tensor, v: tl.tensor, v_strides: tl.tuple, v_scale: tl.tensor, v_scale_stride: tl.tensor,
    v_factor: tl.tensor, key_lists: tl.tensor, counts: tl.tensor, width: tl.tensor, sinks: tl.tensor, scale: tl.tensor,
    partials: tl.tensor, partial_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: tl.tensor, queries: tl.tensor,
    heads: tl.tensor, groups: tl.tensor, key_heads: tl.tensor, length: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `partials` and their lse in base 2, or without them `out` and `lse`."""
    split, sizes = tl.program_id(0) % splits, (queries, heads, groups, key_heads)
    batch, token, head, is_head, key_head, number = config.assign(tl.program_id(0) // splits, sizes, cfg)
    count = tl.load(counts + number)
    if count == PADDING:
        return
    q_tile = gathered.load_parts(q, q_strides, batch, token, head, is_head, cfg)
    to_base_2 = scale * LOG2_E * kv_cache.load_scale(k_scale, k_scale_stride, k_factor, key_head)
    if cfg.quantized and q.dtype.element_ty == tl.bfloat16:
        q_tile, q_scale = gathered.in_float16(q_tile)
        to_base_2 *= q_scale
    row_max, row_sum = tl.full([cfg.rows], float("-inf"), tl.float32), tl.zeros([cfg.rows], tl.float32)
    sums = tl.zeros([cfg.rows, cfg.values], tl.float32)
    share = tl.cdiv(tl.maximum(count, 0), splits * cfg.inner) * cfg.inner
    end = tl.minimum((split + 1) * share, count)
    for first in range(split * share, end, cfg.inner):
        page, within, exists = load_rows(key_lists + number * width, first, end, length, cfg)
        caches = k, k_strides, v, v_strides
        k_tile, v_tile = gathered.load_keys(caches, page, within, key_head, exists, q_tile[0].dtype, cfg)
        s = parts.pair_products(q_tile, k_tile, cfg) * to_base_2
        s = tl.where(first + tl.arange(0, cfg.inner)[None, :] < end, s, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        weights, rescale, row_sum = online.absorb(s, row_max, new_max, row_sum)
        row_max = new_max
        sums = tl.dot(weights.to(v_tile.dtype), v_tile, sums * rescale[:, None], input_precision=cfg.precision)
    factor = tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None] * kv_cache.load_scale(
        v_scale, v_scale_stride, v_factor, key_head
    )
    logs = tl.where(count == INVALID, float("nan"), row_max + tl.log2(row_sum))[:, None]
    channel, row = tl.arange(0, cfg.values)[None, :], (batch * queries + token) * heads + head
    stored = is_head & (channel < cfg.value_size)
    if partials is None:
        weight, of_sink, shift = online.with_sink(logs, logs, sinks, tl.where(is_head, head, 0))
        whole = weight + of_sink
        tl.store(
            out + row * cfg.value_size + channel, sums * (factor * weight / tl.where(whole == 0, 1.0, whole)), stored
        )
        tl.store(lse + (batch * heads + head) * queries + token, (shift + tl.log2(whole)) / LOG2_E, is_head)
    else:
        tl.store(partials + (row * splits + split) * cfg.value_size + channel, sums * factor, stored)
        tl.store(partial_lse + row * splits + split, logs, is_head)


def attend(plan: Plan, p: Problem | Step, out: Array, lse: Array) -> None:
    lists, cfg = list_keys(plan, p.layout, p.indices, p.block), config.choose(plan.gpu, p, backward=False)
    programs, splits = config.programs(p, cfg), 1
    if not (isinstance(p, Problem) and p.deterministic):
        filling = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // sym_max(programs, 1)
        splits = sym_max(sym_min(filling, lists.rows.shape[1] // _LEAST_SPLIT_KEYS, MOST_SPLITS), 1)
    results: Arguments = {"partials": None, "partial_lse": None, "out": out, "lse": lse, "splits": splits}
    if splits > 1:
        results["partials"] = plan.new("partials", (lse.numel(), splits, cfg.value_size))
        results["partial_lse"] = plan.new("partial_lse", (lse.numel(), splits))
    scales = (p.cache.key_scale, p.cache.value_scale) if isinstance(p, Step) else (Scale(None, 1.0),) * 2
    arguments = config.arguments(p, lists)
    for name, x, scale in zip("kv", (p.keys, p.values), scales):
        arguments |= {name: x.view(torch.uint8) if x.dtype == FP8 else x} | kv_cache.scale_arguments(name, scale)
    sinks = plan.dense(p.scores.sinks)
    plan.launch(_attend, programs * splits, cfg, **arguments, **results, sinks=sinks, scale=p.scores.scale_for(p.q))
    if splits > 1:
        layout = layout_arguments(p.q.shape[0], p.q.shape[1], p.cu_seqlens)
        usual_queries = ceil_div(p.q.shape[0] * p.q.shape[1], sym_max(layout["sequences"], 1))
        combine_splits(plan, results | {"room": 0, "most_short": UNLIMITED}, sinks, layout, usual_queries)
