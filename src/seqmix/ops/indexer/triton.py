"""The indexer's loss on Triton. A program takes one key list.

Attention's weights and the indexer's scores are both sums over heads of a function of q . k, so one kernel finds both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from seqmix.ops.attention.triton import gathered, parts
from seqmix.ops.indexer.problem import Problem
from seqmix.picks.triton import scattering, spans
from seqmix.picks.triton.listing import KeyLists, list_keys, load_rows
from seqmix.picks.triton.spans import INVALID, PADDING, Keys
from seqmix.runtime import hardware
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel, power_of_two, unsupported_dtype

_BLOCK = tl.constexpr(1024)  # keys at a time
_BOOST = tl.constexpr(1024.0)  # which keeps small derivatives out of float16's subnormals
_SIZES = "groups", "heads", "key_heads", "queries", "length"


@dataclass(frozen=True)
class _Config:
    key_size: int = 0
    first_part: int = 0
    second_part: int = 0
    together: int = 0  # heads with one key head
    rows: int = 0  # of those at a time
    inner: int = 0
    precision: str = "ieee"
    relu: bool = False
    ratio: int = 1
    phase: str = ""
    warps: int = 4
    stages: int = 1


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.index_q, p.attention.q)


@triton.jit
def _cut(products: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) if cfg.relu else products


@triton.jit
def _load_weights(weights: tl.tensor, at: tl.tensor, is_head: tl.tensor) -> tl.tensor:
    return is_head.to(tl.float32) if weights is None else tl.load(weights + at, is_head, other=0.0).to(tl.float32)


@kernel("seqmix_indexer_loss_sums", *_SIZES)
def _sum_heads(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, weights: tl.tensor, lse: tl.tensor,
    scale: tl.tensor, given: Keys, key_lists: tl.tensor, counts: tl.tensor, width: tl.tensor, sums: tl.tensor,
    groups: tl.tensor, heads: tl.tensor, key_heads: tl.tensor, queries: tl.tensor, length: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """With `lse`, attention's weights, and else the indexer's scores. Each listed key stands for `ratio` of `k`."""
    number = tl.program_id(0).to(tl.int64)
    query, count, key_list = number // groups, tl.load(counts + number), key_lists + number * width
    batch, token, first_head = query // queries, query % queries, number % groups * (heads // groups)
    if count <= 0:
        return
    if cfg.ratio > 1:
        origin, start = spans.span(given, query.to(tl.int32))[1], tl.zeros([], tl.int32)
        if given.cu_seqlens is not None:
            start = tl.load(given.cu_seqlens + spans.sequence_of(given, token))
    tiles: tl.constexpr = (cfg.together + cfg.rows - 1) // cfg.rows
    for turn in range(heads // groups // cfg.together * tiles * cfg.ratio):
        member = turn // cfg.ratio % tiles * cfg.rows + tl.arange(0, cfg.rows)
        lead, is_head = first_head + turn // cfg.ratio // tiles * cfg.together, member < cfg.together
        q_tile = gathered.load_parts(q, q_strides, batch, token, (lead + member)[:, None], is_head[:, None], cfg)
        if lse is None:
            factors = _load_weights(weights, query * heads + lead + member, is_head)[None, :]
        else:
            logs = tl.load(lse + (batch * heads + lead + member) * queries + token, is_head, other=float("inf"))
            factors = logs.to(tl.float32)[None, :] * LOG2_E
        tl.debug_barrier()  # the last turn's sums are written
        for first in range(0, count, cfg.inner):
            outer, within, exists = load_rows(key_list, first, count, length, cfg)
            if cfg.ratio > 1:
                within = start + (within - origin) * cfg.ratio + turn % cfg.ratio
                exists &= within < queries
            k_tile = gathered.load_parts(k, k_strides, outer, within, lead // (heads // key_heads), exists, cfg)
            products = parts.pair_products(k_tile, q_tile, cfg)
            terms = _cut(products, cfg) * factors if lse is None else tl.exp2(products * (scale * LOG2_E) - factors)
            place = first + tl.arange(0, cfg.inner)
            earlier = tl.load(sums + number * width + place, (place < count) & (turn > 0), other=0.0)
            tl.store(sums + number * width + place, earlier + tl.sum(tl.where(exists, terms, 0.0), 1), place < count)


@kernel("seqmix_indexer_loss")
def _diverge(
    targets: tl.tensor, scores: tl.tensor, counts: tl.tensor, width: tl.tensor, out: tl.tensor, slopes: tl.tensor,
    room: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    count, targets, scores = tl.load(counts + number), targets + number * width, scores + number * width
    if count == PADDING:
        return
    highest, total, whole = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for first in range(0, count, _BLOCK):
        place = first + tl.arange(0, _BLOCK)
        own = tl.load(scores + place, place < count, other=float("-inf"))
        earlier, highest = highest, tl.maximum(highest, tl.max(own))
        whole = whole * tl.exp(earlier - highest) + tl.sum(tl.exp(own - highest))
        total += tl.sum(tl.load(targets + place, place < count, other=0.0))
    terms = tl.zeros([_BLOCK], tl.float32)
    for first in range(0, room, _BLOCK):
        place = first + tl.arange(0, _BLOCK)
        counted = place < tl.where(total != 0, count, 0)
        logs = tl.load(scores + place, counted, other=0.0) - highest - tl.log(whole)
        target = tl.load(targets + place, counted, other=0.0) / total
        terms += tl.where(counted & (target != 0), target * (tl.log(target) - logs), 0.0)
        tl.store(slopes + number * room + place, tl.where(counted, tl.exp(logs) - target, 0.0), place < room)
    tl.store(out + number, tl.where(count == INVALID, float("nan"), tl.sum(terms)))


@kernel("seqmix_indexer_loss_backward", "groups", "heads", "queries", "length")
def _differentiate(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, weights: tl.tensor, slopes: tl.tensor,
    room: tl.tensor, d_out: tl.tensor, key_lists: tl.tensor, counts: tl.tensor, width: tl.tensor, d_q: tl.tensor,
    d_weights: tl.tensor, totals: tl.tensor, peaks: tl.tensor, groups: tl.tensor, heads: tl.tensor, queries: tl.tensor,
    length: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    tiles: tl.constexpr = (cfg.together + cfg.rows - 1) // cfg.rows
    number, member = (
        (tl.program_id(0) // tiles).to(tl.int64),
        tl.program_id(0) % tiles * cfg.rows + tl.arange(0, cfg.rows)[:, None],
    )
    query, head, is_head = number // groups, number % groups * cfg.together + member, member < cfg.together
    count = tl.load(counts + number)
    if count == PADDING:
        return
    q_tile = gathered.load_parts(q, q_strides, query // queries, query % queries, head, is_head, cfg)
    factors = _load_weights(weights, query * heads + head, is_head)
    largest, d_loss = tl.maximum(tl.max(tl.abs(factors)), 1e-30), tl.load(d_out + number).to(tl.float32)
    factors, unit = factors * (_BOOST / largest), tl.where(count == INVALID, float("nan"), d_loss * largest / _BOOST)
    sums, weight_sums = parts.zeros(cfg.rows, cfg.key_size), tl.zeros([cfg.rows], tl.float32)
    for first in range(0, count, cfg.inner):
        outer, within, exists = load_rows(key_lists + number * width, first, count, length, cfg)
        k_tile, place = (
            gathered.load_parts(k, k_strides, outer, within, 0, exists, cfg),
            first + tl.arange(0, cfg.inner)[None, :],
        )
        terms = _cut(parts.pair_products(q_tile, k_tile, cfg), cfg)
        own = tl.load(slopes + number * room + place, place < count, other=0.0)
        weight_sums += tl.sum(terms * own, 1)
        d_products = (tl.where(terms == 0, 0.0, own * factors) if cfg.relu else own * factors).to(q.dtype.element_ty)
        sums = parts.add_weighted(sums, d_products, k_tile, cfg)
        for i in tl.static_range(len(q_tile)):
            d_k = tl.dot(tl.trans(d_products), q_tile[i], input_precision=cfg.precision) * unit
            scattering.add(
                totals,
                peaks,
                outer * length + within,
                exists,
                d_k,
                i * cfg.first_part,
                cfg.key_size,
                cfg.key_size,
                cfg.phase,
            )
    for i in tl.static_range(len(sums)):
        channel = i * cfg.first_part + tl.arange(0, sums[i].shape[1])[None, :]
        tl.store(
            d_q + (query * heads + head) * cfg.key_size + channel, sums[i] * unit, is_head & (channel < cfg.key_size)
        )
    if weights is not None:
        tl.store(
            d_weights + query * heads + head,
            weight_sums[:, None] * tl.where(count == INVALID, float("nan"), d_loss),
            is_head,
        )


def _config(gpu: hardware.Gpu, q: Array, k: Array, groups: int) -> _Config:
    size, heads, itemsize = int(q.shape[3]), int(q.shape[2]), q.element_size()
    together, (first, second) = math.gcd(heads // int(groups), heads // int(k.shape[2])), parts.widths(size)
    fitting = min(max((2**16 if gpu.roomy and itemsize == 2 else 2**14) // (first * itemsize), 16), 64)
    precision = hardware.fp32_products(gpu) if itemsize == 4 else "ieee"
    return _Config(
        size,
        first,
        second,
        together,
        min(power_of_two(together, 16), fitting),
        fitting,
        precision,
        stages=1 + gpu.roomy * (itemsize == 2),
    )


def _arguments(p: Problem, lists: KeyLists, q: Array, k: Array) -> Arguments:
    sizes = {"groups": p.indices.shape[2], "heads": q.shape[2], "queries": q.shape[1], "length": p.index_k.shape[1]}
    return {"q": q, "k": k, "key_lists": lists.rows, "counts": lists.counts, "width": lists.rows.shape[1], **sizes}


def forward(plan: Plan, p: Problem, out: Array, slopes: Array) -> None:
    lists, attention = list_keys(plan, p.layout, p.indices, p.pool), p.attention
    (count, width), given = lists.rows.shape, spans.keys_of(plan, p.layout)
    targets, scores = (plan.new(name, (count, width)) for name in ("targets", "scores"))
    for q, k, sums, weights, lse in (
        (attention.q, attention.k, targets, None, attention.lse),
        (p.index_q, p.index_k, scores, p.weights, None),
    ):
        cfg = replace(
            _config(plan.gpu, q, k, p.indices.shape[2]), relu=p.relu, ratio=1 if lse is None else int(attention.ratio)
        )
        plan.launch(
            _sum_heads, count, cfg, **_arguments(p, lists, q, k), key_heads=k.shape[2], weights=plan.dense(weights),
            lse=plan.dense(lse), scale=attention.scale, given=given, sums=sums,
        )  # fmt: skip
    plan.launch(
        _diverge, count, _Config(), targets=targets, scores=scores, counts=lists.counts, width=width, out=out,
        slopes=slopes, room=slopes.shape[3],
    )  # fmt: skip


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    lists, found = (
        list_keys(plan, p.layout, p.indices, p.pool),
        {name: p.new_gradient(name) for name in p.differentiable},
    )
    cfg, sums = (
        _config(plan.gpu, p.index_q, p.index_k, p.indices.shape[2]),
        scattering.new_sums(plan, p.index_k, p.deterministic),
    )
    if cfg.first_part > 128:  # whose gradients take the registers
        cfg = replace(cfg, rows=16, inner=16)
    arguments = _arguments(p, lists, p.index_q, p.index_k) | sums._asdict() | {"weights": plan.dense(p.weights)}
    arguments |= {"slopes": plan.dense(kept[1]), "room": kept[1].shape[3], "d_out": plan.dense(grads[0])}
    for phase in scattering.passes(p.deterministic):
        plan.launch(
            _differentiate, lists.counts.shape[0] * -(-cfg.together // cfg.rows),
            replace(cfg, relu=p.relu, phase=phase), **arguments, d_q=found["index_q"], d_weights=found.get("weights"),
        )  # fmt: skip
    scattering.finish(plan, sums, found["index_k"])
    return dict(found)
