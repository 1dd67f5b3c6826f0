"""Which inner tiles a program of attention visits, and which pairs inside them count.

Causal masks, windows and sequence ends give a range of tiles. A block mask narrows that to a range within a list of
the tiles that it touches. Tiles wholly inside the range are `clear` and skip all masking. The `edge` tiles lie on
either side of them.
"""

import triton
import triton.language as tl

from seqmix.runtime.triton.launch import kernel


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
def plan_walk(
    first: tl.tensor, lengths: tl.tuple, window: tl.tuple, sparse: tl.tuple, sequence: tl.tensor, head: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The walk of the outer tile that starts at token `first`. `lengths` and `window` are (queries, keys) and
    (left, right); `sparse` is the mask's lists and bytes, then its sequences, heads, outer and inner blocks."""
    if cfg.by_key:
        inner_length, outer_length = lengths
        after, before = window
    else:
        outer_length, inner_length = lengths
        before, after = window
    low, high = first + inner_length - outer_length - before, first + inner_length - outer_length + after + 1
    last = tl.minimum(cfg.outer, outer_length - first) - 1
    begin = tl.maximum(low, 0) // cfg.inner
    end = tl.maximum(tl.cdiv(tl.maximum(tl.minimum(high + last, inner_length), 0), cfg.inner), begin)
    clear_begin = tl.minimum(tl.cdiv(tl.maximum(low + last, 0), cfg.inner), end)
    clear_end = tl.maximum(tl.maximum(tl.minimum(high, inner_length), 0) // cfg.inner, clear_begin)
    lists, blocks, planes, heads, rows, columns = sparse
    if cfg.outer_block > 0:
        outer_tiles, inner_tiles = _tile_counts(rows, columns, cfg)
        plane = (sequence % planes).to(tl.int64) * heads + head % heads
        blocks += plane * rows * columns
        lists += (plane * outer_tiles + first // cfg.outer) * (2 * inner_tiles + 1)
        covered = first // cfg.outer < outer_tiles
        begin = tl.load(lists + tl.minimum(begin, inner_tiles), covered, other=0)
        end = tl.load(lists + tl.minimum(end, inner_tiles), covered, other=0)
        if cfg.fine_mask:
            clear_begin, clear_end = begin, begin
        else:
            clear_begin = tl.load(lists + tl.minimum(clear_begin, inner_tiles), covered, other=0)
            clear_end = tl.load(lists + tl.minimum(clear_end, inner_tiles), covered, other=0)
        listed = lists + inner_tiles + 1, blocks, rows, columns
    else:
        listed = 0, 0, 0, 0
    return (begin, clear_begin, clear_end, end), (first, low, high, inner_length), listed


@triton.jit
def step_count(walk: tl.tuple, edge: tl.constexpr) -> tl.tensor:
    begin, clear_begin, clear_end, end = walk[0]
    return end - begin - (clear_end - clear_begin) if edge else clear_end - clear_begin


@triton.jit
def step_token(walk: tl.tuple, step: tl.tensor, edge: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """The first token of the `step`-th edge tile, or clear tile."""
    begin, clear_begin, clear_end, _ = walk[0]
    if edge:
        tile = begin + step + tl.where(begin + step < clear_begin, 0, clear_end - clear_begin)
    else:
        tile = clear_begin + step
    if cfg.outer_block > 0:
        tile = tl.load(walk[2][0] + tile)
    return tile * cfg.inner


@triton.jit
def visible(walk: tl.tuple, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Which pairs [outer, inner] of an edge tile count."""
    first, low, high, inner_length = walk[1]
    outer, inner = tl.arange(0, cfg.outer)[:, None], tl.arange(0, cfg.inner)[None, :]
    mask = (inner >= low - token + outer) & (inner < tl.minimum(high + outer, inner_length) - token)
    if cfg.fine_mask:
        _, blocks, rows, columns = walk[2]
        row = (first + outer) // cfg.outer_block
        column = (token if cfg.inner_block % cfg.inner == 0 else token + inner) // cfg.inner_block
        if cfg.outer_block % cfg.outer == 0:
            row = first // cfg.outer_block
        mask &= _allowed(blocks, row, column, rows, columns, cfg)
    return mask


@kernel("rows", "columns")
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
