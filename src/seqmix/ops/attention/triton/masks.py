"""Which inner tiles a program of attention visits, and which pairs inside them count.

Causal masks, windows and sequence ends give a run of tiles. A block mask narrows that to a run within a list of the
tiles that it touches. Key ranges and a key mask cut it into shorter runs, and leave out what lies between them. Tiles
in which every pair counts are `clear` and skip all masking. A run's `edge` tiles lie on either side of its clear ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.attention.triton import ranges
from seqmix.runtime.triton.launch import kernel

_SCANNED = tl.constexpr(256)  # the most tiles in a run that is cut by key ranges


class Run(NamedTuple):
    """Numbers of inner tiles, or with a block mask places in its list."""

    begin: tl.tensor
    clear_begin: tl.tensor
    clear_end: tl.tensor
    end: tl.tensor


class Blocks(NamedTuple):
    """A block mask [planes, heads, ...] as bytes, with its `list_tiles`. `rows` are outer blocks."""

    lists: tl.tensor
    allowed: tl.tensor
    planes: tl.tensor
    heads: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


class BlockRange(NamedTuple):
    """What one outer tile sees. A mask that the call lacks is 0."""

    run: Run
    first: tl.tensor  # its first token
    low: tl.tensor  # by the window, its row r sees the inner tokens from low + r up to high + r
    high: tl.tensor
    inner_length: tl.tensor
    blocks: Blocks  # moved to its own list of tiles and its own plane
    ranges: ranges.Ranges


@triton.jit
def _tile_counts(rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    return tl.cdiv(rows * cfg.outer_block, cfg.outer), tl.cdiv(columns * cfg.inner_block, cfg.inner)


@triton.jit
def _allowed(
    blocks: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """The mask at an outer and an inner block. In memory it is [query blocks, key blocks]."""
    at = tl.cast(column, tl.int64) * rows + row if cfg.by_key else tl.cast(row, tl.int64) * columns + column
    return tl.load(blocks + at, tl.maximum(row - rows, column - columns) < 0, other=0) != 0


@triton.jit
def _seen_by_tile(own: ranges.Ranges, first: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """First and end of the inner tokens that meet the outer tile."""
    token = first + tl.arange(0, cfg.outer)
    if cfg.by_key:
        at, inside = own.key_tiles + token // ranges.TILE * ranges.FIELDS, ranges.is_live(own, token)
        seen = tl.min(tl.load(at + 2, inside, other=ranges.FAR)), tl.max(tl.load(at + 3, inside, other=0))
    else:
        firsts, ends = ranges.load_ranges(own, token)
        seen = ranges.summarize(firsts, ends, token < own.queries)[:2]
    return seen


@triton.jit
def find_block_range(
    first: tl.tensor, queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, blocks: Blocks,
    own_ranges: ranges.Ranges, sequence: tl.tensor, head: tl.tensor, cfg: tl.constexpr,
) -> BlockRange:  # fmt: skip
    """The visit of the outer tile that starts at token `first`."""
    if cfg.by_key:
        outer_length, inner_length, before, after = keys, queries, right, left
    else:
        outer_length, inner_length, before, after = queries, keys, left, right
    low, high = first + inner_length - outer_length - before, first + inner_length - outer_length + after + 1
    last = tl.minimum(cfg.outer, outer_length - first) - 1
    if cfg.ranged:
        first_seen, end_seen = _seen_by_tile(own_ranges, first, cfg)
    else:
        first_seen, end_seen = tl.maximum(low, 0), tl.maximum(tl.minimum(high + last, inner_length), 0)
    begin = first_seen // cfg.inner
    end = tl.maximum(tl.cdiv(end_seen, cfg.inner), begin)
    clear_begin = tl.minimum(tl.cdiv(tl.maximum(low + last, 0), cfg.inner), end)
    clear_end = tl.maximum(tl.maximum(tl.minimum(high, inner_length), 0) // cfg.inner, clear_begin)
    if cfg.outer_block > 0:
        outer_tiles, inner_tiles = _tile_counts(blocks.rows, blocks.columns, cfg)
        plane = (sequence % blocks.planes).to(tl.int64) * blocks.heads + head % blocks.heads
        counts = blocks.lists + (plane * outer_tiles + first // cfg.outer) * (2 * inner_tiles + 1)
        covered = first // cfg.outer < outer_tiles
        begin = tl.load(counts + tl.minimum(begin, inner_tiles), covered, other=0)
        end = tl.load(counts + tl.minimum(end, inner_tiles), covered, other=0)
        if cfg.fine_mask:
            clear_begin, clear_end = begin, begin
        else:
            clear_begin = tl.load(counts + tl.minimum(clear_begin, inner_tiles), covered, other=0)
            clear_end = tl.load(counts + tl.minimum(clear_end, inner_tiles), covered, other=0)
        allowed = blocks.allowed + plane * blocks.rows * blocks.columns
        own_blocks = Blocks(counts + inner_tiles + 1, allowed, blocks.planes, blocks.heads, blocks.rows, blocks.columns)
    else:
        own_blocks = 0
    return BlockRange(Run(begin, clear_begin, clear_end, end), first, low, high, inner_length, own_blocks, own_ranges)


@triton.jit
def _classify(block_range: BlockRange, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For the inner tiles that start at these tokens: whether any pair may count, and whether all do."""
    own, outer = block_range.ranges, block_range.first + tl.arange(0, cfg.outer)
    if cfg.by_key:
        tl.static_assert(cfg.inner <= ranges.TILE)
        any_first, any_end = ranges.load_query_tiles(own, token, 0)
        all_first, all_end = ranges.load_query_tiles(own, token, 2)
        key, end_key = block_range.first, block_range.first + cfg.outer
        any_live, all_live = True, tl.min(ranges.is_live(own, outer).to(tl.int32)) != 0
    else:
        firsts, ends = ranges.load_ranges(own, outer)
        any_first, any_end, all_first, all_end = ranges.summarize(firsts, ends, outer < own.queries)
        key, end_key = token, token + cfg.inner
        word = ranges.live_words(own, token)
        any_live, all_live = word != 0, word == -1
        for offset in tl.static_range(32, cfg.inner, 32):
            word = ranges.live_words(own, token + offset)
            any_live, all_live = any_live | (word != 0), all_live & (word == -1)
    return (any_first < end_key) & (any_end > key) & any_live, (all_first <= key) & (all_end >= end_key) & all_live


