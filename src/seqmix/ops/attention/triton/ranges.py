"""`key_ranges` and `key_mask` as both GPU back ends read them.

Two small kernels apply the rule for what a query sees once, for all heads, and sum it up for each tile of 64 tokens.
Tiles have the tile ids of `seqmix.runtime.sequences.tile_ids`, and tokens count from the start of their sequence.

    ranges        [query tile ids, 64, 2]  each query's first and end key, cut to its window and its sequence
    query_tiles   [query tile ids, 4]      first and end of the keys that any of the queries sees, then that all see
    key_tiles     [key tile ids, 4]        two words with a bit for each live key, then first and end of its queries

A key is live if it is real and lies in some query's range. The others are never read, so their NaNs stay out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.ops.attention.masks import UNLIMITED
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate, span

TILE, FIELDS, FAR = tl.constexpr(64), tl.constexpr(4), tl.constexpr(UNLIMITED)
_SCANNED = tl.constexpr(128)  # query tiles at a time


@dataclass(frozen=True)
class Config:
    warps: int = 1
    stages: int = 1


class Ranges(NamedTuple):
    """One sequence's part of the three tables."""

    ranges: tl.tensor
    query_tiles: tl.tensor
    key_tiles: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def of_sequence(
    ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, layout: tl.tuple, layout_k: tl.tuple,
    sequence: tl.tensor,
) -> Ranges:  # fmt: skip
    """0 if the call has no such tables."""
    if ranges is None:
        own = 0
    else:
        tile_id = first_tile_id(layout, sequence, TILE).to(tl.int64)
        key_tiles += first_tile_id(layout_k, sequence, TILE).to(tl.int64) * FIELDS
        _, _, queries = span(layout, sequence)
        _, _, keys = span(layout_k, sequence)
        own = Ranges(ranges + tile_id * (2 * TILE), query_tiles + tile_id * FIELDS, key_tiles, queries, keys)
    return own


@triton.jit
def load_ranges(own: Ranges, query: tl.tensor) -> tl.tuple:
    inside = query < own.queries
    return tl.load(own.ranges + 2 * query, inside, other=0), tl.load(own.ranges + 2 * query + 1, inside, other=0)


@triton.jit
def load_query_tiles(own: Ranges, query: tl.tensor, field: tl.constexpr) -> tl.tuple:
    """Of the tiles of these queries: with `field` 0 the keys that any sees, and with 2 those that all see."""
    at, inside = own.query_tiles + query // TILE * FIELDS + field, query < own.queries
    return tl.load(at, inside, other=FAR), tl.load(at + 1, inside, other=0)


