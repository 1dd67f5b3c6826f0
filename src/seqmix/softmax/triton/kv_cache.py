"""A cache of keys and values as the step's kernels see it, and appending to it.

A `table` is the tuple (pages or None, pages for each sequence, pages in the cache, a sequence's capacity). A cache in 8
bits is given as bytes.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import kernel, power_of_two
from seqmix.runtime.triton.sequences import locate, span
from seqmix.softmax.kv_cache import FP8, KVCache, Scale

TABLE_SIZES = "width", "count", "capacity", "sequences", "appended", "key_heads", "k_scale_stride", "v_scale_stride"
_APPENDED = tl.constexpr(16)  # tokens of a program
_CHECKED = tl.constexpr(128)  # pages at a time


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What kernels are compiled for. A kernel's configuration extends it."""

    key_size: int
    value_size: int
    keys: int  # the sizes as padded
    values: int
    page_size: int  # 0 for one page a sequence
    quantized: bool
    shared: bool  # the values are the keys' first channels
    warps: int = 4
    stages: int = 1

    @classmethod
    def fields(cls, cache: KVCache) -> Arguments:
        key_size, value_size = int(cache.k_cache.shape[3]), int(cache.v_cache.shape[3])
        return {
            "key_size": key_size,
            "value_size": value_size,
            "keys": power_of_two(key_size, 16),
            "values": power_of_two(value_size, 16),
            "page_size": 0 if cache.table_width == 1 else int(cache.v_cache.shape[1]),
            "quantized": cache.k_cache.dtype == FP8,
            "shared": cache.values_lie_in_keys,
        }


def cache_arguments(plan: Plan, cache: KVCache, cu_seqlens: Array | None) -> Arguments:
    arguments: Arguments = {
        "lengths": plan.dense(cache.lengths),
        "pages": plan.dense(cache.pages),
        "width": cache.table_width,
        "count": cache.k_cache.shape[0],
        "capacity": cache.capacity,
        "cu_seqlens": cu_seqlens,
        "sequences": cache.lengths.shape[0],
        "appended": cache.appended,
        "key_heads": cache.k_cache.shape[2],
    }
    for name, rows, scale in (("k", cache.k_cache, cache.key_scale), ("v", cache.v_cache, cache.value_scale)):
        arguments[f"{name}_cache"] = rows.view(torch.uint8) if rows.dtype == FP8 else rows
        arguments |= scale_arguments(name, scale)
    return arguments


def scale_arguments(name: str, scale: Scale) -> Arguments:
    """For `load_scale`."""
    stride = 0 if scale.values is None or scale.values.shape[0] == 1 else scale.values.stride()[0]
    return {f"{name}_scale": scale.values, f"{name}_scale_stride": stride, f"{name}_factor": scale.factor}


@triton.jit
def extent(table: tl.tuple, lengths: tl.tensor, sequence: tl.tensor, new: tl.tensor) -> tl.tuple:
    """Where a sequence's `new` keys begin, and whether they fit."""
    length = tl.load(lengths + sequence)
    return length.to(tl.int32), (length >= 0) & (length <= table[3] - new)


