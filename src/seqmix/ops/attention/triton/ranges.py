"""`key_ranges` and `key_mask` as both GPU back ends read them.

Two small kernels apply the rule for what a query sees once, for all heads, and sum it up for each tile of 64 tokens.
Tiles have the slots of `seqmix.runtime.sequences.slots`, and tokens count from the start of their sequence.

    ranges        [query slots, 64, 2]  each query's first and end key, cut to its window and its sequence
    query_tiles   [query slots, 4]      first and end of the keys that any of the queries sees, then that all see
    key_tiles     [key slots, 4]        two words with a bit for each live key, then first and end of its queries

A key is live if it is real and lies in some query's range. The others are never read, so their NaNs stay out.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.ops.attention.problem import UNLIMITED, Problem
from seqmix.runtime import sequences
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_slot, locate, span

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
        slot = first_slot(layout, sequence, TILE).to(tl.int64)
        key_tiles += first_slot(layout_k, sequence, TILE).to(tl.int64) * FIELDS
        _, _, queries = span(layout, sequence)
        _, _, keys = span(layout_k, sequence)
        own = Ranges(ranges + slot * (2 * TILE), query_tiles + slot * FIELDS, key_tiles, queries, keys)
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
    """Write `ranges` and `query_tiles` for one slot."""
    layout, slot = (cu_seqlens, sequences, total_q), tl.program_id(0).to(tl.int64)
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
    at = ranges + (slot * TILE + tl.arange(0, TILE)) * 2
    tl.store(at, first)
    tl.store(at + 1, end)
    summary = summarize(first, end, inside)
    for i in tl.static_range(FIELDS):
        tl.store(query_tiles + slot * FIELDS + i, summary[i])


@triton.jit
def _seen_by(own: Ranges, first_query: tl.tensor, end_query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which of the keys lie in the range of one of these queries."""
    seen = tl.zeros(key.shape, tl.int32)
    for query in range(first_query, end_query, 32):
        first, end = load_ranges(own, query + tl.arange(0, 32)[:, None])
        seen |= tl.max(((key[None, :] >= first) & (key[None, :] < end)).to(tl.int32), 0)
    return seen != 0


@kernel("seqmix_attention_list_live_keys", "sequences", "total_q", "total_k")
def list_live_keys(
    key_mask: tl.tensor, key_mask_strides: tl.tuple, ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor,
    cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `key_tiles` for one slot."""
    layout, layout_k = (cu_seqlens, sequences, total_q), (cu_seqlens_k, sequences, total_k)
    sequence, number = locate(layout_k, tl.program_id(0), TILE)
    own = of_sequence(ranges, query_tiles, key_tiles, layout, layout_k, sequence)
    first_key, bit = number * TILE, tl.arange(0, TILE)
    key, end_key = first_key + bit, tl.minimum(first_key + TILE, own.keys)
    first_query, end_query, covering = own.queries, 0, 0
    for start in range(0, tl.where(first_key < own.keys, own.queries, 0), _SCANNED * TILE):
        query = start + TILE * tl.arange(0, _SCANNED)
        any_first, any_end = load_query_tiles(own, query, 0)
        all_first, all_end = load_query_tiles(own, query, 2)
        touching = (any_first < end_key) & (any_end > first_key)
        first_query = tl.minimum(first_query, tl.min(tl.where(touching, query, FAR)))
        end_query = tl.maximum(end_query, tl.max(tl.where(touching, query + TILE, 0)))
        covering |= tl.max(((all_first <= first_key) & (all_end >= end_key)).to(tl.int32))
    live = key < own.keys
    if covering == 0:
        live &= _seen_by(own, first_query, end_query, key)
    if key_mask is not None:
        batch, key_start, _ = span(layout_k, sequence)
        live &= tl.load(key_mask + batch * key_mask_strides[0] + (key_start + key) * key_mask_strides[1], live, 0) != 0
    bits, at = live.to(tl.int32) << bit % 32, key_tiles + tl.program_id(0).to(tl.int64) * FIELDS
    tl.store(at, tl.xor_sum(tl.where(bit < 32, bits, 0), 0))
    tl.store(at + 1, tl.xor_sum(tl.where(bit < 32, 0, bits), 0))
    tl.store(at + 2, first_query)
    tl.store(at + 3, tl.minimum(end_query, own.queries))


def plan_tables(plan: Plan, p: Problem) -> dict[str, Any]:
    """The three tables, or three Nones for a call with neither option."""
    if not p.ranged:
        return dict.fromkeys(("row_ranges", "query_tiles", "key_tiles"))
    (batch, queries, _, _), keys = p.q.shape, p.k.shape[1]
    slots = sequences.slots(batch, queries, p.cu_seqlens, TILE.value)
    key_slots = sequences.slots(batch, keys, p.cu_seqlens_k, TILE.value)
    ranges = plan.new("ranges", (slots, TILE.value, 2), torch.int32)
    query_tiles = plan.new("query_tiles", (slots, FIELDS.value), torch.int32)
    key_tiles = plan.new("key_tiles", (key_slots, FIELDS.value), torch.int32)
    shared = {"ranges": ranges, "query_tiles": query_tiles, **layouts(plan, p)}
    plan.launch(list_ranges, slots, Config(), key_ranges=p.key_ranges, left=p.left, right=p.right, **shared)
    plan.launch(list_live_keys, key_slots, Config(), key_mask=p.key_mask, key_tiles=key_tiles, **shared)
    return {"row_ranges": ranges, "query_tiles": query_tiles, "key_tiles": key_tiles}


def layouts(plan: Plan, p: Problem) -> dict[str, Any]:
    """The arguments of which a kernel makes the queries' `layout` and the keys'."""
    return {
        "cu_seqlens": plan.dense(p.cu_seqlens),
        "cu_seqlens_k": plan.dense(p.cu_seqlens_k),
        "sequences": sequences.count(p.q.shape[0], p.cu_seqlens),
        "total_q": p.q.shape[1],
        "total_k": p.k.shape[1],
    }
