"""Attention's Triton back end."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from seqmix.ops.attention.problem import Problem, Step
from seqmix.ops.attention.triton import config, parameters, ranges
from seqmix.ops.attention.triton.backward import key_gradients, query_gradients
from seqmix.ops.attention.triton.forward import attend
from seqmix.ops.attention.triton.masks import list_tiles
from seqmix.ops.attention.triton.scores import DropoutInputs
from seqmix.ops.attention.triton.step import step as step
from seqmix.runtime import hardware, sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import Kernel, ceil_div, unsupported_dtype
from seqmix.runtime.triton.rows import in_vectors
from seqmix.softmax.triton.scores import inputs_of


def unsupported(p: Problem | Step) -> str | None:
    gpu = hardware.describe(p.q.device)
    if p.exact:
        return "its steps split keys where its training does not"
    if isinstance(p, Problem) and not config.fits(gpu, p.q.element_size(), p.q.shape[3], p.v.shape[3]):
        return "this GPU has too little shared memory for float32 keys and values that are both wider than 256"
    if isinstance(p, Step) and not gpu.roomy and p.q.element_size() == 4 and p.q.shape[3] > 512:
        return "this GPU has too little shared memory for float32 keys that are wider than 512"
    return unsupported_dtype(p.q)


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    shared = _shared_arguments(plan, p)
    _launch(plan, attend, _configs(plan, p).forward, p, **shared, out=out, lse=lse, sinks=plan.dense(p.scores.sinks))


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    configs, out, lse = _configs(plan, p), in_vectors(plan, kept[0]), plan.dense(kept[1])
    found: Arrays = {name: p.new_gradient(name) for name in "qkv"}
    delta = None if p.scores.sinks is None else plan.new("delta", lse.shape)
    d_slopes = None if p.scores.alibi_slopes is None else plan.new("slope_shares", lse.shape)
    if d_slopes is not None:
        fill(plan, 0.0, d_slopes)
    (batch, heads, queries), tile = lse.shape, configs.d_q.outer
    tile_ids = sequences.tile_ids(batch, queries, p.cu_seqlens, tile)
    statistics = plan.new("statistics", (heads, tile_ids, tile, 2))
    shared = _shared_arguments(plan, p) | {
        "d_out": in_vectors(plan, grads[0]),
        "statistics": statistics,
        "tile_ids": tile_ids,
    }
    _launch(
        plan, query_gradients, configs.d_q, p, **shared, out=out, lse=lse, d_lse=plan.dense(grads[1]), delta=delta,
        d_q=found["q"], d_slopes=d_slopes,
    )  # fmt: skip
    for d_k, d_v in [(found["k"], found["v"])] if configs.together else [(found["k"], None), (None, found["v"])]:
        _launch(plan, key_gradients, configs.d_kv, p, **shared, d_k=d_k, d_v=d_v)
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p, lse, delta)
    if d_slopes is not None:
        found["alibi_slopes"] = parameters.slope_gradient(plan, p, d_slopes)
    return found


def _configs(plan: Plan, p: Problem) -> config.Configs:
    itemsize = p.q.element_size()
    precision = hardware.fp32_products(plan.gpu) if itemsize == 4 else "ieee"
    terms = p.scores.terms
    features = config.Features(terms, p.dropout.seed is not None, not terms and p.score_scale > 0, p.mask.ranged)
    return config.choose(plan.gpu, itemsize, precision, int(p.q.shape[3]), int(p.v.shape[3]), features, *p.block_shape)


def _shared_arguments(plan: Plan, p: Problem) -> Arguments:
    heads = p.q.shape[2]
    return {
        "q": in_vectors(plan, p.q),
        "k": in_vectors(plan, p.k),
        "v": in_vectors(plan, p.v),
        "heads": heads,
        "group": heads // p.k.shape[2],
        "score_inputs": inputs_of(plan, p.scores, p.q),
        "drops": DropoutInputs(plan.dense(p.dropout.seed), p.dropout.threshold, p.dropout.keep_scale),
        "left": p.window.left,
        "right": p.window.right,
        **ranges.layouts(p),
        **ranges.plan_tables(plan, p),
    }


def _launch(plan: Plan, kernel: Kernel, cfg: config.Config, p: Problem, **arguments: Any) -> None:
    (batch, length, heads, _), bounds = (p.k.shape, p.cu_seqlens_k) if cfg.by_key else (p.q.shape, p.cu_seqlens)
    l2_swizzle = max(math.gcd(int(heads), 8), math.gcd(int(heads), 6))
    programs = sequences.tile_ids(batch, length, bounds, cfg.outer) * heads
    plan.launch(kernel, programs, cfg, **arguments, l2_swizzle=l2_swizzle, **_tile_lists(plan, p.mask.blocks, cfg))


def _tile_lists(plan: Plan, mask: Array | None, cfg: config.Config) -> Arguments:
    """The block mask as kernels take it: its tiles' lists, its bytes, and its sizes."""
    lists, blocks, (planes, heads, outer, inner) = None, None, (1, 1, 1, 1)
    if mask is not None:
        planes, heads, rows, columns = mask.shape
        blocks, (outer, inner) = plan.dense(mask).view(torch.uint8), (columns, rows) if cfg.by_key else (rows, columns)
        programs = planes * heads * ceil_div(outer * cfg.outer_block, cfg.outer)
        lists = plan.new("lists", (programs, 2 * ceil_div(inner * cfg.inner_block, cfg.inner) + 1), torch.int32)
        listing = replace(cfg, warps=4, stages=1)
        plan.launch(list_tiles, programs, listing, blocks=blocks, lists=lists, rows=outer, columns=inner)
    sizes = {"mask_planes": planes, "mask_heads": heads, "outer_blocks": outer, "inner_blocks": inner}
    return {"lists": lists, "blocks": blocks, **sizes}
