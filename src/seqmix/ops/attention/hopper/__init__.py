"""Attention's Hopper back end: one CUDA kernel for each direction, or two for the backward of wide heads.

Both GPU back ends keep the same tensors for the backward, so either direction may be left to Triton.
"""

from collections.abc import Sequence

import torch

from seqmix.ops.attention.hopper import config, latent, paged, rows, tiling
from seqmix.ops.attention.hopper.arguments import common_of, launch_forward, result
from seqmix.ops.attention.hopper.kernels import Variant, kernel
from seqmix.ops.attention.problem import Problem, Step
from seqmix.ops.attention.triton import parameters, ranges
from seqmix.runtime import sequences
from seqmix.runtime.hopper.launch import FORMATS, InRows, for_tma
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.fills import zeroed_counter
from seqmix.runtime.triton.launch import power_of_two
from seqmix.runtime.triton.sequences import layout_arguments


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Step):
        return unsupported(paged.as_problem(p)) or (None if _is_latent(p) else paged.unsupported(p))
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    sizes = int(p.q.shape[3]), int(p.v.shape[3])
    if any(size % 8 for size in sizes):
        return f"it needs head sizes (D, DV) that are multiples of 8, got {sizes}"
    if p.mask.blocks is not None and (p.mask.block_queries % 128 or p.mask.block_keys % 128):
        return f"it needs a mask's blocks in multiples of 128, got {(p.mask.block_queries, p.mask.block_keys)}"
    return p.scores.cuda_refusal(p.q)


def slower(p: Problem | Step, direction: str) -> str | None:
    if isinstance(p, Step):
        return None if _is_latent(p) else paged.slower(p)
    return config.slower(p, direction)


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    (latent.step if _is_latent(p) else paged.step)(plan, p, out, lse)


def forward(plan: Plan, p: Problem, out: Array, lse: Array, picked: Array | None = None) -> None:
    """`picked` is [query tile ids, groups, words, 64]: for each query and group of heads, a bit for each key.

    It takes the place of the other masks, which then only say which tiles to visit.
    """
    variant = _variant(p, picked)
    tiles = _forward_tiles(p, variant)
    common = common_of(plan, p, tiles, ranges.plan_tables(plan, p), picked)
    if common["tile_ids"] * common["batch_heads"] > common["clusters"]:
        common["counter"] = zeroed_counter(plan)
    launch_forward(plan, p, variant, tiles, common, out, lse)


def backward(
    plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array], picked: Array | None = None
) -> Arrays:
    found: Arrays = {name: p.new_gradient(name) for name in "qkv"}
    lse = plan.dense(kept[1])
    (batch, queries, heads, _), variant = p.q.shape, _variant(p, picked)
    all_tiles = tiling.backward(*variant[1:3], bool(variant.terms) or variant.dropout, variant.ranged)
    cfg = rows.Config(*variant[1:3], tiling.width(variant.key_size), power_of_two(variant.value_size))
    tile_ids, fused = sequences.tile_ids(batch, queries, p.cu_seqlens, 64), len(all_tiles) == 1
    ordered_keys, tables = config.ordered_keys(p) if fused else config.NEVER_ORDERED, ranges.plan_tables(plan, p)
    has_semaphore, needs_passes = ordered_keys != config.NEVER_ORDERED, fused and ordered_keys != config.ALWAYS_ORDERED
    order = {
        "query_tiles": tables["query_tiles"] if has_semaphore and needs_passes else None,
        "ordered_keys": ordered_keys,
    }
    inputs = {
        "q": for_tma(plan, p.q),
        "k": for_tma(plan, p.k),
        "v": for_tma(plan, p.v),
        "d_out": for_tma(plan, grads[0]),
    }
    statistics = plan.new("statistics", (heads, tile_ids, 2, 64))
    sums = plan.new("sums", (heads, tile_ids, cfg.width, 64)) if fused else None
    dq_semaphore = plan.new("dq_semaphore", (heads, tile_ids), torch.int32) if has_semaphore else None
    delta = None if p.scores.sinks is None else plan.new("delta", lse.shape)
    counters = plan.new("counters", (rows.COUNTERS.value,), torch.int32)

    layout = layout_arguments(batch, queries, p.cu_seqlens)
    plan.launch(
        rows.prepare_rows, heads * tile_ids + 1, cfg, out=for_tma(plan, kept[0]), d_out=inputs["d_out"], lse=lse,
        d_lse=plan.dense(grads[1]), delta=delta, statistics=statistics, d_q=found["q"],
        sums=sums if needs_passes else None, dq_semaphore=dq_semaphore, counters=counters, **order, heads=heads,
        tile_ids=tile_ids, **layout,
    )  # fmt: skip
    for tiles in all_tiles:
        common: Arguments = common_of(plan, p, tiles, tables, picked) | {
            "counter": counters,
            "ordered_keys": ordered_keys,
        }
        key_rows = tiles.outer if tiles.by_key else tiles.inner
        arguments: Arguments = inputs | {name: InRows(inputs[name], key_rows) for name in "kv"}
        arguments |= {"statistics": statistics, "common": common, "scale": p.score_scale}
        if tiles.by_key:
            arguments = {"backward": arguments | {"d_k": result(found["k"]), "d_v": result(found["v"])}}
        if fused:
            arguments |= {"sums": sums, "dq_semaphore": dq_semaphore}
        if fused or not tiles.by_key:
            arguments["d_q"] = result(found["q"])
        plan.launch(kernel(variant, tiles), common["clusters"] * tiles.cluster, **arguments)
    if needs_passes:
        plan.launch(
            rows.finish_rows, heads * tile_ids, cfg, sums=sums, d_q=found["q"], scale=p.score_scale, heads=heads,
            **order, **layout,
        )  # fmt: skip
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p, lse, delta)
    return found


def _is_latent(p: Step) -> bool:
    """The latent kernel splits keys where training does not."""
    return not p.deterministic and latent.serves(p)


def _variant(p: Problem, picked: Array | None) -> Variant:
    sizes, drops = (int(p.q.shape[3]), int(p.v.shape[3])), p.dropout.seed is not None
    return Variant(p.q.dtype, *sizes, p.scores.terms, drops, p.mask.ranged, picked=picked is not None)


def _forward_tiles(p: Problem, form: Variant) -> tiling.Tiles:
    aligned = p.mask.blocks is not None or form.picked or p.deterministic  # a step has the same tiles of keys
    far = config.has_long_rows(p) and not form.picked
    tiles = tiling.forward(*form[1:3], aligned, far, bool(form.terms), form.dropout)
    return tiling.with_multicast(tiles) if far and config.multicasts(p, tiles) else tiles