@triton.jit
def next_run(block_range: BlockRange, start: tl.tensor, cfg: tl.constexpr) -> Run:
    """With key ranges, the first run from `start` on. It may be empty, but it ends after `start`."""
    place, limit = start + tl.arange(0, _SCANNED), tl.minimum(start + _SCANNED, block_range.run.end)
    tile = tl.load(block_range.blocks.lists + place, place < limit, other=0) if cfg.outer_block > 0 else place
    touched, clear = _classify(block_range, tile * cfg.inner, cfg)
    clear &= (place >= block_range.run.clear_begin) & (place < block_range.run.clear_end)
    begin = tl.minimum(tl.min(tl.where(touched, place, limit)), limit)
    end = tl.minimum(tl.min(tl.where(~touched & (place > begin), place, limit)), limit)
    clear_begin = tl.minimum(tl.min(tl.where(clear & (place >= begin), place, end)), end)
    clear_end = tl.minimum(tl.min(tl.where(~clear & (place > clear_begin), place, end)), end)
    return Run(
        begin, clear_begin, clear_end, tl.minimum(tl.min(tl.where(clear & (place > clear_end), place, end)), end)
    )


@triton.jit
def tile_count(run: Run, edge: tl.constexpr) -> tl.tensor:
    return run.end - run.begin - (run.clear_end - run.clear_begin) if edge else run.clear_end - run.clear_begin


@triton.jit
def tile_token(block_range: BlockRange, run: Run, i: tl.tensor, edge: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """The first token of the `i`-th edge tile, or clear tile."""
    if edge:
        tile = run.begin + i + tl.where(run.begin + i < run.clear_begin, 0, run.clear_end - run.clear_begin)
    else:
        tile = run.clear_begin + i
    if cfg.outer_block > 0:
        tile = tl.load(block_range.blocks.lists + tile)
    return tile * cfg.inner


@triton.jit
def visible(block_range: BlockRange, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Which pairs [outer, inner] of an edge tile count."""
    outer, inner = tl.arange(0, cfg.outer)[:, None], tl.arange(0, cfg.inner)[None, :]
    if cfg.ranged:
        query, key = (
            (token + inner, block_range.first + outer) if cfg.by_key else (block_range.first + outer, token + inner)
        )
        first, end = ranges.load_ranges(block_range.ranges, query)
        mask = (key >= first) & (key < end) & ranges.is_live(block_range.ranges, key)
    else:
        mask = (inner >= block_range.low - token + outer) & (
            inner < tl.minimum(block_range.high + outer, block_range.inner_length) - token
        )
    if cfg.fine_mask:
        row = (block_range.first + outer) // cfg.outer_block
        column = (token if cfg.inner_block % cfg.inner == 0 else token + inner) // cfg.inner_block
        if cfg.outer_block % cfg.outer == 0:
            row = block_range.first // cfg.outer_block
        mask &= _allowed(
            block_range.blocks.allowed, row, column, block_range.blocks.rows, block_range.blocks.columns, cfg
        )
    return mask


@kernel("seqmix_attention_list_tiles", "rows", "columns")
def list_tiles(blocks: tl.tensor, lists: tl.tensor, rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> None:
    """For each outer tile of a mask of `rows` outer and `columns` inner blocks, with n inner tiles, write the n + 1
    counts of touched tiles before each tile, and then the touched tiles' numbers."""
    outer_tiles, inner_tiles = _tile_counts(rows, columns, cfg)
    first = tl.program_id(0) % outer_tiles * cfg.outer
    blocks += (tl.program_id(0) // outer_tiles).to(tl.int64) * rows * columns
    lists += tl.program_id(0).to(tl.int64) * (2 * inner_tiles + 1)
    found = 0
    for start in range(0, inner_tiles + 1, 128):
        tile = start + tl.arange(0, 128)
        touched = tl.zeros([128], tl.int32)
        for row in range(first // cfg.outer_block, tl.minimum(tl.cdiv(first + cfg.outer, cfg.outer_block), rows)):
            for within in tl.static_range(0, cfg.inner, 16):
                column = (tile * cfg.inner + within) // cfg.inner_block
                touched |= _allowed(blocks, row, column, rows, columns, cfg).to(tl.int32)
        before = found + tl.cumsum(touched, 0) - touched
        tl.store(lists + tile, before, tile <= inner_tiles)
        tl.store(lists + inner_tiles + 1 + before, tile, touched != 0)
        found += tl.sum(touched)
