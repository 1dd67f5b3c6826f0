"""Which tile a program of attention owns, and its loads and stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.attention.triton import ranges
from seqmix.runtime.triton.rows import ROW_ALIGNMENT, in_multiples
from seqmix.runtime.triton.sequences import first_tile_id, locate, span


class Matrix(NamedTuple):
    """One head of one sequence. In a tile, its channels come after `lead` zeros."""

    start: tl.tensor
    stride: tl.tensor
    rows: tl.tensor
    lead: tl.tensor


@triton.jit
def assign(layout: tl.tuple, heads: tl.tensor, l2_swizzle: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and first outer token.

    A section of heads, few enough to share the L2 cache, runs together. Its tiles go in order of falling work under a
    causal mask, so that the last programs to start are short.
    """
    program, tile_ids = tl.program_id(0), tl.num_programs(0) // heads
    tile_id, head = (
        program // l2_swizzle % tile_ids,
        program // (l2_swizzle * tile_ids) * l2_swizzle + program % l2_swizzle,
    )
    sequence, number = locate(layout, tile_id if cfg.by_key else tile_ids - 1 - tile_id, cfg.outer)
    return sequence, head, number * cfg.outer


@triton.jit
def _matrix(
    x: tl.tensor, strides: tl.tuple, layout: tl.tuple, sequence: tl.tensor, head: tl.tensor, lead: tl.tensor
) -> Matrix:
    batch, start, length = span(layout, sequence)
    first = x + batch * strides[0] + start * strides[1] + head.to(tl.int64) * strides[2]
    return Matrix(first, strides[1], length, lead)


@triton.jit
def aligned_matrix(
    x: tl.tensor, strides: tl.tuple, layout: tl.tuple, sequence: tl.tensor, head: tl.tensor, lead: tl.tensor = 0
) -> Matrix:
    """Of a tensor from `in_vectors`."""
    return _matrix(x, in_multiples(strides, ROW_ALIGNMENT), layout, sequence, head, lead)


@triton.jit
def result_matrix(
    x: tl.tensor, strides: tl.tuple, layout: tl.tuple, sequence: tl.tensor, head: tl.tensor, size: tl.constexpr,
    lead: tl.tensor = 0,
) -> Matrix:  # fmt: skip
    """Of a contiguous tensor with heads of this size."""
    return _matrix(x, in_multiples(strides, size & -size), layout, sequence, head, lead)


@triton.jit
def row_start(layout: tl.tuple, sequence: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a head of a sequence starts in a contiguous [batch, heads, queries]."""
    batch, start, _ = span(layout, sequence)
    return (batch * heads + head) * layout[2] + start


@triton.jit
def statistics_start(
    statistics: tl.tensor,
    layout: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    tile_ids: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Where a head of a sequence starts in the backward's [heads, tile ids, row tile, 2] of lse and delta.

    Padded and aligned, they load in vectors with no mask. Each thread of the keys' kernel needs a quarter of a tile.
    """
    tile_id = head.to(tl.int64) * tile_ids + first_tile_id(layout, sequence, cfg.row_tile)
    return statistics + tile_id * (2 * cfg.row_tile)


@triton.constexpr_function
def _in_whole_vectors(size: int) -> int:
    return size + -size % ROW_ALIGNMENT.value


@triton.jit
def _holds(source: Matrix, column: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return (column >= source.lead) & (column < source.lead + size)


@triton.jit
def load_tile(
    source: Matrix, first: tl.tensor, rows: tl.constexpr, size: tl.constexpr, padded: tl.constexpr,
    ragged: tl.constexpr, thrifty: tl.constexpr = False, own: tl.tuple = None,
) -> tl.tensor:  # fmt: skip
    """Rows of an `aligned_matrix`, padded with zeros. Only a `ragged` tile may pass the last row.

    If `thrifty`, a loop finds each row's address anew, instead of keeping their offsets in registers. With
    `own`, the rows are keys, and those that are not live are zeros too.
    """
    x, stride, length = source.start - source.lead, source.stride, source.rows
    row, channel = tl.arange(0, rows)[:, None], tl.arange(0, padded)[None, :]
    if thrifty:
        at = x + channel + (first + row).to(tl.int64) * stride
    else:
        at = x + tl.cast(first, tl.int64) * stride + (row * stride + channel)
    if own is not None:
        inside = _holds(source, channel, _in_whole_vectors(size))
        tile = tl.load(at, ranges.is_live(own, first + row) & inside, other=0.0)
    elif size != padded:
        inside = _holds(source, channel, _in_whole_vectors(size))
        tile = tl.load(at, (row < length - first) & inside if ragged else inside, other=0.0)
    elif ragged:
        tile = tl.load(at, row < length - first, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def store_tile(target: Matrix, first: tl.tensor, tile: tl.tensor, size: tl.constexpr) -> None:
    row, channel = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    at = target.start - target.lead + first.to(tl.int64) * target.stride + (row * target.stride + channel)
    tl.store(at, tile, (row < target.rows - first) & _holds(target, channel, size))
