"""Attention for decoding, which is bound by reading the cache once.

A tile's rows are the queries of all the heads that share a key head. A sequence's keys are split across programs,
each of which gives a normalised output and a log-sum-exp, and `_combine` weighs those together.
"""

from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from seqmix.ops.attention.problem import Step
from seqmix.ops.attention.triton.scores import LOG2_E, tanh
from seqmix.runtime import hardware
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import least, most
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.rows import readable

_MOST_SPLITS, _FEW_SPLITS = 64, 4
_LEAST_SPLIT_KEYS = 256
_PROGRAMS_PER_PROCESSOR = 8
_TILE_BYTES = 16384  # of keys
_TABLE_SIZES = "width", "count", "capacity", "appended", "key_heads"


@dataclass(frozen=True)
class _Config:
    rows: int
    inner: int
    key_size: int
    value_size: int
    keys: int  # the sizes as padded
    values: int
    page_size: int  # 0 for one page a sequence
    softcap: bool
    precision: str
    stages: int
    warps: int = 4


@triton.jit
def _extent(table: tl.tuple, lengths: tl.tensor, batch: tl.tensor, appended: tl.tensor) -> tl.tuple:
    """Where a sequence's new keys begin, and whether they fit."""
    length = tl.load(lengths + batch)
    return length.to(tl.int32), (length >= 0) & (length <= table[3] - appended)