@triton.jit
def find(table: tl.tuple, sequence: tl.tensor, position: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For positions of keys: their pages, their places in them, and which of them exist before `end`."""
    pages, width, count, _ = table
    page = sequence.to(tl.int64)
    if pages is not None:
        if cfg.page_size == 0:
            page = tl.load(pages + page).to(tl.int64)
        else:
            page = tl.load(pages + page * width + position // cfg.page_size, position < end, other=-1).to(tl.int64)
    within = position if cfg.page_size == 0 else position % cfg.page_size
    return page, within.to(tl.int64), position < tl.where((page >= 0) & (page < count), end, 0)


@triton.jit
def has_pages(table: tl.tuple, sequence: tl.tensor, begin: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Whether the keys from `begin` up to `end` all have pages, or else the sequence names none, and is padding."""
    pages, width, count, _ = table
    valid = tl.full([], 1, tl.int1)
    if pages is not None:
        pages += sequence.to(tl.int64) * width
        first, stop = 0, 1
        if cfg.page_size != 0:
            first, stop = begin // cfg.page_size, tl.cdiv(end, cfg.page_size)
        missing = tl.zeros([_CHECKED], tl.int32)
        for start in range(first, tl.where(begin < end, stop, 0), _CHECKED):
            column = start + tl.arange(0, _CHECKED)
            page = tl.load(pages + column, column < stop)
            missing |= ((column < stop) & ((page < 0) | (page >= count))).to(tl.int32)
        if tl.max(missing) > 0:
            for start in range(0, width, _CHECKED):
                column = start + tl.arange(0, _CHECKED)
                valid &= tl.max(tl.load(pages + column, column < width, other=-1)) < 0
    return valid


@triton.jit
def rows_at(
    x: tl.tensor, strides: tl.tuple, outer: tl.tensor, token: tl.tensor, head: tl.tensor, padded: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, padded).to(tl.int64)[None, :]
    return x + outer * strides[0] + head * strides[2] + token * strides[1] + channel * strides[3]


@triton.jit
def load_scale(scales: tl.tensor, stride: tl.tensor, factor: tl.tensor, head: tl.tensor) -> tl.tensor:
    return factor if scales is None else tl.load(scales + head * stride).to(tl.float32)


@triton.jit
def _encoded(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 number to a float32, ties to even and at most 448. Not every GPU has an instruction for it."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (127 - 7 << 3)  # 3 of 23 bits, and an exponent biased by 7
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # where float32 has steps of 2^-9
    code = tl.where(x != x, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def decoded(codes: tl.tensor, has_fp8: tl.constexpr) -> tl.tensor:
    """From e4m3 to float16, which holds it exactly."""
    if has_fp8:
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.int32)
        bits = tl.where(wide & 0x7F == 0x7F, 0x7E00, (wide & 0x7F) << 7 | (wide & 0x80) << 8)
        x = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return x


@triton.jit
def _copy_rows(source: tl.tensor, target: tl.tensor, mask: tl.tensor, scale: tl.tensor, cfg: tl.constexpr) -> None:
    rows = tl.load(source, mask)
    if cfg.quantized:
        rows = _encoded(tl.div_rn(rows.to(tl.float32), scale))
    tl.store(target, rows, mask)


@triton.jit
def _is_contested(
    claims: tl.tensor, table: tl.tuple, layout: tl.tuple, lengths: tl.tensor, sequence: tl.tensor, position: tl.tensor,
    place: tl.tuple, cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For new keys that have been stored: whether another key of this step was stored in the same place before.

    Each key swaps the index of its entry in the page table into its place's word of `claims`. Those words start with
    any values, so what comes back counts only if that entry really appends a key there.
    """
    pages, width, _, capacity = table
    page, within, exists = place
    own = sequence * width + position // (capacity // width)
    other = tl.atomic_xchg(claims, own, exists, sem="acq_rel")
    exists &= (other != own) & (other >= 0) & (other < layout[1] * width)
    other = tl.where(exists, other, own * 0)
    new = span(layout, other // width)[2]
    length, fits = extent(table, lengths, other // width, new)
    theirs = other % width * (capacity // width) + within
    return exists & fits & (tl.load(pages + other) == page) & (theirs >= length) & (theirs < length + new)


@kernel("seqmix_attention_append", *TABLE_SIZES)
def _append(
    k: tl.tensor, k_strides: tl.tuple, k_cache: tl.tensor, k_cache_strides: tl.tuple, k_scale: tl.tensor,
    k_scale_stride: tl.tensor, k_factor: tl.tensor, v: tl.tensor, v_strides: tl.tuple, v_cache: tl.tensor,
    v_cache_strides: tl.tuple, v_scale: tl.tensor, v_scale_stride: tl.tensor, v_factor: tl.tensor, lengths: tl.tensor,
    pages: tl.tensor, width: tl.tensor, count: tl.tensor, capacity: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, appended: tl.tensor, key_heads: tl.tensor, claims: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A place that the page table gives to two new keys becomes NaN, and so do the results that depend on it."""
    layout, table = (cu_seqlens, sequences, appended), (pages, width, count, capacity)
    sequence, number = locate(layout, tl.program_id(0) // key_heads, _APPENDED)
    batch, start, new = span(layout, sequence)
    head, token = (tl.program_id(0) % key_heads).to(tl.int64), number * _APPENDED + tl.arange(0, _APPENDED)[:, None]
    length, fits = extent(table, lengths, sequence, new)
    if fits:
        page, within, exists = find(table, sequence, length + token, length + new, cfg)
        key_scale = load_scale(k_scale, k_scale_stride, k_factor, head)
        value_scale = load_scale(v_scale, v_scale_stride, v_factor, head)
        _copy_rows(
            rows_at(k, k_strides, batch, start + token, head, cfg.keys),
            rows_at(k_cache, k_cache_strides, page, within, head, cfg.keys),
            exists & (tl.arange(0, cfg.keys)[None, :] < cfg.key_size),
            tl.where(key_scale == value_scale, key_scale, float("nan")) if cfg.shared else key_scale,
            cfg,
        )
        if not cfg.shared:
            _copy_rows(
                rows_at(v, v_strides, batch, start + token, head, cfg.values),
                rows_at(v_cache, v_cache_strides, page, within, head, cfg.values),
                exists & (tl.arange(0, cfg.values)[None, :] < cfg.value_size),
                value_scale,
                cfg,
            )
        if claims is not None:
            tl.debug_barrier()  # all of the program's stores come before its claims
            own = claims + (page * (capacity // width) + within) * key_heads + head
            place = page, within, exists
            contested = _is_contested(own, table, layout, lengths, sequence, length + token, place, cfg)
            at = rows_at(k_cache, k_cache_strides, page, within, head, cfg.keys)
            nan: tl.constexpr = 0x7F if cfg.quantized else float("nan")
            tl.store(at, nan, contested & (tl.arange(0, cfg.keys)[None, :] < cfg.key_size))


def append(plan: Plan, cache: KVCache, cu_seqlens: Array | None) -> None:
    if cache.k is not None:
        programs = sequences.tile_ids(cache.k.shape[0], cache.appended, cu_seqlens, _APPENDED.value) * cache.k.shape[2]
        claims = None
        if cache.pages is not None and cache.pages.numel() > 1:
            claims = plan.new("claims", cache.k_cache.shape[:3], torch.int32)
        cfg = Layout(**Layout.fields(cache))
        plan.launch(
            _append, programs, cfg, k=cache.k, v=cache.v, claims=claims, **cache_arguments(plan, cache, cu_seqlens)
        )
