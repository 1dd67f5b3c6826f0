"""The values of the structures in kernels.py, and the forward's launch, which training and steps share."""

from seqmix.ops.attention.hopper import config, tiling
from seqmix.ops.attention.hopper.kernels import Variant, kernel
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.hopper.launch import InRows, for_tma, numbers
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.softmax.hopper import CACHE

_NO_CACHE = CACHE.zeros()


def result(x: Array) -> Arguments:
    return {"data": x, "tokens": x.shape[1], "heads": x.shape[2]}


def launch_forward(
    plan: Plan, p: Problem, variant: Variant, tiles: tiling.Tiles, common: Arguments, out: Array, lse: Array
) -> None:
    key_rows = variant.page_rows or tiles.inner // (1 + tiles.multicasts)
    plan.launch(
        kernel(variant, tiles), common["clusters"] * tiles.cluster, q=InRows(for_tma(plan, p.q), min(tiles.outer, 64)),
        k=InRows(for_tma(plan, p.k), key_rows), v=InRows(for_tma(plan, p.v), key_rows), out=result(out), lse=lse,
        common=common, sinks=numbers(plan, p.scores.sinks),
    )  # fmt: skip


def _side(bounds: Array | None, total: int, window: int, mask_size: int, mask_stride: int, block: int) -> Arguments:
    return {
        "bounds": bounds,
        "total": total,
        "window": window,
        "mask_size": mask_size,
        "mask_stride": mask_stride,
        "block_size": block,
    }


def common_of(plan: Plan, p: Problem, tiles: tiling.Tiles, tables: Arguments, picked: Array | None = None) -> Arguments:
    """The fields of `Common`, for a call with no cache and no counter that is not ordered."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = p.q.shape, p.k.shape
    planes, mask_heads, mask_rows, mask_columns = (1, 1, 1, 1) if p.mask.blocks is None else p.mask.blocks.shape
    block_queries, block_keys = p.block_shape
    query_side = _side(p.cu_seqlens, queries, p.window.left, mask_rows, mask_columns, block_queries)
    key_side = _side(p.cu_seqlens_k, keys, p.window.right, mask_columns, 1, block_keys)
    outer, inner = (key_side, query_side) if tiles.by_key else (query_side, key_side)
    tile_ids = sequences.tile_ids(1, outer["total"], outer["bounds"], tiles.outer)
    batch_heads = batch * (key_heads if tiles.by_key else heads // tiles.packed_heads)
    return {
        "outer": outer,
        "inner": inner,
        "cache": _NO_CACHE,
        "counter": None,
        "blocks": plan.dense(p.mask.blocks),
        "aligned": p.mask.blocks is not None or p.deterministic,
        "seed": plan.dense(p.dropout.seed),
        "ranges": tables["row_ranges"],
        "query_tiles": tables["query_tiles"],
        "key_tiles": tables["key_tiles"],
        "picked": picked,
        "picked_words": 0 if picked is None else picked.shape[2],
        "picked_groups": 0 if picked is None else picked.shape[1],
        "picked_step": 0 if picked is None else picked.shape[1] * 2**32 // heads + 1,
        "sequences": sequences.count(batch, p.cu_seqlens),
        "heads": heads,
        "group": heads // key_heads,
        "tile_ids": tile_ids,
        "batch_heads": batch_heads,
        "l2_swizzle": sym_min(config.l2_swizzle(p, keys, tiles), batch_heads),
        "clusters": sym_min(tile_ids * batch_heads, plan.gpu.processors // tiles.cluster),
        "query_tile_ids": sequences.tile_ids(batch, queries, p.cu_seqlens, 64),
        "wave": config.wave(p, tiles) if tiles.by_key else 0,
        "ordered_keys": config.NEVER_ORDERED,
        "mask_planes": planes,
        "mask_heads": mask_heads,
        "threshold": p.dropout.threshold,
        "scores": p.scores.cuda_arguments(p.q),
        "keep_scale": p.dropout.keep_scale,
    }