@triton.jit
def _find(table: tl.tuple, batch: tl.tensor, position: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For positions [n, 1]: their pages, their places in them, and which of them exist before `end`."""
    pages, width, count, _ = table
    if pages is None:
        page = batch
    elif cfg.page_size == 0:
        page = tl.load(pages + batch).to(tl.int64)
    else:
        page = tl.load(pages + batch * width + position // cfg.page_size, position < end, other=-1).to(tl.int64)
    within = position if cfg.page_size == 0 else position % cfg.page_size
    return page, within.to(tl.int64), position < tl.where((page >= 0) & (page < count), end, 0)


@triton.jit
def _real(
    key_mask: tl.tensor, strides: tl.tuple, batch: tl.tensor, position: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    if key_mask is not None:
        exists &= tl.load(key_mask + batch * strides[0] + position.to(tl.int64) * strides[1], exists, other=0) != 0
    return exists


@triton.jit
def _at(
    x: tl.tensor, strides: tl.tuple, outer: tl.tensor, token: tl.tensor, head: tl.tensor, padded: tl.constexpr
) -> tl.tensor:
    return x + outer * strides[0] + head * strides[2] + token * strides[1] + tl.arange(0, padded)[None, :] * strides[3]


@kernel("seqmix_attention_append", *_TABLE_SIZES)
def _append(
    k: tl.tensor, k_strides: tl.tuple, k_cache: tl.tensor, k_cache_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, v_cache: tl.tensor, v_cache_strides: tl.tuple, lengths: tl.tensor,
    pages: tl.tensor, width: tl.tensor, count: tl.tensor, capacity: tl.tensor, appended: tl.tensor,
    key_heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    program, tiles, table = tl.program_id(0).to(tl.int64), tl.cdiv(appended, 16), (pages, width, count, capacity)
    batch, head, token = program // key_heads // tiles, program % key_heads, program // key_heads % tiles * 16
    token += tl.arange(0, 16)[:, None]
    length, fits = _extent(table, lengths, batch, appended)
    if fits:
        page, within, exists = _find(table, batch, length + token, length + appended, cfg)
        mask = exists & (tl.arange(0, cfg.keys)[None, :] < cfg.key_size)
        rows = tl.load(_at(k, k_strides, batch, token, head, cfg.keys), mask)
        tl.store(_at(k_cache, k_cache_strides, page, within, head, cfg.keys), rows, mask)
        mask = exists & (tl.arange(0, cfg.values)[None, :] < cfg.value_size)
        rows = tl.load(_at(v, v_strides, batch, token, head, cfg.values), mask)
        tl.store(_at(v_cache, v_cache_strides, page, within, head, cfg.values), rows, mask)


@kernel("seqmix_attention_step", *_TABLE_SIZES, "group", "queries", "splits", "left", "right", "slopes_stride")
def _attend_split(
    q: tl.tensor, q_strides: tl.tuple, k_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache: tl.tensor,
    v_cache_strides: tl.tuple, shares: tl.tensor, share_lse: tl.tensor, starts: tl.tensor, key_mask: tl.tensor,
    key_mask_strides: tl.tuple, slopes: tl.tensor, slopes_stride: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor, lengths: tl.tensor,
    pages: tl.tensor, width: tl.tensor, count: tl.tensor, capacity: tl.tensor, appended: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, queries: tl.tensor, splits: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `shares` [batch, queries, heads, splits, DV], and their log-sum-exps in base 2."""
    program, tiles, table = tl.program_id(0), tl.cdiv(queries * group, cfg.rows), (pages, width, count, capacity)
    key_head, program = (program % key_heads).to(tl.int64), program // key_heads
    tile, split, batch = program % tiles, program // tiles % splits, (program // tiles // splits).to(tl.int64)
    row = tile * cfg.rows + tl.arange(0, cfg.rows)[:, None]
    query, head = row // group, key_head * group + row % group
    length, fits = _extent(table, lengths, batch, appended)
    total = tl.where(fits, length + appended, 0)
    start = 0 if starts is None else tl.minimum(tl.maximum(tl.load(starts + batch), 0), total).to(tl.int32)
    start, own = tl.maximum(start, total - queries - left), total - queries + query
    share = tl.cdiv(total - start, splits * cfg.inner) * cfg.inner
    begin, end = start + split * share, tl.minimum(start + (split + 1) * share, total)

    in_key = tl.arange(0, cfg.keys)[None, :] < cfg.key_size
    in_value = tl.arange(0, cfg.values)[None, :] < cfg.value_size
    q_tile = tl.load(
        _at(q, q_strides, batch, query.to(tl.int64), head, cfg.keys), (query < queries) & in_key, other=0.0
    )
    top, sums = tl.full([cfg.rows], float("-inf"), tl.float32), tl.zeros([cfg.rows], tl.float32)
    out = tl.zeros([cfg.rows, cfg.values], tl.float32)
    for first in range(begin, end, cfg.inner):
        position = first + tl.arange(0, cfg.inner)
        page, within, exists = _find(table, batch, position[:, None], end, cfg)
        exists = _real(key_mask, key_mask_strides, batch, position[:, None], exists)
        k = tl.load(_at(k_cache, k_cache_strides, page, within, key_head, cfg.keys), exists & in_key, other=0.0)
        v = tl.load(_at(v_cache, v_cache_strides, page, within, key_head, cfg.values), exists & in_value, other=0.0)
        s, ahead = tl.dot(q_tile, tl.trans(k), input_precision=cfg.precision) * scale, position[None, :] - own
        if cfg.softcap:
            s = softcap * tanh(s / softcap)
        if slopes is not None:
            s -= tl.load(slopes + batch * slopes_stride + head).to(tl.float32) * tl.abs(ahead)
        _, _, visible = _find(table, batch, position[None, :], end, cfg)
        visible = _real(key_mask, key_mask_strides, batch, position[None, :], visible)
        s = tl.where(visible & (ahead >= -left) & (ahead <= right), s * LOG2_E, float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, rescale = tl.exp2(s - shift[:, None]), tl.exp2(top - shift)
        top, sums = new_top, sums * rescale + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=cfg.precision)
    index = ((batch * queries + query) * (key_heads * group) + head) * splits + split
    out *= tl.where(sums == 0, 0.0, 1 / sums)[:, None]
    tl.store(shares + index * cfg.value_size + tl.arange(0, cfg.values)[None, :], out, (query < queries) & in_value)
    tl.store(share_lse + index, tl.where(fits, top + tl.log2(sums), float("nan"))[:, None], query < queries)


@kernel("seqmix_attention_combine", "queries", "heads", "splits")
def _combine(
    shares: tl.tensor, share_lse: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor, queries: tl.tensor,
    heads: tl.tensor, splits: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.rows), tl.arange(0, cfg.values)
    logs = tl.load(share_lse + row * splits + split, split < splits, other=float("-inf"))
    sink = float("-inf") if sinks is None else tl.load(sinks + row % heads).to(tl.float32) * LOG2_E
    top = tl.maximum(tl.max(logs), sink)
    top = tl.where(top == float("-inf"), 0.0, top)
    weights = tl.exp2(logs - top)
    total = tl.sum(weights) + tl.exp2(sink - top)
    at = shares + (row * splits + split[:, None]) * cfg.value_size + channel[None, :]
    parts = tl.load(at, (split[:, None] < splits) & (channel[None, :] < cfg.value_size), other=0.0)
    mean = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * cfg.value_size + channel, mean, channel < cfg.value_size)
    tl.store(
        lse + (row // heads // queries * heads + row % heads) * queries + row // heads % queries,
        (top + tl.log2(total)) / LOG2_E,
    )


def step(plan: Plan, p: Step) -> list[Any]:
    (out, lse), (batch, queries, heads, _), (count, _, key_heads, _) = p.new_results(), p.q.shape, p.v_cache.shape
    group, width = heads // key_heads, 1 if p.pages is None else p.pages.shape[1]
    cfg = _config(plan.gpu, p, queries * group, width)
    cache = {
        "k_cache": p.k_cache, "v_cache": p.v_cache, "lengths": plan.dense(p.lengths), "pages": plan.dense(p.pages),
        "width": width, "count": count, "capacity": p.capacity, "appended": p.appended, "key_heads": key_heads,
    }  # fmt: skip
    if p.k is not None:
        plan.launch(_append, batch * key_heads * ceil_div(p.appended, 16), cfg, k=p.k, v=p.v, **cache)

    programs = batch * key_heads * ceil_div(queries * group, cfg.rows)
    filling = ceil_div(_PROGRAMS_PER_PROCESSOR * plan.gpu.processors, most(programs, 1))
    splits = most(least(filling, least(p.capacity, queries + p.left) // _LEAST_SPLIT_KEYS, _MOST_SPLITS), 1)
    rows = batch * queries * heads
    shares, share_lse = plan.new("shares", (rows, splits, cfg.value_size)), plan.new("share_lse", (rows, splits))
    shared = {"shares": shares, "share_lse": share_lse, "queries": queries, "splits": splits}
    plan.launch(
        _attend_split, programs * splits, cfg, **cache, **shared, q=readable(plan, p.q), group=group,
        starts=plan.dense(p.starts), key_mask=p.key_mask, left=p.left, right=p.right,
        scale=cfg.key_size**-0.5 if p.scale is None else p.scale, softcap=0.0 if p.softcap is None else p.softcap,
        slopes=plan.dense(p.alibi_slopes),
        slopes_stride=0 if p.alibi_slopes is None or p.alibi_slopes.shape[0] == 1 else heads,
    )  # fmt: skip
    cfg = replace(cfg, rows=_FEW_SPLITS, warps=1) if splits <= _FEW_SPLITS else replace(cfg, rows=_MOST_SPLITS)
    plan.launch(_combine, rows, cfg, **shared, sinks=plan.dense(p.sinks), out=out, lse=lse, heads=heads)
    return [out, lse]


def _config(gpu: hardware.Gpu, p: Step, rows: int, pages: int) -> _Config:
    key_size, value_size, itemsize = int(p.q.shape[3]), int(p.v_cache.shape[3]), p.q.element_size()
    keys, values = power_of_two(key_size, 16), power_of_two(value_size, 16)
    return _Config(
        rows=16 if rows <= 16 or itemsize == 4 else 32,
        inner=min(64, max(_TILE_BYTES // (max(keys, values) * itemsize), 16)),
        key_size=key_size,
        value_size=value_size,
        keys=keys,
        values=values,
        page_size=0 if pages == 1 else int(p.v_cache.shape[1]),
        softcap=p.softcap is not None,
        precision=hardware.fp32_products(gpu) if itemsize == 4 else "ieee",
        stages=3 if gpu.roomy else 1,
    )
