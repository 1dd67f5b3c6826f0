"""The Triton kernels around the Hopper backward, each with a program per head and tile of 64 queries."""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.ops.attention.triton import tiles
from seqmix.ops.attention.triton.scores import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import locate


@dataclass(frozen=True)
class Config:
    key_size: int
    value_size: int
    warps: int = 4
    stages: int = 1


@triton.jit
def _assign(layout: tl.tuple, heads: tl.tensor) -> tl.tuple:
    """This program's sequence, head, first query, and entry in [heads, slots]."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    sequence, number = locate(layout, slot, 64)
    return sequence, head, number * 64, head.to(tl.int64) * (tl.num_programs(0) // heads) + slot


@kernel("seqmix_attention_prepare_rows", "sequences", "total", "heads")
def prepare_rows(
    out: tl.tensor, out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, lse: tl.tensor, d_lse: tl.tensor,
    delta: tl.tensor, statistics: tl.tensor, sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write `Statistics` and zero `Sums`. `delta`, if given, is shaped like lse."""
    layout = cu_seqlens, sequences, total
    sequence, head, first, entry = _assign(layout, heads)
    outs, d_outs = (
        tiles.matrix(out, out_strides, layout, sequence, head),
        tiles.matrix(d_out, d_out_strides, layout, sequence, head),
    )
    if first < outs.rows:
        row = tl.arange(0, 64)
        at, inside = tiles.row_start(layout, sequence, heads, head) + first + row, first + row < outs.rows
        o = tiles.load_tile(outs, first, 64, cfg.value_size, cfg.value_size, True)
        d_o = tiles.load_tile(d_outs, first, 64, cfg.value_size, cfg.value_size, True)
        logs = tl.load(lse + at, inside, other=float("-inf"))
        for box in tl.static_range(cfg.key_size // 64):
            tl.store(sums + (entry * cfg.key_size + 64 * box) * 64 + tl.arange(0, 64 * 64), 0.0)
        row_sums = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
        if d_lse is not None:
            row_sums -= tl.load(d_lse + at, inside, other=0.0)
        if delta is not None:
            tl.store(delta + at, row_sums, inside)
        tl.store(statistics + entry * 128 + row, tl.where(logs == float("-inf"), float("inf"), logs * LOG2_E))
        tl.store(statistics + entry * 128 + 64 + row, row_sums)


@kernel("seqmix_attention_finish_rows", "sequences", "total", "heads")
def finish_rows(
    sums: tl.tensor, d_q: tl.tensor, d_q_strides: tl.tuple, scale: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """From `Sums`, which are in the order of the accumulators, to dQ."""
    layout = cu_seqlens, sequences, total
    sequence, head, first, entry = _assign(layout, heads)
    start, stride, length = tiles.matrix(d_q, d_q_strides, layout, sequence, head)
    if first < length:
        for box in tl.static_range(cfg.key_size // 64):
            flat = tl.load(sums + (entry * cfg.key_size + 64 * box) * 64 + tl.arange(0, 64 * 64)) * scale
            # [warp, eight columns, row of eight, pair of columns, upper rows, column of two]
            parts = tl.reshape(flat.to(d_q.dtype.element_ty), [4, 8, 8, 4, 2, 2])
            tile = tl.reshape(tl.permute(parts, [0, 4, 2, 1, 3, 5]), [64, 64])
            tiles.store_tile(tiles.Matrix(start + 64 * box, stride, length), first, tile, 64)
