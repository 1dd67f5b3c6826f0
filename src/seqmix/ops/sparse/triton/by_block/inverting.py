"""Inverting the picks of a chunk of queries: for each block of keys, the queries that picked it.

An *entry* is a query of the chunk and one of its picks: see `unpacked`. A block that a query names twice gets one
entry. A *work tile* is one block and up to ENTRIES of its entries.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.ops.sparse.problem import Problem
from seqmix.picks.triton import spans
from seqmix.picks.triton.listing import load_picks
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Loop, Plan
from seqmix.runtime.plans.symbols import Size, sym_max, sym_min
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.sequences import first_tile_id, locate, span

ENTRIES = tl.constexpr(64)
_PICKS, _QUERIES = tl.constexpr(32), tl.constexpr(1024)  # at a time
_MOST_CHUNK_BYTES, _MOST_CHUNK_QUERIES = 2**29, 2**11


class Inverse(NamedTuple):
    """One argument of a kernel."""

    indices: Array
    spans: Array  # [queries of the batch, 4]: what `spans.span` returns
    faults: Array  # [size, groups]: 0, or a flag of `spans`
    entries: Array  # [groups, block ids, size]
    work_tiles: Array  # [work tiles, 6]: see `_list_entries`
    counters: Array  # [turns]: how many work tiles there are
    queries: Size  # of the batch
    size: Size  # the queries of a chunk
    groups: Size
    picks: Size
    block_ids: Size


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each size is followed by the same as padded."""

    block: int
    inner: int
    key_size: int
    keys: int
    value_size: int
    values: int
    group: int
    members: int  # of a group, that a program takes when it works by query
    rows: int  # entries times heads, at a time
    warps: int = 4
    stages: int = 1


def config_of(p: Problem, rows: int) -> Config:
    """`rows` are for heads of up to 128."""
    block, key_size, value_size = int(p.block), int(p.q.shape[3]), int(p.value_size)
    return Config(
        block=block, inner=power_of_two(block, 16), key_size=key_size, keys=power_of_two(key_size, 16),
        value_size=value_size, values=power_of_two(value_size, 16), group=p.group,
        members=min(power_of_two(p.group), 16), rows=rows if max(key_size, value_size) <= 128 else rows // 2,
    )  # fmt: skip


@triton.jit
def unpacked(entry: tl.tensor) -> tl.tuple:
    """Its query in the chunk, how many of the block's keys that sees, and the place of its pick."""
    return entry & 2047, (entry >> 11 & 127) + 1, entry >> 18


