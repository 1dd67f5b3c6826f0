"""Attention's Hopper back end: one CUDA kernel for each direction.

Both GPU back ends keep the same tensors for the backward, so either direction may be left to Triton.
"""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention import dropout, sinks
from seqmix.ops.attention import triton as portable
from seqmix.ops.attention.hopper import config, rows
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.hopper.compiler import Source
from seqmix.runtime.hopper.launch import FORMATS, Kernel, copyable, new_counter, uncompilable
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import dense
from seqmix.runtime.triton.sequences import clear_padding

SIZES = (64, 64), (128, 128), (192, 128), (256, 256)
# The bytes that the jobs of one section of heads may share in the L2 cache.
_SECTION_BYTES = 2**25


@functools.cache
def kernels(
    dtype: torch.dtype, key_size: int, value_size: int, softcap: bool, drops: bool, ranged: bool
) -> tuple[Kernel, ...]:
    """The forward's and the backward's."""
    macros = (
        f"FORMAT={FORMATS[dtype]}", f"QK_SIZE={key_size}", f"V_SIZE={value_size}", f"SOFTCAP={softcap:d}",
        f"DROPOUT={drops:d}", f"RANGED={ranged:d}", f"MIX_0={dropout.MIX[0]:#x}", f"MIX_1={dropout.MIX[1]:#x}",
        f"QUERY_STEP={dropout.QUERY_STEP:#x}", f"KEY_STEP={dropout.KEY_STEP:#x}",
    )  # fmt: skip
    names = "forward", "backward"
    return tuple(Kernel(f"attention_{name}", Source(Path(__file__).parent / f"{name}.cu", macros)) for name in names)


def unsupported(p: Problem) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    if (p.q.shape[3], p.v.shape[3]) not in SIZES:
        return f"it needs head sizes (D, DV) among {SIZES}, got {(p.q.shape[3], p.v.shape[3])}"
    if p.alibi_slopes is not None:
        return "it has no ALiBi"
    if p.block_queries % 128 or p.block_keys % 128:
        return f"it needs a mask's blocks in multiples of 128, got {(p.block_queries, p.block_keys)}"
    if not (1e-15 < p.score_scale < 1e15 and 1e-15 < (p.softcap or 1) < 1e15):
        return f"it needs a scale and a softcap from 1e-15 to 1e15, got {p.score_scale} and {p.softcap}"
    return uncompilable(*_kernels(p))


def forward(p: Problem) -> list[Tensor]:
    if not p.backend and config.forward_is_slower(p):
        return portable.forward(p)
    out, lse = p.new_results()
    tensors = copyable(p.q), copyable(p.k), copyable(p.v), out
    pointers = lse, None if p.sinks is None else p.sinks.float().contiguous()
    _launch(p, False, tensors, pointers)
    if p.cu_seqlens is not None:
        clear_padding(dense(p.cu_seqlens), out, lse[0])
    return [out, lse]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    # Here blocks add to dq in any order.
    if p.deterministic or (not p.backend and config.backward_is_slower(p)):
        return portable.backward(p, kept, grads)
    out, lse, d_out = copyable(kept[0]), kept[1].contiguous(), copyable(grads[0])
    (batch, queries, heads, size), bounds = p.q.shape, dense(p.cu_seqlens)
    cfg, slots = rows.Config(size, p.v.shape[3]), sequences.slots(batch, queries, bounds, 64)
    layout = bounds, sequences.count(batch, bounds), queries, heads
    statistics, sums = lse.new_empty((heads, slots, 2, 64)), lse.new_empty((heads, slots, 64, size))
    row_sums = None if p.sinks is None else torch.zeros_like(lse)
    rows.prepare_rows.launch(
        heads * slots, cfg, out, out.stride(), d_out, d_out.stride(), lse, dense(grads[1]), row_sums, statistics, sums,
        *layout,
    )  # fmt: skip
    found = {name: p.new_gradient(name) for name in "kv"}
    tensors = copyable(p.q), copyable(p.k), copyable(p.v), d_out, found["k"], found["v"]
    _launch(p, True, tensors, (statistics, sums), slots, float(p.score_scale), config.wave(p))
    del statistics, tensors, d_out  # before the peak of memory
    found["q"] = d_q = p.new_gradient("q")
    rows.finish_rows.launch(heads * slots, cfg, sums, d_q, d_q.stride(), p.score_scale, *layout)
    clear_padding(bounds, d_q)
    clear_padding(dense(p.cu_seqlens_k), found["k"], found["v"])
    if p.sinks is not None and row_sums is not None:
        found["sinks"] = sinks.gradient(p.sinks, lse, row_sums)
    return found


def _kernels(p: Problem) -> tuple[Kernel, ...]:
    return kernels(p.q.dtype, int(p.q.shape[3]), int(p.v.shape[3]), p.softcap is not None, p.seed is not None, p.ranged)


def _launch(p: Problem, by_key: bool, tensors: tuple[Tensor, ...], pointers: tuple[Any, ...], *numbers: float) -> None:
    """`pointers` and `numbers` are the kernel's arguments before and after its `Call`."""
    (batch, queries, heads, size), (_, keys, key_heads, value_size) = p.q.shape, p.v.shape
    group, order = heads // key_heads, -1 if by_key else 1  # `order` puts the outer side first
    bounds, totals = (dense(p.cu_seqlens), dense(p.cu_seqlens_k))[::order], (queries, keys)[::order]
    slots = sequences.slots(1, totals[0], bounds[0], config.tile(p, by_key))
    tracks = batch * (key_heads if by_key else heads)
    walked = 2 * totals[1] * (size + value_size + 2 * size * by_key)  # the backward also adds to dq
    section = max(_SECTION_BYTES // max(walked, 1), 4) * (1 if by_key else group)
    processors = hardware.describe(p.q.device).processors
    counter = new_counter(p.q) if slots * tracks > processors else None
    planes, mask_heads, *blocks = (1, 1, 1, 1) if p.blocks is None else p.blocks.shape
    mask = planes, mask_heads, *blocks[::order], *(blocks[1], 1)[::order], *portable.block_shape(p)[::order]
    cap = p.softcap or p.score_scale
    _kernels(p)[by_key].launch(
        min(slots * tracks, processors), tensors, (*pointers, counter, *bounds, dense(p.blocks), p.seed, *portable.list_ranges(p)),
        *[x is not None and x.dtype == torch.int64 for x in bounds], *totals,
        sequences.count(batch, p.cu_seqlens), heads, group, slots, tracks, min(section, tracks),
        *(p.left, p.right)[::order], *mask, dropout.threshold(p.dropout),
        p.score_scale / cap, cap / math.log(2), 1 / (1 - p.dropout), *numbers,
    )  # fmt: skip
