"""A cache of keys and values as the step's kernels see it, and appending to it.

A `table` is the tuple (pages or None, pages for each sequence, pages in the cache, a sequence's capacity). A cache in 8
bits is given as bytes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from seqmix.ops.attention.problem import FP8, Step
from seqmix.runtime import sequences
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import kernel, power_of_two
from seqmix.runtime.triton.sequences import locate, span

TABLE_SIZES = "width", "count", "capacity", "sequences", "appended", "key_heads", "k_scale_stride", "v_scale_stride"
_APPENDED = tl.constexpr(16)  # tokens of a program


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What kernels are compiled for. A kernel's configuration extends it."""

    key_size: int
    value_size: int
    keys: int  # the sizes as padded
    values: int
    page_size: int  # 0 for one page a sequence
    quantized: bool
    warps: int = 4
    stages: int = 1

    @classmethod
    def fields(cls, p: Step) -> dict[str, Any]:
        key_size, value_size = int(p.q.shape[3]), int(p.v_cache.shape[3])
        return {
            "key_size": key_size,
            "value_size": value_size,
            "keys": power_of_two(key_size, 16),
            "values": power_of_two(value_size, 16),
            "page_size": 0 if p.pages is None or p.pages.shape[1] == 1 else int(p.v_cache.shape[1]),
            "quantized": p.k_cache.dtype == FP8,
        }


def cache_arguments(plan: Plan, p: Step) -> dict[str, Any]:
    arguments = {
        "lengths": plan.dense(p.lengths),
        "pages": plan.dense(p.pages),
        "width": 1 if p.pages is None else p.pages.shape[1],
        "count": p.k_cache.shape[0],
        "capacity": p.capacity,
        "cu_seqlens": plan.dense(p.cu_seqlens),
        "sequences": p.lengths.shape[0],
        "appended": p.appended,
        "key_heads": p.k_cache.shape[2],
    }
    for name, cache, scales, factor in (
        ("k", p.k_cache, p.k_scale, p.k_factor),
        ("v", p.v_cache, p.v_scale, p.v_factor),
    ):
        arguments[f"{name}_cache"] = cache.view(torch.uint8) if cache.dtype == FP8 else cache
        arguments[f"{name}_scale"], arguments[f"{name}_factor"] = scales, factor
        arguments[f"{name}_scale_stride"] = 0 if scales is None or scales.shape[0] == 1 else scales.stride()[0]
    return arguments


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
def rows_at(
    x: tl.tensor, strides: tl.tuple, outer: tl.tensor, token: tl.tensor, head: tl.tensor, padded: tl.constexpr
) -> tl.tensor:
    return x + outer * strides[0] + head * strides[2] + token * strides[1] + tl.arange(0, padded)[None, :] * strides[3]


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


@kernel("seqmix_attention_append", *TABLE_SIZES)
def _append(
    k: tl.tensor, k_strides: tl.tuple, k_cache: tl.tensor, k_cache_strides: tl.tuple, k_scale: tl.tensor,
    k_scale_stride: tl.tensor, k_factor: tl.tensor, v: tl.tensor, v_strides: tl.tuple, v_cache: tl.tensor,
    v_cache_strides: tl.tuple, v_scale: tl.tensor, v_scale_stride: tl.tensor, v_factor: tl.tensor, lengths: tl.tensor,
    pages: tl.tensor, width: tl.tensor, count: tl.tensor, capacity: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, appended: tl.tensor, key_heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout, table = (cu_seqlens, sequences, appended), (pages, width, count, capacity)
    sequence, number = locate(layout, tl.program_id(0) // key_heads, _APPENDED)
    batch, start, new = span(layout, sequence)
    head, token = (tl.program_id(0) % key_heads).to(tl.int64), number * _APPENDED + tl.arange(0, _APPENDED)[:, None]
    length, fits = extent(table, lengths, sequence, new)
    if fits:
        page, within, exists = find(table, sequence, length + token, length + new, cfg)
        _copy_rows(
            rows_at(k, k_strides, batch, start + token, head, cfg.keys),
            rows_at(k_cache, k_cache_strides, page, within, head, cfg.keys),
            exists & (tl.arange(0, cfg.keys)[None, :] < cfg.key_size),
            load_scale(k_scale, k_scale_stride, k_factor, head),
            cfg,
        )
        _copy_rows(
            rows_at(v, v_strides, batch, start + token, head, cfg.values),
            rows_at(v_cache, v_cache_strides, page, within, head, cfg.values),
            exists & (tl.arange(0, cfg.values)[None, :] < cfg.value_size),
            load_scale(v_scale, v_scale_stride, v_factor, head),
            cfg,
        )


def append(plan: Plan, p: Step) -> None:
    if p.k is not None:
        programs = sequences.tile_ids(p.k.shape[0], p.appended, p.cu_seqlens, _APPENDED.value) * p.k.shape[2]
        plan.launch(_append, programs, Layout(**Layout.fields(p)), k=p.k, v=p.v, **cache_arguments(plan, p))
