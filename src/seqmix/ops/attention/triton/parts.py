"""Tiles as wide as a head, and their products.

Triton's sizes are powers of two. So that a head of 80 does not cost as much as one of 128, a tile here is a tuple of
one or two parts that lie side by side, in this case of 64 and of 16 channels.
"""

import triton
import triton.language as tl

from seqmix.ops.attention.triton import ranges, tiles
from seqmix.runtime.triton.rows import ROW_ALIGNMENT


@triton.constexpr_function
def _width(size: int, part: int) -> int:
    """Of part 0 or 1, or 0 if there is none. A product needs 16 channels. Up to 64, a split gains nothing."""
    whole = max(1 << (size - 1).bit_length(), 16)
    rest = max(1 << (size - whole // 2 - 1).bit_length(), 16)
    return ((whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0))[part]


def widths(size: int) -> tuple[int, int]:
    return _width(size, 0), _width(size, 1)


def width(size: int) -> int:
    """A head's channels as products see them."""
    return sum(widths(size))


@triton.constexpr_function
def _count(size: int) -> int:
    return 2 if _width(size, 1) else 1


@triton.constexpr_function
def _has_lead(size: int) -> bool:
    return -(-size // ROW_ALIGNMENT.value) % 2 == 1


@triton.constexpr_function
def _loaded_size(size: int, part: int) -> int:
    """The size to tell a load, which spares a full part its mask."""
    return size if part or _has_lead(size) else min(size, _width(size, 0))


@triton.jit
def leads(head: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The `lead` of all tiles on the keys' side of a product, and on the values', for the main loop's head.

    If a head is an odd number of vectors, every other head starts in the middle of a sector of memory, which slows its
    loads. So its tiles start one vector early. They have room, since their width is an even number.
    """
    lead = head % 2 * ROW_ALIGNMENT
    return lead if _has_lead(cfg.key_size) else 0, lead if _has_lead(cfg.value_size) else 0


@triton.jit
def _part(x: tiles.Matrix, size: tl.constexpr, part: tl.constexpr) -> tiles.Matrix:
    return tiles.Matrix(x.start, x.stride, x.rows, x.lead - part * _width(size, 0))


@triton.jit
def load(
    source: tiles.Matrix, first: tl.tensor, rows: tl.constexpr, size: tl.constexpr, ragged: tl.constexpr,
    thrifty: tl.constexpr = False, own: tl.tuple = None,
) -> tl.tuple:  # fmt: skip
    """As `tiles.load_tile`."""
    tile = ()
    for i in tl.static_range(_count(size)):
        part = _part(source, size, i)
        tile += (tiles.load_tile(part, first, rows, _loaded_size(size, i), _width(size, i), ragged, thrifty, own),)
    return tile


@triton.jit
def load_keys(
    source: tiles.Matrix, own: ranges.Ranges, first: tl.tensor, rows: tl.constexpr, size: tl.constexpr,
    edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`load` for k and v, with zeros for the keys that are not live."""
    if edge and cfg.ranged:
        tile = load(source, first, rows, size, edge, False, own)
    else:
        tile = load(source, first, rows, size, edge)
    return tile


@triton.jit
def store(target: tiles.Matrix, first: tl.tensor, tile: tl.tuple, size: tl.constexpr) -> None:
    for i in tl.static_range(len(tile)):
        tiles.store_tile(_part(target, size, i), first, tile[i], size)


@triton.jit
def zeros(rows: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(_count(size)):
        tile += (tl.zeros([rows, _width(size, i)], tl.float32),)
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(tile)):
        result += (tile[i] * factor,)
    return result


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """rowsum(A B), in float32."""
    sums = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) > 1:
        sums += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return sums


@triton.jit
def pair_products(a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """A B^T."""
    sums = tl.dot(a[0], tl.trans(b[0]), input_precision=cfg.precision)
    if len(a) > 1:
        sums = tl.dot(a[1], tl.trans(b[1]), sums, input_precision=cfg.precision)
    return sums


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, tile: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """sums + weights tile, with the weights rounded to the tile's dtype."""
    result, weights = (), weights.to(tile[0].dtype)
    for i in tl.static_range(len(tile)):
        result += (tl.dot(weights, tile[i], sums[i], input_precision=cfg.precision),)
    return result
