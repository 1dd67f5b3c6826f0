"""Sequence bounds on the device, for dense and packed batches alike.

A `layout` is the tuple (cu_seqlens or None, number of sequences, length of the time axis). Boundaries are clamped to
the time axis, so bad ones give meaningless results but never a stray access.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.runtime.triton.launch import ceil_div, kernel


@triton.jit
def _boundary(cu_seqlens: tl.tensor, i: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + i), 0), total).to(tl.int32)


@triton.jit
def span(layout: tl.tuple, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch index and first token (both 64-bit, for addressing), and its length."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        batch, start, length = sequence.to(tl.int64), tl.zeros([], tl.int64), total
    else:
        first = _boundary(cu_seqlens, sequence, total)
        batch, start = tl.zeros([], tl.int64), first.to(tl.int64)
        length = tl.maximum(_boundary(cu_seqlens, sequence + 1, total) - first, 0)
    return batch, start, length


@triton.jit
def first_slot(layout: tl.tuple, sequence: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The slot of a sequence's first tile, as `seqmix.runtime.sequences.slots` lays them out."""
    cu_seqlens, _, total = layout
    if cu_seqlens is None:
        slot = sequence * tl.cdiv(total, tile)
    else:
        slot = _boundary(cu_seqlens, sequence, total) // tile + sequence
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


class _Clear(NamedTuple):
    tokens: int = 32
    columns: int = 32
    warps: int = 4
    stages: int = 1


@kernel("sequences", "total")
def _clear_padding(
    x: tl.tensor, strides: tl.tuple, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor,
    outer: tl.tensor, inner: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    first, last = _boundary(cu_seqlens, 0, total), _boundary(cu_seqlens, sequences, total)
    begin = tl.program_id(0) * cfg.tokens
    if (begin < first) | (tl.minimum(begin + cfg.tokens, total) > last):
        tokens = (begin + tl.arange(0, cfg.tokens)).to(tl.int64)[:, None]
        padding = ((tokens < first) | (tokens >= last)) & (tokens < total)
        for block in range(tl.cdiv(outer * inner, cfg.columns)):
            columns = (block * cfg.columns + tl.arange(0, cfg.columns)).to(tl.int64)[None, :]
            at = columns // inner * strides[0] + tokens * strides[1] + columns % inner * strides[2]
            tl.store(x + at, 0.0, mask=padding & (columns < outer * inner))


def clear_padding(cu_seqlens: Tensor | None, *tensors: Tensor | None) -> None:
    """Zero the tokens that lie in no sequence, in tensors [outer, time, ...] whose later axes are contiguous."""
    if cu_seqlens is None:
        return
    for x in tensors:
        if x is not None and x.numel() > 0:
            outer, total = x.shape[:2]
            strides = x.stride()
            _clear_padding.launch(
                ceil_div(total, _Clear().tokens), _Clear(), x, (strides[0], strides[1], strides[-1]), cu_seqlens,
                cu_seqlens.shape[0] - 1, total, outer, x.numel() // (outer * total),
            )  # fmt: skip
