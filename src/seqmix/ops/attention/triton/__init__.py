"""Attention's Triton back end."""

import math
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention import dropout, sinks
from seqmix.ops.attention.problem import Problem
from seqmix.ops.attention.triton import config, ranges
from seqmix.ops.attention.triton.backward import key_gradients, query_gradients
from seqmix.ops.attention.triton.forward import attend
from seqmix.ops.attention.triton.masks import list_tiles
from seqmix.ops.attention.triton.step import step as step
from seqmix.runtime import sequences
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import Kernel, ceil_div, dense, power_of_two, readable, strides, unsupported_dtype
from seqmix.runtime.triton.sequences import clear_padding


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.q)


def forward(p: Problem) -> list[Tensor]:
    out, lse = p.new_results()
    _launch(attend, _plan(p).forward, p, list_ranges(p), *_strided(p.q, p.k, p.v, out), lse, dense(p.sinks))
    if p.cu_seqlens is not None:
        clear_padding(dense(p.cu_seqlens), out, lse[0])
    return [out, lse]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    plan, out, lse = _plan(p), kept[0], kept[1].contiguous()
    found = {name: p.new_gradient(name) for name in "qkv"}
    row_sums = None if p.sinks is None else torch.zeros_like(lse)
    d_slopes = None if p.alibi_slopes is None else torch.zeros_like(lse)
    (batch, heads, queries), tile = lse.shape, plan.d_q.outer
    slots = sequences.slots(batch, queries, p.cu_seqlens, tile)
    shared = *_strided(p.q, p.k, p.v, grads[0]), lse.new_empty((heads, slots, tile, 2)), slots
    rows = lse, dense(grads[1]), row_sums
    tables = list_ranges(p)
    _launch(query_gradients, plan.d_q, p, tables, *shared, *_strided(out), *rows, *_strided(found["q"]), d_slopes)
    d_k, d_v, neither = _strided(found["k"]), _strided(found["v"]), [None, None]
    # Past a head size of 128, a tile of both gradients no longer fits in registers, so each gets its own pass.
    for targets in (d_k + neither, neither + d_v) if plan.d_kv.keys + plan.d_kv.values > 256 else (d_k + d_v,):
        _launch(key_gradients, plan.d_kv, p, tables, *shared, *targets)
    clear_padding(dense(p.cu_seqlens), found["q"])
    clear_padding(dense(p.cu_seqlens_k), found["k"], found["v"])
    if p.sinks is not None and row_sums is not None:
        found["sinks"] = sinks.gradient(p.sinks, lse, row_sums)
    if p.alibi_slopes is not None and d_slopes is not None:
        found["alibi_slopes"] = _sum_rows(d_slopes, p.alibi_slopes.shape[0], p.cu_seqlens)
    return found


def _plan(p: Problem) -> config.Plan:
    gpu, itemsize = hardware.describe(p.q.device), p.q.element_size()
    precision = hardware.fp32_products(gpu) if itemsize == 4 else "ieee"
    features = p.softcap is not None, p.alibi_slopes is not None, p.seed is not None, p.score_scale > 0, p.ranged
    return config.choose(gpu, itemsize, precision, p.q.shape[3], p.v.shape[3], features, *block_shape(p))


def block_shape(p: Problem) -> tuple[int, int]:
    """Tiles are listed for whole blocks, so a block far longer than the batch is cut down."""
    queries, keys = power_of_two(p.q.shape[1], 4096), power_of_two(p.k.shape[1], 4096)
    return min(p.block_queries, queries), min(p.block_keys, keys)


def _strided(*tensors: Tensor) -> list[Any]:
    return [part for x in map(readable, tensors) for part in (x, x.stride())]


def _launch(kernel: Kernel, cfg: config.Config, p: Problem, tables: Any, *tensors: Any) -> None:
    (batch, queries, heads, _), (_, keys, key_heads, _) = p.q.shape, p.k.shape
    length, bounds, owners = (keys, p.cu_seqlens_k, key_heads) if cfg.by_key else (queries, p.cu_seqlens, heads)
    section = max(math.gcd(owners, 8), math.gcd(owners, 6))
    slopes_stride = 0 if p.alibi_slopes is None or p.alibi_slopes.shape[0] == 1 else heads
    kernel.launch(
        sequences.slots(batch, length, bounds, cfg.outer) * owners, cfg, *tensors,
        p.score_scale, p.softcap or 0.0, dense(p.alibi_slopes), slopes_stride,
        p.seed, dropout.threshold(p.dropout), 1 / (1 - p.dropout), p.left, p.right,
        dense(p.cu_seqlens), dense(p.cu_seqlens_k), sequences.count(batch, p.cu_seqlens), queries, keys,
        heads, heads // key_heads, section, *_tile_lists(p.blocks, cfg), *tables,
    )  # fmt: skip


def list_ranges(p: Problem) -> tuple[Any, ...]:
    if not p.ranged:
        return None, None, None
    (batch, queries, _, _), keys = p.q.shape, p.k.shape[1]
    slots, key_slots = (
        sequences.slots(batch, queries, p.cu_seqlens, 64),
        sequences.slots(batch, keys, p.cu_seqlens_k, 64),
    )
    tables = [p.q.new_empty(shape, dtype=torch.int32) for shape in ((slots, 64, 2), (slots, 4), (key_slots, 4))]
    layout = dense(p.cu_seqlens), dense(p.cu_seqlens_k), sequences.count(batch, p.cu_seqlens), queries, keys
    ranges.list_ranges.launch(
        slots, ranges.Config(), p.key_ranges, strides(p.key_ranges), *tables[:2], p.left, p.right, *layout
    )
    ranges.list_live_keys.launch(key_slots, ranges.Config(), p.key_mask, strides(p.key_mask), *tables, *layout)
    return tuple(tables)


def _tile_lists(blocks: Tensor | None, cfg: config.Config) -> tuple[Any, ...]:
    """The block mask as kernels take it: its tiles' lists, its bytes, and its sizes."""
    if blocks is None:
        return None, None, 1, 1, 1, 1
    blocks = blocks.contiguous().view(torch.uint8)
    planes, heads, rows, columns = blocks.shape
    outer, inner = (columns, rows) if cfg.by_key else (rows, columns)
    programs = planes * heads * ceil_div(outer * cfg.outer_block, cfg.outer)
    lists = blocks.new_empty((programs, 2 * ceil_div(inner * cfg.inner_block, cfg.inner) + 1), dtype=torch.int32)
    list_tiles.launch(programs, cfg._replace(warps=4, stages=1), blocks, lists, outer, inner)
    return lists, blocks, planes, heads, outer, inner


def _sum_rows(rows: Tensor, count: int, cu_seqlens: Tensor | None) -> Tensor:
    """Sum [batch, heads, queries] to [count, heads]: over everything, or over each sequence."""
    if count == 1:
        return rows.sum((0, 2))[None]
    if cu_seqlens is None or count == 0:
        return rows.sum(2)[:count]
    tokens = torch.arange(rows.shape[2], device=rows.device)
    owner = torch.bucketize(tokens, cu_seqlens[1:-1].long().contiguous(), right=True)
    return rows.new_zeros(count, rows.shape[1]).index_put_((owner,), rows[0].T, accumulate=True)
