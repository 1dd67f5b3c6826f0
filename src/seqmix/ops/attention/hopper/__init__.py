"""Attention's Hopper back end: one CUDA kernel for each direction.

Both GPU back ends keep the same tensors for the backward, so either direction may be left to Triton.
"""

import math
from typing import Any

import torch

from seqmix.ops.attention import dropout
from seqmix.ops.attention import triton as portable
from seqmix.ops.attention.hopper import config, rows
from seqmix.ops.attention.hopper.config import slower as slower
from seqmix.ops.attention.hopper.kernels import Variant, kernel
from seqmix.ops.attention.problem import Problem
from seqmix.ops.attention.triton import parameters, ranges
from seqmix.runtime import sequences
from seqmix.runtime.backends import DIRECTIONS
from seqmix.runtime.hopper.launch import FORMATS, Kernel, for_tma
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import least
from seqmix.runtime.triton.fills import zero_padding
from seqmix.runtime.triton.sequences import layout_arguments

SIZES = (64, 64), (128, 128), (192, 128), (256, 256)
_SINK_DTYPES = torch.bfloat16, torch.float16, torch.float32  # in the order of `Format`


def unsupported(p: Problem) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    if (p.q.shape[3], p.v.shape[3]) not in SIZES:
        return f"it needs head sizes (D, DV) among {SIZES}, got {(p.q.shape[3], p.v.shape[3])}"
    if p.alibi_slopes is not None:
        return "it has no ALiBi"
    if p.blocks is not None and (p.block_queries % 128 or p.block_keys % 128):
        return f"it needs a mask's blocks in multiples of 128, got {(p.block_queries, p.block_keys)}"
    if not (1e-15 < p.score_scale < 1e15 and (p.softcap is None or 1e-15 < p.softcap < 1e15)):
        return f"it needs a scale and a softcap from 1e-15 to 1e15, got {p.score_scale} and {p.softcap}"
    return None


def cuda_kernels(p: Problem) -> list[Kernel]:
    return [kernel(direction, _variant(p)) for direction in DIRECTIONS]


def forward(plan: Plan, p: Problem) -> list[Any]:
    out, lse = p.new_results()
    common, blocks = _common(plan, p, by_key=False)
    portable.zero_forward_padding(plan, p, out, lse, common["counter"])
    sink_dtype = p.sinks.dtype if p.sinks is not None and p.sinks.dtype in _SINK_DTYPES else torch.float32
    plan.launch(
        kernel("forward", _variant(p)), blocks, **_inputs(plan, p), out=out, lse=lse, common=common,
        sinks=plan.dense(p.sinks, sink_dtype), sink_format=_SINK_DTYPES.index(sink_dtype),
    )  # fmt: skip
    return [out, lse]


def backward(plan: Plan, p: Problem, kept: list[Any], grads: list[Any]) -> dict[str, Any]:
    if p.deterministic:
        return portable.backward(plan, p, kept, grads)
    out, lse, d_out = for_tma(plan, kept[0]), plan.dense(kept[1]), for_tma(plan, grads[0])
    found = {name: p.new_gradient(name) for name in "qkv"}
    common, blocks = _common(plan, p, by_key=True)
    (batch, queries, heads, _), variant = p.q.shape, _variant(p)
    cfg, slots = rows.Config(variant.key_size, variant.value_size), sequences.slots(batch, queries, p.cu_seqlens, 64)
    statistics, sums = plan.new("statistics", (heads, slots, 2, 64)), plan.new("sums", (heads, slots, 64, cfg.key_size))
    delta = None if p.sinks is None else plan.new("delta", lse.shape)
    layout = layout_arguments(plan, batch, queries, p.cu_seqlens)
    plan.launch(
        rows.prepare_rows, heads * slots, cfg, out=out, d_out=d_out, lse=lse, d_lse=plan.dense(grads[1]), delta=delta,
        statistics=statistics, sums=sums, heads=heads, **layout,
    )  # fmt: skip
    key_layout = layout_arguments(plan, batch, p.k.shape[1], p.cu_seqlens_k)
    zero_padding(plan, key_layout, found["k"], found["v"], counter=common["counter"])
    plan.launch(
        kernel("backward", variant), blocks, **_inputs(plan, p), d_out=d_out, d_k=found["k"], d_v=found["v"],
        statistics=statistics, d_q=sums, common=common, query_slots=slots, scale=p.score_scale, wave=config.wave(p),
    )  # fmt: skip
    plan.launch(
        rows.finish_rows, heads * slots, cfg, sums=sums, d_q=found["q"], scale=p.score_scale, heads=heads, **layout
    )
    zero_padding(plan, layout, found["q"])
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p, lse, delta)
    return found


def _variant(p: Problem) -> Variant:
    return Variant(p.q.dtype, int(p.q.shape[3]), int(p.v.shape[3]), p.softcap is not None, p.seed is not None, p.ranged)


def _inputs(plan: Plan, p: Problem) -> dict[str, Any]:
    return {"q": for_tma(plan, p.q), "k": for_tma(plan, p.k), "v": for_tma(plan, p.v)}


def _side(
    plan: Plan, bounds: Any, total: int, window: int, mask_size: int, mask_stride: int, block: int
) -> dict[str, Any]:
    return {
        "bounds": plan.dense(bounds),
        "bounds_are_wide": bounds is not None and bounds.dtype == torch.int64,
        "total": total,
        "window": window,
        "mask_size": mask_size,
        "mask_stride": mask_stride,
        "block_size": block,
    }


def _common(plan: Plan, p: Problem, by_key: bool) -> tuple[dict[str, Any], int]:
    """The fields of `Common`, and the number of blocks."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = p.q.shape, p.k.shape
    planes, mask_heads, mask_rows, mask_columns = (1, 1, 1, 1) if p.blocks is None else p.blocks.shape
    block_queries, block_keys = p.block_shape
    query_side = _side(plan, p.cu_seqlens, queries, p.left, mask_rows, mask_columns, block_queries)
    key_side = _side(plan, p.cu_seqlens_k, keys, p.right, mask_columns, 1, block_keys)
    outer, inner = (key_side, query_side) if by_key else (query_side, key_side)
    slots = sequences.slots(1, outer["total"], outer["bounds"], config.tile(p, by_key))
    tracks = batch * (key_heads if by_key else heads)
    cap, tables = p.score_scale if p.softcap is None else p.softcap, ranges.plan_tables(plan, p)
    common = {
        "outer": outer,
        "inner": inner,
        "counter": plan.new("counter", (1,), torch.int32) if slots * tracks > plan.gpu.processors else None,
        "blocks": plan.dense(p.blocks),
        "seed": plan.dense(p.seed),
        "ranges": tables["row_ranges"],
        "query_tiles": tables["query_tiles"],
        "key_tiles": tables["key_tiles"],
        "sequences": sequences.count(batch, p.cu_seqlens),
        "heads": heads,
        "group": heads // key_heads,
        "slots": slots,
        "tracks": tracks,
        "section": least(config.section(p, by_key), tracks),
        "mask_planes": planes,
        "mask_heads": mask_heads,
        "threshold": dropout.threshold(p.dropout if p.seed is not None else 0.0),
        "cap_scale": p.score_scale / cap,
        "to_base_2": cap / math.log(2),
        "keep_scale": 1 / (1 - p.dropout),
    }
    return common, least(slots * tracks, plan.gpu.processors)
