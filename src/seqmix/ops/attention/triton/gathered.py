"""Loading queries, keys and values whose rows lie anywhere, as in a paged cache.

A configuration extends `kv_cache.Layout` with `has_fp8`, and with the widths `first_part` and `second_part` of a key.
"""

import triton
import triton.language as tl

from seqmix.softmax.triton import kv_cache
from seqmix.softmax.triton.kv_cache import rows_at


@triton.jit
def load_parts(
    x: tl.tensor, strides: tl.tuple, outer: tl.tensor, token: tl.tensor, head: tl.tensor, exists: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Queries or keys, as a tile in the sense of parts.py."""
    tile = ()
    for i in tl.static_range(2 if cfg.second_part else 1):
        at = rows_at(x, strides, outer, token, head, cfg.second_part if i else cfg.first_part)
        inside = tl.arange(0, cfg.second_part if i else cfg.first_part)[None, :] < cfg.key_size - i * cfg.first_part
        tile += (tl.load(at + i * cfg.first_part * tl.cast(strides[3], tl.int64), exists & inside, other=0),)
    return tile


@triton.jit
def in_float16(q: tl.tuple) -> tl.tuple:
    """Each row divided by a power of two, and those powers."""
    largest = tl.max(tl.abs(q[0].to(tl.float32)), 1)
    if len(q) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(q[1].to(tl.float32)), 1))
    powers, tile = tl.exp2(tl.floor(tl.log2(tl.maximum(largest, 1e-30))) - 13)[:, None], ()
    for i in tl.static_range(len(q)):
        tile += ((q[i] * (1 / powers)).to(tl.float16),)
    return tile, powers


@triton.jit
def _decoded(codes: tl.tuple, dtype: tl.constexpr, cfg: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(len(codes)):
        tile += (kv_cache.decoded(codes[i], cfg.has_fp8).to(dtype) if cfg.quantized else codes[i],)
    return tile


@triton.jit
def load_keys(
    caches: tl.tuple, page: tl.tensor, within: tl.tensor, head: tl.tensor, exists: tl.tensor, dtype: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Keys in parts, and values. Past `value_size`, the values' channels may hold anything."""
    k_cache, k_strides, v_cache, v_strides = caches
    k = _decoded(load_parts(k_cache, k_strides, page, within, head, exists, cfg), dtype, cfg)
    if cfg.shared and cfg.values == cfg.first_part:
        v = k[0]
    else:
        inside = exists & (tl.arange(0, cfg.values)[None, :] < cfg.value_size)
        v = _decoded(
            (tl.load(rows_at(v_cache, v_strides, page, within, head, cfg.values), inside, other=0),), dtype, cfg
        )[0]
    return k, v