@kernel("seqmix_sparse_attention_invert", "turn", "per_query")
def _invert(
    inverse: Inverse, turn: tl.tensor, given: spans.Keys, table: tl.tensor, partial_lse: tl.tensor,
    per_query: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For a query and group, write each pick's entry into `table` [groups, block ids, size]."""
    own, group = tl.program_id(0) // inverse.groups, tl.program_id(0) % inverse.groups
    query = (turn * inverse.size + own).to(tl.int64)
    visible = tl.load(inverse.spans + 4 * query + 2, query < inverse.queries, other=0)
    keys = tl.load(inverse.spans + 4 * query + 3, query < inverse.queries, other=spans.PADDING)
    if given.cu_seqlens is None:
        sequence = (query // given.queries).to(tl.int32)
    else:
        sequence = spans.sequence_of(given, query.to(tl.int32))
    first_id = first_tile_id((given.cu_seqlens_k, given.sequences, given.length), sequence, cfg.block)
    at, bad = inverse.indices + (query * inverse.groups + group) * inverse.picks, tl.zeros([_PICKS], tl.int1)
    for first in range(0, tl.where(keys >= 0, inverse.picks, 0), _PICKS):
        place = first + tl.arange(0, _PICKS)
        picks, out_of_range = load_picks(at, place, inverse.picks, visible, keys, cfg.block)
        seen = tl.minimum(visible - picks * cfg.block, cfg.block)
        row = (group * inverse.block_ids + first_id + picks).to(tl.int64)
        tl.store(table + row * inverse.size + own, own | seen - 1 << 11 | place << 18, picks >= 0)
        bad |= out_of_range
    fault = tl.where(tl.max(bad.to(tl.int32)) != 0, spans.INVALID, 0)
    tl.store(inverse.faults + tl.program_id(0), tl.where(keys < 0, keys, fault))
    if partial_lse is not None:  # which stays so for the places that get no entry
        own_lse = partial_lse + tl.program_id(0).to(tl.int64) * per_query
        for first in range(0, per_query, 256):
            cleared = first + tl.arange(0, 256)
            tl.store(own_lse + cleared, float("-inf"), cleared < per_query)


@kernel("seqmix_sparse_attention_list_entries", "turn")
def _list_entries(inverse: Inverse, turn: tl.tensor, given: spans.Keys, table: tl.tensor, cfg: tl.constexpr) -> None:
    """Compact a row of `table`, and leave it empty for the next chunk.

    A work tile is its group, its first entry and their number, and its keys' batch index, first token and number.
    """
    row, count, seen = tl.program_id(0) * inverse.size, tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, inverse.size, _QUERIES):
        query = first + tl.arange(0, _QUERIES)
        entry = tl.load(table + row + query, query < inverse.size, other=-1)
        is_entry = (entry >= 0).to(tl.int32)
        tl.store(inverse.entries + row + count + tl.cumsum(is_entry, 0) - 1, entry, entry >= 0)
        tl.store(table + row + query, -1, entry >= 0)
        count += tl.sum(is_entry)
        seen = tl.maximum(seen, tl.max(unpacked(entry)[1] * is_entry))
    if count > 0:
        layout, group = (given.cu_seqlens_k, given.sequences, given.length), tl.program_id(0) // inverse.block_ids
        sequence, number = locate(layout, tl.program_id(0) % inverse.block_ids, cfg.block)
        outer, origin, _ = span(layout, sequence)
        tiles = tl.cdiv(count, ENTRIES)
        first_tile = tl.atomic_add(inverse.counters + turn, tiles, sem="relaxed")
        for i in range(tiles):
            before = i * count // tiles
            fields = group, row + before, (i + 1) * count // tiles - before, outer, origin + number * cfg.block, seen
            for field in tl.static_range(6):
                tl.store(inverse.work_tiles + 6 * (first_tile + i) + field, fields[field])


class Inverter:
    """A call's scratch, and the launches that fill it for each chunk, whose queries each need `query_bytes` more."""

    def __init__(self, plan: Plan, p: Problem, query_bytes: Size) -> None:
        (batch, tokens, groups, picks), self.plan, self.p = p.indices.shape, plan, p
        queries, ids = batch * tokens, sequences.tile_ids(batch, p.k.shape[1], p.cu_seqlens_k, int(p.block))
        fitting = sym_max(_MOST_CHUNK_BYTES // (query_bytes + 8 * groups * ids), 1)
        self.turns = ceil_div(queries, sym_min(fitting, _MOST_CHUNK_QUERIES))
        size = ceil_div(queries, self.turns)
        most_tiles = groups * (sym_min(ids, size * picks) + size * picks // ENTRIES.value)
        self.sets = p.q.shape[2] // p.group  # of the heads that share both their picks and their key head
        self.programs = most_tiles * (self.sets // groups)
        fill(plan, -1, table := plan.new("table", (groups, ids, size), torch.int32))
        fill(plan, 0, counters := plan.new("counters", (self.turns,), torch.int32))
        self.table, self.keys = table, spans.keys_of(plan, p.layout)
        self.inverse = Inverse(
            indices=plan.dense(p.indices), spans=spans.list_spans(plan, p.layout),
            faults=plan.new("faults", (size, groups), torch.int32), counters=counters, queries=queries, size=size,
            entries=plan.new("entries", table.shape, torch.int32), groups=groups, picks=picks, block_ids=ids,
            work_tiles=plan.new("work_tiles", (most_tiles, 6), torch.int32),
        )  # fmt: skip
        self.sizes = {"tokens": tokens, "heads": p.q.shape[2]}

    def invert(self, turn: Loop, cfg: Config, partial_lse: Array | None = None) -> None:
        inverse = self.inverse
        shared = {"inverse": inverse, "turn": turn, "given": self.keys, "table": self.table}
        per_query = inverse.picks * (self.p.q.shape[2] // inverse.groups)
        self.plan.launch(
            _invert, inverse.size * inverse.groups, cfg, **shared, partial_lse=partial_lse, per_query=per_query
        )
        self.plan.launch(_list_entries, inverse.groups * inverse.block_ids, cfg, **shared)

    def query_programs(self, cfg: Config) -> Size:
        """For `query_of_program`."""
        return self.inverse.size * self.sets * ceil_div(cfg.group, cfg.members)


@triton.jit
def query_of_program(inverse: Inverse, turn: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Its query in the chunk and in the batch, its heads [members, 1], which of them to write, and whether as NaN."""
    parts: tl.constexpr = (cfg.group + cfg.members - 1) // cfg.members
    member = tl.program_id(0) % parts * cfg.members + tl.arange(0, cfg.members)[:, None]
    number, sets = tl.program_id(0) // parts, heads // cfg.group
    own, first_head = number // sets, number % sets * cfg.group
    fault = tl.load(inverse.faults + own * inverse.groups + first_head // (heads // inverse.groups))
    exists = (member < cfg.group) & (fault != spans.PADDING)
    query, head = (turn * inverse.size + own).to(tl.int64), (first_head + member).to(tl.int64)
    return own.to(tl.int64), query, head, exists, fault == spans.INVALID


@triton.jit
def has_work_tile(inverse: Inverse, turn: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) // (heads // inverse.groups // cfg.group) < tl.load(inverse.counters + turn)


@triton.jit
def work_tile(inverse: Inverse, heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A program's entries, rows and first head. Then its keys [inner, 1]: their place, and which any entry sees."""
    sets = heads // inverse.groups // cfg.group
    at, key = inverse.work_tiles + 6 * (tl.program_id(0) // sets), tl.arange(0, cfg.inner)[:, None]
    first_head = (tl.load(at) * sets + tl.program_id(0) % sets) * cfg.group
    work = inverse.entries + tl.load(at + 1), tl.load(at + 2) * cfg.group, first_head
    return work, tl.load(at + 3).to(tl.int64), tl.load(at + 4).to(tl.int64) + key, key < tl.load(at + 5)


@triton.jit
def rows_of(work: tl.tuple, first: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For `cfg.rows` rows: whether each exists, its head, and its entry's fields."""
    entries, rows, first_head = work
    row = first + tl.arange(0, cfg.rows)
    own, visible, place = unpacked(tl.load(entries + row // cfg.group, row < rows, other=0))
    return row < rows, first_head + row % cfg.group, own, tl.where(row < rows, visible, 0), place
