"""The route that runs the dense kernels, with a bit for each pair of a query and a key.

Those kernels multiply the values of keys that are not picked by zero, which would spread their NaNs. So they get copies
of K and V with zeros for the keys that no query picks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from seqmix.ops.attention import hopper as dense
from seqmix.ops.attention.problem import Problem as DenseProblem
from seqmix.ops.attention.triton import ranges
from seqmix.ops.sparse.problem import Problem
from seqmix.picks.triton.listing import load_picks
from seqmix.picks.triton.spans import list_spans
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.sequences import first_tile_id, layout_arguments, locate, span
from seqmix.softmax.triton.kv_cache import rows_at

_QUERIES, _PICKS, _WORDS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(128)  # at a time
_PARTS = tl.constexpr(64 // _QUERIES.value)  # programs for a tile of queries


@dataclass(frozen=True)
class _Config:
    block: int = 1
    words: int = 1  # that a block's bits may lie in
    has_ranges: bool = False  # so a query's indices count from a key other than its sequence's first
    key_size: int = 1
    value_size: int = 1
    keys: int = 1  # the same as padded
    values: int = 1
    warps: int = 4
    stages: int = 1


@triton.jit
def _assign(layout: tl.tuple, groups: tl.tensor) -> tl.tuple:
    """A program's sequence, tile id and group. Then its queries in that tile and in the batch, and which exist."""
    part, group, tile_id = (
        tl.program_id(0) % _PARTS,
        tl.program_id(0) // _PARTS % groups,
        tl.program_id(0) // _PARTS // groups,
    )
    sequence, number = locate(layout, tile_id, 64)
    batch, start, queries = span(layout, sequence)
    place = part * _QUERIES + tl.arange(0, _QUERIES)
    token = number * 64 + place
    return sequence, tile_id.to(tl.int64), group, place, batch * layout[2] + start + token, token < queries


