"""The Hopper kernels' tiles and buffers for each head size. `scripts/fit attention-tiles` fits them on an H100.

Each field is a macro of its kernel. docs/kernels.md describes the buffers.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

# Sizes in KiB: what a block has for tiles, beside its barriers and records, and 64 tokens by 64 channels.
_ROOM, _BOX = 224, 8
_MOST_CHANNELS = 256  # of one CTA. Wider heads are split between the two CTAs of a cluster.


@dataclass(frozen=True, kw_only=True)
class Tiles:
    kernel_name: ClassVar[str]  # the name of the kernel's source
    by_key: ClassVar[bool] = False
    outer: int = 128  # the tokens that a work tile owns
    inner: int = 64  # and those of a step
    stages: int = 2
    producer_registers: int = 40
    adds_d_q: bool = False  # to that of other work tiles
    cluster: int = 1
    multicasts: bool = False  # the cluster's CTAs share out a work tile's rows, and not its channels
    packed_heads: int = 1  # of which a work tile owns `outer` tokens each


@dataclass(frozen=True, kw_only=True)
class Forward(Tiles):
    kernel_name = "forward"
    holds_queries: bool  # in registers


@dataclass(frozen=True, kw_only=True)
class Backward(Tiles):
    kernel_name, by_key = "backward", True
    adds_d_q: bool = True
    score_stages: int  # of dS
    sum_stages: int  # of dQ
    alternates: bool  # the warpgroups find whole steps' dQ in turn, instead of half of each
    held: int  # of K and V, in registers
    thrifty: bool  # with registers: P and dP are not both in float32
    reads_early: int  # of lse and delta, into registers


@dataclass(frozen=True, kw_only=True)
class KeyGradients(Tiles):
    kernel_name, by_key = "key_gradients", True
    outer: int = 64
    reads_early: int = 2


@dataclass(frozen=True, kw_only=True)
class QueryGradients(Tiles):
    kernel_name = "query_gradients"
    value_stages: int


def width(size: int) -> int:
    """A head's channels as products see them."""
    return -(-size // 16) * 16


def _kibibytes(size: int) -> int:
    """Of 64 tokens."""
    return -(-size // 64) * _BOX


def _halves(key_size: int, value_size: int) -> tuple[int, int] | None:
    """The channels of each CTA, if heads are split."""
    wide = max(key_size, value_size) > _MOST_CHANNELS
    return (width(-(-key_size // 2)), width(-(-value_size // 2))) if wide else None


def with_packed_heads(tiles: Forward, group: int) -> Forward:
    """The same rows, as fewer tokens of several heads. A sequence's last work tile then wastes less."""
    heads = math.gcd(group, tiles.outer // 16)
    return replace(tiles, outer=tiles.outer // heads, packed_heads=heads)


def with_multicast(tiles: Forward) -> Forward:
    """Twice the rows, for a cluster whose two CTAs read each tile of keys from the L2 cache once."""
    return replace(tiles, outer=2 * tiles.outer, cluster=2, multicasts=True)


def forward(key_size: int, value_size: int, aligned: bool, far: bool, softcap: bool, dropout: bool = False) -> Forward:
    """With `aligned`, tiles do not straddle a mask's blocks. With `far`, each query sees many keys.

    A softcap and dropout take registers of their own.
    """
    if halves := _halves(key_size, value_size):
        keys, values = map(_kibibytes, halves)
        inboxes, widths = 4 * _BOX, (64, 32) if aligned else (80, 64, 48)  # for 64 keys
        inner = next(n for n in widths if 2 * keys + (2 * (keys + values) + inboxes) * n / 64 <= _ROOM)
        return Forward(inner=inner, holds_queries=False, cluster=2)
    # Three consumers share each tile of keys. That also helps where heads start within a sector, and so load slowly.
    size = max(key_size, value_size)
    if far and not softcap and size <= (120 if key_size % 16 or value_size % 16 else 96):
        inner = 128 if size <= 64 else 96 if size <= 96 else 80
        return Forward(outer=192, inner=inner, stages=3, holds_queries=False, producer_registers=32)
    keys, values = _kibibytes(key_size), _kibibytes(value_size)
    # A thread has registers for O, for a step's scores and weights, and perhaps for Q.
    choices = (128, 64) if aligned else (128, 112, 96, 80)
    inner = next(
        n for n in choices
        if 2 * keys + 2 * (keys + values) * n / 64 <= _ROOM and width(value_size) / 2 + n * 3 / 4 <= 188
    )  # fmt: skip
    stages = 3 if keys + values < 4 * _BOX else 2
    holds_queries = width(value_size) / 2 + inner * 3 / 4 + width(key_size) / 4 <= (176 if softcap or dropout else 192)
    return Forward(inner=inner, stages=stages, holds_queries=holds_queries)


def backward(key_size: int, value_size: int, crowded: bool = False, ranged: bool = False) -> tuple[Tiles, ...]:
    """One kernel if a warpgroup can hold both dK and dV, and else two. Dropout or a softcap make it `crowded`.

    If it is `ranged`, each stage also holds its queries' ranges, so a third needs room beside the tiles.
    """
    if halves := _halves(key_size, value_size):
        both = sum(map(_kibibytes, halves))
        own_keys = KeyGradients(stages=min((_ROOM - 4 * _BOX - both) // both, 2), cluster=2)
        inboxes, choices = 8 * _BOX, ((64, 2), (32, 2), (32, 1))
        inner, stages = next((n, s) for n, s in choices if 2 * both + (s * both + inboxes) * n / 64 <= _ROOM)
        return own_keys, QueryGradients(inner=inner, stages=stages, value_stages=stages, cluster=2)
    keys, values, channels = _kibibytes(key_size), _kibibytes(value_size), width(key_size) + width(value_size)
    if channels > 256 and (key_size > 192 or value_size > 128):
        own_keys = KeyGradients(stages=2 + (_ROOM - ranged - 4 * _BOX >= 4 * (keys + values)))
        stages = 3 if 5 * (keys + values) <= _ROOM else 2
        value_stages = min((_ROOM - 2 * (keys + values) - stages * keys) // values, stages)
        return own_keys, QueryGradients(stages=stages, value_stages=value_stages)
    sums, scores = width(key_size) // 4, 2 * _BOX
    spare = _ROOM - 4 * (keys + values) - sums - scores
    score_stages = 1 + (spare >= scores)
    spare -= (score_stages - 1) * scores
    sum_stages = 1 + (spare >= sums)
    spare -= (sum_stages - 1) * sums
    tiles = Backward(
        stages=1 if spare < 0 else 2 + (spare - ranged >= keys + values),
        score_stages=score_stages,
        sum_stages=sum_stages,
        alternates=width(key_size) < 128,
        held=2 if channels <= 144 else 1 if channels <= 192 else 0,
        thrifty=channels > 256,
        reads_early=2 if channels <= 192 else 1 if channels + 16 * crowded <= 256 else 0,
        producer_registers=24 if channels > 256 else 40,
    )
    return (tiles,)
