"""Attention's tiles. `scripts/fit attention-portable` fits them on an H100."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from seqmix.ops.attention.triton import parts
from seqmix.runtime.hardware import Gpu
from seqmix.softmax.scores import Terms


@dataclass(frozen=True)
class Config:
    """A program owns a tile of `outer` tokens of one side, and visits the other side `inner` tokens at a time."""

    outer: int
    inner: int
    warps: int
    stages: int
    by_key: bool  # the outer side is the keys
    key_size: int
    value_size: int
    keys: int  # the sizes as padded to whole tiles
    values: int
    precision: str
    terms: Terms
    dropout: bool
    monotonic: bool  # a score is its product times a positive scale
    ranged: bool
    outer_block: int  # the block mask's sizes, or 0
    inner_block: int
    fine_mask: bool  # a tile may straddle blocks of the mask
    row_tile: int = 0  # in the backward, the queries' outer tile, which the keys' inner tile divides
    thrifty: bool = False  # for `tiles.load_tile`, in the keys' kernel
    registers: int | None = None


class Features(NamedTuple):
    """The fields of `Config` that the call's options decide."""

    terms: Terms
    dropout: bool
    monotonic: bool
    ranged: bool


class Configs(NamedTuple):
    forward: Config
    d_q: Config
    d_kv: Config
    together: bool  # registers hold both dK and dV, so one pass finds them


Tiles = tuple[int, int, int, int]  # outer, inner, warps, stages


def fits(gpu: Gpu, itemsize: int, key_size: int, value_size: int) -> bool:
    """Whether shared memory holds the least tiles. On NVIDIA's chips, the backward keeps q, k, v and dO there."""
    return gpu.roomy or gpu.vendor != "cuda" or itemsize != 4 or key_size <= 256 or value_size <= 256


def _tiles(gpu: Gpu, itemsize: int, keys: int, values: int, dropout: bool, sparse: bool) -> tuple[Tiles, Tiles, Tiles]:
    size = max(keys, values)
    if itemsize == 4:
        tiles = (32, 32 if size <= 64 else 16, 4, 1) if size <= 128 else (16, 16, 4, 1)
        return tiles, tiles, tiles
    if size > 256:
        return ((32, 32, 4, 2), (32, 32, 8, 1), (32, 32, 8, 1)) if gpu.roomy else ((16, 16, 4, 1),) * 3
    if not gpu.hopper:
        stages = 2 if gpu.vendor == "cuda" else 1
        if size > 128:
            return (64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)
        return (128, 64 if size <= 64 else 32, 4, stages), (64, 32, 4, stages), (64, 32, 4, stages)
    if size <= 64:
        return (64, 64 if dropout else 128, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)
    if size <= 96 and not sparse:
        return ((64, 64, 4, 3),) * 3
    if size <= 128:
        if sparse:  # fetching a tile's number takes half of the stages
            return (128, 64, 8, 5), (128, 64, 8, 5), (64, 32, 4, 5)
        return (128, 128, 8, 3), (128, 64, 8, 3), (64, 32, 4, 3)
    if sparse:
        return (128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)
    return (128, 64, 8, 3 if size <= 192 else 2), (128, 64 if keys + values <= 320 else 32, 8, 3), (128, 32, 8, 3)


@functools.cache
def choose(
    gpu: Gpu, itemsize: int, precision: str, key_size: int, value_size: int,
    features: Features, block_queries: int, block_keys: int,
) -> Configs:  # fmt: skip
    keys, values = parts.width(key_size), parts.width(value_size)
    if (max(keys, values) > 256 and not gpu.roomy) or (keys > 512 and gpu.shared_bytes < 192 * 1024):
        precision = "ieee"  # the tensor cores' float32 products need more shared memory
    configs = []
    for by_key, (outer, inner, warps, stages) in zip(
        (False, False, True), _tiles(gpu, itemsize, keys, values, features.dropout, block_queries > 0)
    ):
        blocks = (block_keys, block_queries) if by_key else (block_queries, block_keys)
        fine = False
        if block_queries:
            # Shrink the tiles towards the blocks, as far as the tensor cores stay efficient.
            if outer > 64 and blocks[0] % outer:
                outer, warps = 64, 4
            inner = min(inner, max(blocks[1] & -blocks[1], 32))
            fine = bool(blocks[0] % outer or blocks[1] % inner)
        sizes = key_size, value_size, keys, values
        configs.append(Config(outer, inner, warps, stages, by_key, *sizes, precision, *features, *blocks, fine))
    forward, d_q, d_kv = configs
    together = keys + values <= (320 if gpu.hopper and itemsize == 2 else 256)
    d_kv = replace(d_kv, row_tile=d_q.outer, thrifty=min(keys, values) > 64 and max(keys, values) <= 128)
    return Configs(forward, replace(d_q, row_tile=d_q.outer), d_kv, together)
