"""Sequence bounds on the device, for dense and packed batches alike.

A `layout` is the tuple (cu_seqlens or None, number of sequences, length of the time axis). Boundaries are clamped to
the time axis, so bad ones give meaningless results but never a stray access.
"""

from typing import Any

import triton
import triton.language as tl

from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan


def layout_arguments(plan: Plan, batch: int, length: int, cu_seqlens: Array | None) -> dict[str, Any]:
    """The three arguments of which a kernel makes its `layout`."""
    return {"cu_seqlens": plan.dense(cu_seqlens), "sequences": sequences.count(batch, cu_seqlens), "total": length}


@triton.jit
def boundary(cu_seqlens: tl.tensor, i: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + i), 0), total).to(tl.int32)


@triton.jit
def span(layout: tl.tuple, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch index and first token (both 64-bit, for addressing), and its length."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        batch, start, length = sequence.to(tl.int64), tl.zeros([], tl.int64), total
    else:
        first = boundary(cu_seqlens, sequence, total)
        batch, start = tl.zeros([], tl.int64), first.to(tl.int64)
        length = tl.maximum(boundary(cu_seqlens, sequence + 1, total) - first, 0)
    return batch, start, length


@triton.jit
def first_slot(layout: tl.tuple, sequence: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The slot of a sequence's first tile, as `seqmix.runtime.sequences.slots` lays them out."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        slot = sequence * tl.cdiv(total, tile)
    else:
        slot = boundary(cu_seqlens, sequence, total) // tile + sequence
    return slot


@triton.jit
def locate(layout: tl.tuple, slot: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The sequence that owns a slot, and the number of the tile in it. A spare slot's tile lies past the end."""
    cu_seqlens, sequences, total = layout
    if cu_seqlens is None:
        tiles = tl.cdiv(total, tile)
        sequence, number = slot // tiles, slot % tiles
    else:
        # A 32-way search: each round is one load by one warp.
        sequence, candidates = tl.zeros([], tl.int32), sequences
        while candidates > 1:
            step = tl.cdiv(candidates, 32)
            probes = tl.minimum(sequence + step * tl.arange(0, 32), sequences - 1)
            sequence = tl.max(tl.where(first_slot(layout, probes, tile) <= slot, probes, sequence))
            candidates = step
        number = slot - first_slot(layout, sequence, tile)
        number = tl.where(number < 0, total // tile + 1, number)
    return sequence, number


@triton.jit
def locate_all(layout: tl.tuple, slots: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """`locate` for a vector of slots, each lane with a binary search of its own."""
    cu_seqlens, sequences, total = layout
    if cu_seqlens is None:
        tiles = tl.cdiv(total, tile)
        sequence, number = slots // tiles, slots % tiles
    else:
        sequence, candidates = tl.zeros_like(slots), sequences
        while candidates > 1:
            candidates = (candidates + 1) // 2
            probe = tl.minimum(sequence + candidates, sequences - 1)
            sequence = tl.where(first_slot(layout, probe, tile) <= slots, probe, sequence)
        number = slots - first_slot(layout, sequence, tile)
        number = tl.where(number < 0, total // tile + 1, number)
    return sequence, number
