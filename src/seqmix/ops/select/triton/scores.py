"""The indexer's scores. A tile's rows are keys, and its columns are all the heads of a few queries."""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.ops.select.problem import Problem
from seqmix.ops.select.triton.chunks import EXCLUDED, Chunks, Stage, rank_of
from seqmix.picks.triton import spans
from seqmix.picks.triton.spans import Keys
from seqmix.runtime import hardware, sequences
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import sym_max, sym_min
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.softmax.triton.kv_cache import rows_at

_MOST_QUERY_BYTES, _KEY_BYTES = 2**15, 2**14  # of a tile
_COLUMNS, _PROGRAMS_PER_PROCESSOR = 128, 8


@dataclass(frozen=True)
class Config:
    size: int
    channels: int  # the same as padded
    heads: int
    padded_heads: int
    queries: int
    pool: int
    candidates: int  # of a tile,
    members: int  # and so many keys of each
    relu: bool
    precision: str
    warps: int = 4
    stages: int = 2


def unsupported(p: Problem) -> str | None:
    elements = power_of_two(int(p.heads), 16) * power_of_two(int(p.q.shape[3]), 16)
    most = _MOST_QUERY_BYTES * (2 if hardware.describe(p.q.device).roomy else 1)
    return f"a query's heads must fit in {most} bytes" if elements * p.q.element_size() > most else None


@triton.jit
def _ranks(k_tile: tl.tensor, q_tile: tl.tensor, factors: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """[keys, queries]."""
    terms = tl.dot(k_tile, tl.trans(q_tile), input_precision=cfg.precision)
    if cfg.relu:
        terms = tl.maximum(terms, 0.0, propagate_nan=tl.PropagateNan.ALL)
    terms *= factors[None, :]
    if cfg.padded_heads > 1:
        terms = tl.sum(tl.reshape(terms, [k_tile.shape[0], cfg.queries, cfg.padded_heads]), 2)
    return rank_of(terms)


@kernel("seqmix_select_scores", "turn", "tiles", "share")
def _score(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, weights: tl.tensor, weights_strides: tl.tuple,
    given: Keys, chunks: Chunks, turn: tl.tensor, tiles: tl.tensor, share: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of queries, a group, and `share` candidates. It goes through its queries' sequences."""
    tile, program = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    group, begin = program % chunks.groups, program // chunks.groups * share
    local = tile * cfg.queries + tl.arange(0, cfg.queries)
    inside = (local < chunks.size) & (turn * chunks.size + local < chunks.queries)
    at = chunks.spans + 4 * (turn * chunks.size + local).to(tl.int64)
    outers, origins, visible = tl.load(at, inside), tl.load(at + 1, inside), tl.load(at + 2, inside, other=0)
    waiting = (tl.cdiv(visible, cfg.pool) > tl.maximum(begin, chunks.most_unscored)).to(tl.int32)
    if tl.max(waiting) == 0:
        return

    column, in_head = tl.arange(0, cfg.queries * cfg.padded_heads), tl.arange(0, cfg.channels)[None, :] < cfg.size
    query = (turn * chunks.size + tile * cfg.queries + column // cfg.padded_heads).to(tl.int64)
    batch, token = query // given.queries, query % given.queries
    head = (group * cfg.heads + column % cfg.padded_heads).to(tl.int64)
    exists = (query < chunks.queries) & (column % cfg.padded_heads < cfg.heads)
    q_at = rows_at(q, q_strides, batch[:, None], token[:, None], head[:, None], cfg.channels)
    q_tile, factors = tl.load(q_at, exists[:, None] & in_head, other=0.0), exists.to(tl.float32)
    if weights is not None:
        w_at = weights + batch * weights_strides[0] + token * weights_strides[1] + head * weights_strides[2]
        factors = tl.load(w_at, exists, other=0.0).to(tl.float32)
    targets = chunks.ranks + (local.to(tl.int64) * chunks.groups + group)[None, :] * chunks.width

    while tl.max(waiting) != 0:
        outer = tl.max(tl.where(waiting != 0, outers, -1))
        origin = tl.max(tl.where((waiting != 0) & (outers == outer), origins, -1))
        seen = tl.where((waiting != 0) & (outers == outer) & (origins == origin), visible, 0)
        waiting, end = tl.where(seen > 0, 0, waiting), tl.max(seen)
        for first in range(begin, tl.minimum(begin + share, tl.cdiv(end, cfg.pool)), cfg.candidates):
            best, place = (
                tl.full([cfg.candidates, cfg.queries], EXCLUDED, tl.int32),
                tl.arange(0, cfg.candidates * cfg.members),
            )
            for member in range(0, cfg.pool, cfg.members):
                key = ((first + place // cfg.members) * cfg.pool + member + place % cfg.members)[:, None]
                wanted = (key < end) & (member + place[:, None] % cfg.members < cfg.pool)
                if given.pages is None:
                    k_at = rows_at(k, k_strides, outer.to(tl.int64), (origin + key).to(tl.int64), 0, cfg.channels)
                else:
                    row = spans.rows_of(given, outer, key, wanted)
                    page, within = (row // given.length).to(tl.int64), (row % given.length).to(tl.int64)
                    k_at = rows_at(k, k_strides, page, within, 0, cfg.channels)
                ranks = _ranks(tl.load(k_at, wanted & in_head, other=0.0), q_tile, factors, cfg)
                if cfg.pool > 1:
                    ranks = tl.where(wanted & (key < seen[None, :]), ranks, EXCLUDED)
                    ranks = tl.maximum(best, tl.max(tl.reshape(ranks, [cfg.candidates, cfg.members, cfg.queries]), 1))
                best = ranks
            candidate = first + tl.arange(0, cfg.candidates)[:, None]
            tl.store(targets + candidate, best, candidate * cfg.pool < seen[None, :])


def _config(gpu: hardware.Gpu, p: Problem) -> Config:
    size, heads, pool, itemsize = int(p.q.shape[3]), int(p.heads), int(p.pool), p.q.element_size()
    channels, padded_heads = power_of_two(size, 16), power_of_two(heads)
    is_decoding = p.q.shape[1] <= sequences.count(1, p.cu_seqlens)
    columns = 16 if is_decoding else _COLUMNS  # where each query has a sequence of its own, more would be wasted
    columns = max(min(columns, _MOST_QUERY_BYTES // (channels * itemsize)), padded_heads, 16)
    keys = min(max(_KEY_BYTES // (channels * itemsize), 16), 64)
    members = min(power_of_two(pool), keys)
    precision = hardware.fp32_products(gpu) if itemsize == 4 else "ieee"
    return Config(
        size, channels, heads, padded_heads, columns // padded_heads, pool, keys // members, members, p.relu, precision
    )


def scorer(plan: Plan, p: Problem, chunks: Chunks) -> Stage:
    cfg = _config(plan.gpu, p)
    tiles = ceil_div(chunks.size, cfg.queries)
    splits = ceil_div(_PROGRAMS_PER_PROCESSOR * plan.gpu.processors, tiles * p.groups)
    run = max(256 // cfg.pool, 1) // cfg.candidates * cfg.candidates or cfg.candidates  # the least worth a program
    share = ceil_div(chunks.width, sym_max(sym_min(splits, chunks.width // run), 1) * run) * run
    programs = tiles * p.groups * ceil_div(chunks.width, share)
    arguments = {"q": p.q, "k": p.k, "weights": p.weights, "given": spans.keys_of(plan, p.layout), "chunks": chunks}
    return lambda turn: plan.launch(_score, programs, cfg, **arguments, turn=turn, tiles=tiles, share=share)
