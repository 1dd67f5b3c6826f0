"""A step on Hopper: the forward kernel takes the long sequences straight from the cache, and Triton the short ones."""

import math
from dataclasses import replace

from seqmix.ops.attention.hopper import config, tiling
from seqmix.ops.attention.hopper.arguments import common_of, launch_forward
from seqmix.ops.attention.hopper.kernels import Variant
from seqmix.ops.attention.problem import Problem, Step
from seqmix.ops.attention.triton import step_config
from seqmix.ops.attention.triton.step import begin_step
from seqmix.runtime.hopper.launch import suits_tma
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.triton.fills import zeroed_counter
from seqmix.softmax.hopper import cache_arguments

_LEAST_ROWS = 8  # the swizzle's period


def as_problem(p: Step) -> Problem:
    """With caches for k and v. Only its options and its sizes count."""
    return replace(p.dense(p.q, p.cache.k_cache, p.cache.v_cache, p.scores, None), cu_seqlens=p.cu_seqlens)


def unsupported(p: Step) -> str | None:
    if p.cache.k_cache.dtype != p.q.dtype:
        return f"it needs a cache of 16 bits, got {p.cache.k_cache.dtype}"
    if _has_pages(p) and p.cache.k_cache.shape[1] % _LEAST_ROWS:
        return f"it needs a page size that is a multiple of {_LEAST_ROWS}, got {p.cache.k_cache.shape[1]}"
    if p.cache.k_cache.shape[0] == 0 or not (suits_tma(p.cache.k_cache) and suits_tma(p.cache.v_cache)):
        return "it needs a cache with contiguous channels, and rows at multiples of 16 bytes"
    return None


def slower(p: Step) -> str | None:
    return "Triton is faster on so few queries" if step_config.most_short(p) is None and not p.deterministic else None


def form(p: Step) -> tuple[Variant, tiling.Tiles]:
    sizes = int(p.q.shape[3]), int(p.cache.v_cache.shape[3])
    tiles = tiling.forward(*sizes, aligned=_has_pages(p) or p.deterministic, far=False, softcap=bool(p.scores.terms))
    tiles = tiling.with_packed_heads(tiles, int(p.q.shape[2] // p.cache.k_cache.shape[2]))
    rows = math.gcd(tiles.inner, int(p.cache.k_cache.shape[1])) if _has_pages(p) else tiles.inner
    return Variant(p.q.dtype, *sizes, p.scores.terms, False, False, rows), tiles


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    variant, tiles = form(p)
    most_short = 0 if p.deterministic else step_config.most_short(p) or 0  # none is short if this back end is forced
    common = common_of(plan, as_problem(p), tiles, dict.fromkeys(("row_ranges", "query_tiles", "key_tiles")))
    common["l2_swizzle"] = sym_min(config.l2_swizzle(as_problem(p), p.cache.capacity, tiles), common["batch_heads"])
    if common["tile_ids"] * common["batch_heads"] > common["clusters"]:
        common["counter"] = zeroed_counter(plan)
    begin_step(plan, p, out, lse, most_short)
    common["cache"] = cache_arguments(plan, p.cache, p.key_mask, p.cu_seqlens is not None, most_short)
    launch_forward(plan, as_problem(p), variant, tiles, common, out, lse)


def _has_pages(p: Step) -> bool:
    return p.cache.table_width > 1