@triton.jit
def live_words(own: Ranges, key: tl.tensor) -> tl.tensor:
    """The words that hold these keys' bits."""
    return tl.load(own.key_tiles + key // TILE * FIELDS + key % TILE // 32, key < own.keys, other=0)


@triton.jit
def is_live(own: Ranges, key: tl.tensor) -> tl.tensor:
    return (live_words(own, key) >> key % 32 & 1) != 0


@triton.jit
def summarize(first: tl.tensor, end: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Of the queries that are `inside`: first and end of the keys that any sees, and of those that all see."""
    seeing = inside & (first < end)
    any_first, any_end = tl.min(tl.where(seeing, first, FAR)), tl.max(tl.where(seeing, end, 0))
    return any_first, any_end, tl.max(tl.where(inside, first, 0)), tl.min(tl.where(inside, end, FAR))


@kernel("seqmix_attention_list_ranges", "left", "right", "sequences", "total_q", "total_k")
def list_ranges(
    key_ranges: tl.tensor, key_ranges_strides: tl.tuple, ranges: tl.tensor, query_tiles: tl.tensor, left: tl.tensor,
    right: tl.tensor, cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor,
    total_k: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `ranges` and `query_tiles` for one tile id."""
    layout, tile_id = (cu_seqlens, sequences, total_q), tl.program_id(0).to(tl.int64)
    sequence, number = locate(layout, tl.program_id(0), TILE)
    batch, start, queries = span(layout, sequence)
    _, key_start, keys = span((cu_seqlens_k, sequences, total_k), sequence)
    query = number * TILE + tl.arange(0, TILE)
    inside, own = query < queries, query + keys - queries
    first, end = tl.maximum(own - left, 0), tl.minimum(own + right + 1, keys)
    if key_ranges is not None:
        at = key_ranges + batch * key_ranges_strides[0] + (start + query) * key_ranges_strides[1]
        given_first = tl.minimum(tl.maximum(tl.load(at, inside, other=0), 0), total_k)
        given_end = tl.minimum(tl.maximum(tl.load(at + key_ranges_strides[2], inside, other=0), 0), total_k)
        first = tl.maximum(first, (given_first - key_start).to(tl.int32))
        end = tl.minimum(end, (given_end - key_start).to(tl.int32))
    seeing = inside & (first < end)
    first, end = tl.where(seeing, first, 0), tl.where(seeing, end, 0)
    at = ranges + (tile_id * TILE + tl.arange(0, TILE)) * 2
    tl.store(at, first)
    tl.store(at + 1, end)
    summary = summarize(first, end, inside)
    for i in tl.static_range(FIELDS):
        tl.store(query_tiles + tile_id * FIELDS + i, summary[i])


@triton.jit
def _touching(own: Ranges, first_key: tl.tensor, end_key: tl.tensor) -> tl.tuple:
    """First and end of the queries whose tiles meet these keys. Then, of the keys that all of such a tile see, where
    the longest run from `first_key` ends, and where the longest up to `end_key` starts."""
    first_query, end_query, front, back = own.queries, 0, first_key, end_key
    for start in range(0, tl.where(first_key < end_key, own.queries, 0), _SCANNED * TILE):
        query = start + TILE * tl.arange(0, _SCANNED)
        any_first, any_end = load_query_tiles(own, query, 0)
        all_first, all_end = load_query_tiles(own, query, 2)
        touching = (any_first < end_key) & (any_end > first_key)
        first_query = tl.minimum(first_query, tl.min(tl.where(touching, query, FAR)))
        end_query = tl.maximum(end_query, tl.max(tl.where(touching, query + TILE, 0)))
        front = tl.maximum(front, tl.max(tl.where(all_first <= first_key, all_end, 0)))
        back = tl.minimum(back, tl.min(tl.where(all_end >= end_key, all_first, FAR)))
    return first_query, end_query, front, back


@triton.jit
def _seen_by(own: Ranges, first_query: tl.tensor, end_query: tl.tensor, key: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """`seen`, and the keys that lie in the range of one of these queries."""
    seen, query = seen.to(tl.int32), first_query
    while (query < end_query) & (tl.min(seen) == 0):
        first, end = load_ranges(own, query + tl.arange(0, TILE)[:, None])
        seen |= tl.max(((key[None, :] >= first) & (key[None, :] < end)).to(tl.int32), 0)
        query += TILE
    return seen != 0


@kernel("seqmix_attention_list_live_keys", "sequences", "total_q", "total_k")
def list_live_keys(
    key_mask: tl.tensor, key_mask_strides: tl.tuple, ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor,
    cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `key_tiles` for one tile id."""
    layout, layout_k = (cu_seqlens, sequences, total_q), (cu_seqlens_k, sequences, total_k)
    sequence, number = locate(layout_k, tl.program_id(0), TILE)
    own = of_sequence(ranges, query_tiles, key_tiles, layout, layout_k, sequence)
    first_key, bit = number * TILE, tl.arange(0, TILE)
    key, end_key = first_key + bit, tl.minimum(first_key + TILE, own.keys)
    first_query, end_query, front, back = _touching(own, first_key, end_key)
    live = key < own.keys
    if front < back:  # only the keys between these need a look at single queries
        first_seeing, end_seeing, _, _ = _touching(own, front, back)
        live &= _seen_by(own, first_seeing, end_seeing, key, (key < front) | (key >= back))
    if key_mask is not None:
        batch, key_start, _ = span(layout_k, sequence)
        live &= tl.load(key_mask + batch * key_mask_strides[0] + (key_start + key) * key_mask_strides[1], live, 0) != 0
    bits, at = live.to(tl.int32) << bit % 32, key_tiles + tl.program_id(0).to(tl.int64) * FIELDS
    tl.store(at, tl.xor_sum(tl.where(bit < 32, bits, 0), 0))
    tl.store(at + 1, tl.xor_sum(tl.where(bit < 32, 0, bits), 0))
    tl.store(at + 2, first_query)
    tl.store(at + 3, tl.minimum(end_query, own.queries))


def plan_tables(plan: Plan, p: Problem) -> Arguments:
    """The three tables, or three Nones for a call with neither option."""
    if not p.mask.ranged:
        return dict.fromkeys(("row_ranges", "query_tiles", "key_tiles"))
    (batch, queries, _, _), keys = p.q.shape, p.k.shape[1]
    tile_ids = sequences.tile_ids(batch, queries, p.cu_seqlens, TILE.value)
    key_tile_ids = sequences.tile_ids(batch, keys, p.cu_seqlens_k, TILE.value)
    ranges = plan.new("ranges", (tile_ids, TILE.value, 2), torch.int32)
    query_tiles = plan.new("query_tiles", (tile_ids, FIELDS.value), torch.int32)
    key_tiles = plan.new("key_tiles", (key_tile_ids, FIELDS.value), torch.int32)
    shared = {"ranges": ranges, "query_tiles": query_tiles, **layouts(p)}
    plan.launch(
        list_ranges,
        tile_ids,
        Config(),
        key_ranges=p.mask.key_ranges,
        left=p.window.left,
        right=p.window.right,
        **shared,
    )
    plan.launch(list_live_keys, key_tile_ids, Config(warps=4), key_mask=p.mask.key_mask, key_tiles=key_tiles, **shared)
    return {"row_ranges": ranges, "query_tiles": query_tiles, "key_tiles": key_tiles}


def layouts(p: Problem) -> Arguments:
    """The arguments of which a kernel makes the queries' `layout` and the keys'."""
    return {
        "cu_seqlens": p.cu_seqlens,
        "cu_seqlens_k": p.cu_seqlens_k,
        "sequences": sequences.count(p.q.shape[0], p.cu_seqlens),
        "total_q": p.q.shape[1],
        "total_k": p.k.shape[1],
    }
