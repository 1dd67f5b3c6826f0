"""The Triton kernels around the Hopper backward, each with a program per head and tile of 64 queries."""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.ops.attention.triton import ranges, tiles
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import locate

COUNTERS = tl.constexpr(2)  # one for each kernel of a backward


@dataclass(frozen=True)
class Config:
    key_size: int
    value_size: int
    width: int  # of a row of `Sums`
    values: int  # a power of two
    warps: int = 4
    stages: int = 1


@triton.jit
def _assign(layout: tl.tuple, program: tl.tensor, heads: tl.tensor, tile_ids: tl.tensor) -> tl.tuple:
    """A program's sequence, head, first query, and entry in [heads, tile ids]."""
    tile_id, head = program // heads, program % heads
    sequence, number = locate(layout, tile_id, 64)
    return sequence, head, number * 64, head.to(tl.int64) * tile_ids + tile_id


@triton.jit
def _is_ordered(query_tiles: tl.tensor, tile_id: tl.tensor, ordered_keys: tl.tensor) -> tl.tensor:
    """`is_ordered` of attention_mask.cuh, for a call where only some tiles are. Other calls give no `query_tiles`."""
    if query_tiles is None:
        ordered = False
    else:
        at = query_tiles + tile_id * ranges.FIELDS
        ordered = tl.load(at + 1) - tl.load(at) <= ordered_keys
    return ordered


@triton.jit
def _store_channels(
    target: tiles.Matrix, first: tl.tensor, channel: tl.constexpr, tile: tl.tensor, cfg: tl.constexpr
) -> None:
    tiles.store_tile(
        tiles.Matrix(target.start + channel, target.stride, target.rows, 0), first, tile, cfg.key_size - channel
    )


@kernel("seqmix_attention_prepare_rows", "ordered_keys", "sequences", "total", "heads", "tile_ids")
def prepare_rows(
    out: tl.tensor, out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, lse: tl.tensor, d_lse: tl.tensor,
    delta: tl.tensor, statistics: tl.tensor, d_q: tl.tensor, d_q_strides: tl.tuple, sums: tl.tensor,
    dq_semaphore: tl.tensor, counters: tl.tensor, query_tiles: tl.tensor, ordered_keys: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, tile_ids: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `Statistics`, and zero whichever of `sums` and `dq_semaphore` is given.

    `delta`, if given, is shaped like lse. The last program zeroes the counters.
    """
    layout, program = (cu_seqlens, sequences, total), tl.program_id(0)
    if program == heads * tile_ids:
        tl.store(counters + tl.arange(0, COUNTERS), 0)
        return
    sequence, head, first, entry = _assign(layout, program, heads, tile_ids)
    outs = tiles.aligned_matrix(out, out_strides, layout, sequence, head)
    if first < outs.rows:
        d_outs, row = tiles.aligned_matrix(d_out, d_out_strides, layout, sequence, head), tl.arange(0, 64)
        at, inside = tiles.row_start(layout, sequence, heads, head) + first + row, first + row < outs.rows
        o = tiles.load_tile(outs, first, 64, cfg.value_size, cfg.values, True).to(tl.float32)
        d_o = tiles.load_tile(d_outs, first, 64, cfg.value_size, cfg.values, True)
        logs = tl.load(lse + at, inside, other=float("-inf"))
        row_sums = tl.sum(o * d_o.to(tl.float32), 1)
        if d_lse is not None:
            row_sums -= tl.load(d_lse + at, inside, other=0.0)
        if delta is not None:
            tl.store(delta + at, row_sums, inside)
        tl.store(statistics + entry * 128 + row, tl.where(logs == float("-inf"), float("inf"), logs * LOG2_E))
        tl.store(statistics + entry * 128 + 64 + row, row_sums)
        if sums is not None:
            zeroes = not _is_ordered(query_tiles, program // heads, ordered_keys)
            for channel in tl.static_range(0, cfg.width, 16):
                tl.store(sums + (entry * cfg.width + channel) * 64 + tl.arange(0, 16 * 64), 0.0, zeroes)
        if dq_semaphore is not None:
            tl.store(dq_semaphore + entry, 0)
            if tl.max((tl.abs(o) > 0).to(tl.int32)) == 0:  # perhaps no work tile meets these queries
                d_qs = tiles.result_matrix(d_q, d_q_strides, layout, sequence, head, cfg.key_size)
                for channel in tl.static_range(0, cfg.key_size, 64):
                    _store_channels(d_qs, first, channel, tl.zeros([64, 64], tl.float32), cfg)


@kernel("seqmix_attention_finish_rows", "ordered_keys", "sequences", "total", "heads")
def finish_rows(
    sums: tl.tensor, d_q: tl.tensor, d_q_strides: tl.tuple, scale: tl.tensor, query_tiles: tl.tensor,
    ordered_keys: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """From `Sums`, which are in the order of the accumulators, to dQ."""
    layout = cu_seqlens, sequences, total
    sequence, head, first, entry = _assign(layout, tl.program_id(0), heads, tl.num_programs(0) // heads)
    d_qs = tiles.result_matrix(d_q, d_q_strides, layout, sequence, head, cfg.key_size)
    if first < d_qs.rows and not _is_ordered(query_tiles, tl.program_id(0) // heads, ordered_keys):
        for channel in tl.static_range(0, cfg.width, 64):
            at = channel * 64 + tl.arange(0, 64 * 64)
            flat = tl.load(sums + entry * (cfg.width * 64) + at, at < cfg.width * 64) * scale
            # [eight columns, warp, row of eight, pair of columns, lower row, column of two]
            parts = tl.reshape(flat.to(d_q.dtype.element_ty), [8, 4, 8, 4, 2, 2])
            _store_channels(d_qs, first, channel, tl.reshape(tl.permute(parts, [1, 4, 2, 0, 3, 5]), [64, 64]), cfg)