@kernel("seqmix_sparse_attention_mark", "sequences", "total_q", "total_k", "groups", "key_tile_ids")
def _mark(
    indices: tl.tensor, spans: tl.tensor, picked: tl.tensor, live: tl.tensor, faults: tl.tensor, cu_seqlens: tl.tensor,
    cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor, groups: tl.tensor,
    count: tl.tensor, words: tl.tensor, key_tile_ids: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `picked` for some queries, and add their keys to `live` [groups, tile ids of 32 keys]."""
    layout_k = cu_seqlens_k, sequences, total_k
    sequence, tile_id, group, place, query, exists = _assign((cu_seqlens, sequences, total_q), groups)
    own = picked + (tile_id * groups + group) * words * 64 + place
    own_words = tl.cdiv(span(layout_k, sequence)[2], 128) * 4
    for first in range(0, own_words, _WORDS):
        word = first + tl.arange(0, _WORDS)[:, None]
        tl.store(own[None, :] + word * 64, 0, word < own_words)
    tl.debug_barrier()

    origin = tl.load(spans + 4 * query + 1, exists, other=0)[:, None] if cfg.has_ranges else 0
    visible, keys = (
        tl.load(spans + 4 * query + 2, exists, other=0)[:, None],
        tl.load(spans + 4 * query + 3, exists)[:, None],
    )
    at, bad = indices + (query * groups + group)[:, None] * count, tl.zeros([_QUERIES, _PICKS], tl.int1)
    for first in range(0, count, _PICKS):
        column = tl.where(exists[:, None], first + tl.arange(0, _PICKS)[None, :], -1)
        picks, out_of_range = load_picks(at, column, count, visible, keys, cfg.block)
        bad |= out_of_range
        begin, end = origin + picks * cfg.block, origin + tl.minimum((picks + 1) * cfg.block, visible)
        for i in range(cfg.words):
            word = (begin >> 5) + i
            low, high = tl.maximum(begin - 32 * word, 0), tl.minimum(end - 32 * word, 32)
            bits = (-1 << low) & ~(-2 << tl.maximum(high - 1, 0))
            tl.atomic_or(own[:, None] + word * 64, bits, (picks >= 0) & (high > 0), sem="relaxed")
    tl.store(faults + query * groups + group, tl.max(bad.to(tl.int32), 1), exists)
    tl.debug_barrier()

    live += group.to(tl.int64) * key_tile_ids + first_tile_id(layout_k, sequence, 32)
    for first in range(0, own_words, _WORDS):
        words_at = first + tl.arange(0, _WORDS)
        found = tl.load(own[None, :] + words_at[:, None] * 64, words_at[:, None] < own_words, other=0, volatile=True)
        union = tl.reduce_or(found, 1)
        tl.atomic_or(live + words_at, union, union != 0, sem="relaxed")


@triton.jit
def _copy(
    source: tl.tensor, target: tl.tensor, row: tl.tensor, exists: tl.tensor, is_live: tl.tensor, size: tl.constexpr
) -> None:
    channel = tl.arange(0, source.shape[1])[None, :]
    inside = exists & (channel < size)
    tl.store(target + row * size + channel, tl.load(source, inside & is_live, other=0.0), inside)


@kernel("seqmix_sparse_attention_clear_keys", "sequences", "total", "groups", "key_heads", "key_tile_ids")
def _clear(
    k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple, k_copy: tl.tensor, v_copy: tl.tensor,
    live: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, groups: tl.tensor,
    key_heads: tl.tensor, key_tile_ids: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Copy 32 keys of one head, with zeros for those that none of its groups picks."""
    layout, tile_id, head = (cu_seqlens, sequences, total), tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    sequence, number = locate(layout, tile_id, 32)
    batch, start, keys = span(layout, sequence)
    bits, bit = tl.zeros([], tl.int32), tl.arange(0, 32)[:, None]
    for group in range(head * groups // key_heads, tl.cdiv((head + 1) * groups, key_heads)):
        bits |= tl.load(live + tl.cast(group, tl.int64) * key_tile_ids + tile_id)
    token, exists = start + number * 32 + bit, number * 32 + bit < keys
    row, is_live = (batch * total + token) * key_heads + head, (bits >> bit & 1) != 0
    _copy(rows_at(k, k_strides, batch, token, head.to(tl.int64), cfg.keys), k_copy, row, exists, is_live, cfg.key_size)
    _copy(
        rows_at(v, v_strides, batch, token, head.to(tl.int64), cfg.values), v_copy, row, exists, is_live, cfg.value_size
    )


@kernel("seqmix_sparse_attention_spoil", "sequences", "total", "groups", "heads")
def _spoil(
    faults: tl.tensor, out: tl.tensor, lse: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor,
    groups: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """NaN for the queries that have an index out of range."""
    _, _, group, _, query, exists = _assign((cu_seqlens, sequences, total), groups)
    bad, channel = tl.load(faults + query * groups + group, exists, other=0) != 0, tl.arange(0, cfg.values)[None, :]
    for member in range(tl.where(tl.max(bad.to(tl.int32)) != 0, heads // groups, 0)):
        head = group * (heads // groups) + member
        tl.store(lse + (query // total * heads + head) * total + query % total, float("nan"), bad)
        at = out + (query * heads + head)[:, None] * cfg.value_size + channel
        tl.store(at, float("nan"), bad[:, None] & (channel < cfg.value_size))


def _sized(p: Problem) -> _Config:
    keys, values = int(p.q.shape[3]), int(p.value_size)
    return _Config(key_size=keys, value_size=values, keys=power_of_two(keys), values=power_of_two(values))


def _prepare(plan: Plan, p: Problem) -> tuple[DenseProblem, Array, Array]:
    """The dense call, its bits, and which queries have an index out of range."""
    (batch, queries, groups, count), (_, keys, key_heads, _), block = p.indices.shape, p.k.shape, int(p.block)
    tile_ids = sequences.tile_ids(batch, queries, p.cu_seqlens, 64)
    key_tile_ids, words = sequences.tile_ids(batch, keys, p.cu_seqlens_k, 32), ceil_div(keys, 128) * 4
    picked = plan.new("picked", (tile_ids + 1, groups, words, 64), torch.int32)  # a work tile may overhang by one
    faults = plan.new("faults", (batch, queries, groups), torch.int32)
    fill(plan, 0, live := plan.new("live", (groups, key_tile_ids), torch.int32))
    copies: Any = [plan.new("cleared", x.shape, x.dtype) for x in (p.k, p.values)]
    whole, shared = p.on_all_keys(*copies), {"live": live, "groups": groups, "key_tile_ids": key_tile_ids}
    is_aligned = block == 1 or (p.key_ranges is None and (32 % block == 0 or block % 32 == 0))
    cfg = _Config(block, ceil_div(block, 32) + (not is_aligned), p.key_ranges is not None)
    plan.launch(
        _mark, tile_ids * groups * _PARTS.value, cfg, indices=plan.dense(p.indices), spans=list_spans(plan, p.layout),
        picked=picked, faults=faults, count=count, words=words, **shared, **ranges.layouts(whole),
    )  # fmt: skip
    plan.launch(
        _clear, key_tile_ids * key_heads, _sized(p), k=p.k, v=p.values, k_copy=copies[0], v_copy=copies[1],
        key_heads=key_heads, **shared, **layout_arguments(batch, keys, p.cu_seqlens_k),
    )  # fmt: skip
    return whole, picked, faults


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    whole, picked, faults = _prepare(plan, p)
    dense.forward(plan, whole, out, lse, picked)
    plan.launch(
        _spoil, (picked.shape[0] - 1) * picked.shape[1] * _PARTS.value, _sized(p), faults=faults, out=out, lse=lse,
        groups=picked.shape[1], heads=p.q.shape[2], **layout_arguments(p.q.shape[0], p.q.shape[1], p.cu_seqlens),
    )  # fmt: skip


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    whole, picked, _ = _prepare(plan, p)
    return dense.backward(plan, whole, kept, grads, picked)
