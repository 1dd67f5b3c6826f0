"""Sequence bounds on the device, for dense and packed batches alike.

A `layout` is the tuple (cu_seqlens or None, number of sequences, length of the time axis). The boundaries are the
canonical ones that `indices` writes: int32, rising, and on the time axis.
"""

import triton
import triton.language as tl

from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments


def layout_arguments(batch: int, length: int, cu_seqlens: Array | None) -> Arguments:
    """The three arguments of which a kernel makes its `layout`."""
    return {"cu_seqlens": cu_seqlens, "sequences": sequences.count(batch, cu_seqlens), "total": length}


@triton.jit
def span(layout: tl.tuple, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch index and first token (both 64-bit, for addressing), and its length."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        batch, start, length = sequence.to(tl.int64), tl.zeros([], tl.int64), total
    else:
        first = tl.load(cu_seqlens + sequence)
        batch, start = tl.zeros([], tl.int64), first.to(tl.int64)
        length = tl.load(cu_seqlens + sequence + 1) - first
    return batch, start, length


@triton.jit
def first_tile_id(layout: tl.tuple, sequence: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The tile id of a sequence's first tile, as `seqmix.runtime.sequences.tile_ids` lays them out."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        tile_id = sequence * tl.cdiv(total, tile)
    else:
        tile_id = tl.load(cu_seqlens + sequence) // tile + sequence
    return tile_id


@triton.jit
def locate(layout: tl.tuple, tile_id: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The sequence that owns a tile id, and the number of the tile in it. A spare tile id's tile lies past the end."""
    cu_seqlens, sequences, total = layout
    if cu_seqlens is None:
        tiles = tl.cdiv(total, tile)
        sequence, number = tile_id // tiles, tile_id % tiles
    else:
        # A 32-way search: each round is one load by one warp.
        sequence, candidates = tl.zeros([], tl.int32), sequences
        while candidates > 1:
            step = tl.cdiv(candidates, 32)
            probes = tl.minimum(sequence + step * tl.arange(0, 32), sequences - 1)
            sequence = tl.max(tl.where(first_tile_id(layout, probes, tile) <= tile_id, probes, sequence))
            candidates = step
        number = tile_id - first_tile_id(layout, sequence, tile)
        number = tl.where(number < 0, total // tile + 1, number)
    return sequence, number


@triton.jit
def locate_all(layout: tl.tuple, tile_ids: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """`locate` for a vector of tile ids, each lane with a binary search of its own."""
    cu_seqlens, sequences, total = layout
    if cu_seqlens is None:
        tiles = tl.cdiv(total, tile)
        sequence, number = tile_ids // tiles, tile_ids % tiles
    else:
        sequence, candidates = tl.zeros_like(tile_ids), sequences
        while candidates > 1:
            candidates = (candidates + 1) // 2
            probe = tl.minimum(sequence + candidates, sequences - 1)
            sequence = tl.where(first_tile_id(layout, probe, tile) <= tile_ids, probe, sequence)
        number = tile_ids - first_tile_id(layout, sequence, tile)
        number = tl.where(number < 0, total // tile + 1, number)
    return sequence, number
