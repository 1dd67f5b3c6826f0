"""Which tile a program of attention owns, and its loads and stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.attention.triton import ranges
from seqmix.runtime.triton.sequences import first_slot, locate, span


class Matrix(NamedTuple):
    """One head of one sequence."""

    start: tl.tensor
    stride: tl.tensor
    rows: tl.tensor


@triton.jit
def assign(layout: tl.tuple, heads: tl.tensor, section: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and first outer token.

    A section of heads, few enough to share the L2 cache, runs together. Its tiles go in order of falling work under a
    causal mask, so that the last programs to start are short.
    """
    program, slots = tl.program_id(0), tl.num_programs(0) // heads
    slot, head = program // section % slots, program // (section * slots) * section + program % section
    sequence, number = locate(layout, slot if cfg.by_key else slots - 1 - slot, cfg.outer)
    return sequence, head, number * cfg.outer


@triton.jit
def matrix(x: tl.tensor, strides: tl.tuple, layout: tl.tuple, sequence: tl.tensor, head: tl.tensor) -> Matrix:
    batch, start, length = span(layout, sequence)
    return Matrix(x + batch * strides[0] + start * strides[1] + head.to(tl.int64) * strides[2], strides[1], length)


@triton.jit
def row_start(layout: tl.tuple, sequence: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a head of a sequence starts in a contiguous [batch, heads, queries]."""
    batch, start, _ = span(layout, sequence)
    return (batch * heads + head) * layout[2] + start


@triton.jit
def statistics_start(
    statistics: tl.tensor, layout: tl.tuple, sequence: tl.tensor, head: tl.tensor, slots: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Where a head of a sequence starts in the backward's [heads, slots, row tile, 2] of lse and delta.

    Padded and aligned, they load in vectors with no mask. Each thread of the keys' kernel needs a quarter of a tile.
    """
    slot = head.to(tl.int64) * slots + first_slot(layout, sequence, cfg.row_tile)
    return statistics + slot * (2 * cfg.row_tile)


@triton.jit
def load_tile(
    source: Matrix, first: tl.tensor, rows: tl.constexpr, size: tl.constexpr, padded: tl.constexpr,
    ragged: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of a matrix, padded with zeros. Only a `ragged` tile may pass the last row."""
    x, stride, length = source
    row, channel = tl.arange(0, rows)[:, None], tl.arange(0, padded)[None, :]
    at = x + tl.cast(first, tl.int64) * stride + (row * stride + channel)
    if size != padded:
        tile = tl.load(at, (row < length - first) & (channel < size), other=0.0)
    elif ragged:
        tile = tl.load(at, row < length - first, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def load_keys(
    source: Matrix, own: ranges.Ranges, first: tl.tensor, rows: tl.constexpr, size: tl.constexpr, padded: tl.constexpr,
    edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`load_tile` for k and v, with zeros for the keys that are not live."""
    if edge and cfg.ranged:
        row, channel = tl.arange(0, rows)[:, None], tl.arange(0, padded)[None, :]
        at = source.start + tl.cast(first, tl.int64) * source.stride + (row * source.stride + channel)
        tile = tl.load(at, ranges.is_live(own, first + row) & (channel < size), other=0.0)
    else:
        tile = load_tile(source, first, rows, size, padded, edge)
    return tile


@triton.jit
def store_tile(target: Matrix, first: tl.tensor, tile: tl.tensor, size: tl.constexpr) -> None:
    x, stride, length = target
    row, channel = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(
        x + first.to(tl.int64) * stride + (row * stride + channel), tile, (row < length - first) & (channel < size)
    )
