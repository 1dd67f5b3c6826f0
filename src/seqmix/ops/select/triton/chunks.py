"""Selecting for a chunk of the queries at a time, so that the scores take memory linear in the length.

Scores are kept as *ranks*: 32-bit integers in the same order, with NaN above every number. They are
[queries of a chunk, groups, candidates], and a query with no more candidates than it picks needs none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.ops.select.problem import Problem
from seqmix.picks.triton import spans
from seqmix.picks.triton.listing import load_picks
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Loop, Plan
from seqmix.runtime.plans.symbols import Size, sym_max, sym_min
from seqmix.runtime.triton.launch import ceil_div, kernel

EXCLUDED, NAN, FORCED = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 2), tl.constexpr(2**31 - 1)
# A chunk has about so many queries, as long as its ranks number between these bounds.
_QUERIES, _FEWEST_RANKS, _MOST_RANKS = 2048, 2**24, 2**27
_ALIGNMENT = 128  # of a chunk's queries
_BLOCK = tl.constexpr(1024)


class Chunks(NamedTuple):
    """One argument of a kernel."""

    spans: Array  # [queries of the batch, 4]: what `spans.span` returns
    ranks: Array
    queries: Size  # of the batch
    size: Size  # the queries of a chunk
    groups: Size
    width: Size  # of a row of ranks
    most_unscored: Size  # the candidates of a query that needs no ranks


Stage = Callable[[Loop], None]  # which adds the launches for one chunk


@dataclass(frozen=True)
class _Config:
    within_block: int  # keys for each pick of `within`
    within_size: int  # and candidates
    warps: int = 4
    stages: int = 1


@triton.jit
def rank_of(scores: tl.tensor) -> tl.tensor:
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return tl.where(scores != scores, NAN, bits ^ (bits >> 31 & 0x7FFFFFFF))


@triton.jit
def row_of(chunks: Chunks, turn: tl.tensor) -> tl.tuple:
    """A program's query, group and row of ranks, and the query's `visible` and `keys`."""
    query, group = turn * chunks.size + tl.program_id(0) // chunks.groups, tl.program_id(0) % chunks.groups
    at = chunks.spans + 4 * query.to(tl.int64)
    visible = tl.load(at + 2, query < chunks.queries, other=0)
    keys = tl.load(at + 3, query < chunks.queries, other=spans.PADDING)
    return query.to(tl.int64), group, chunks.ranks + tl.program_id(0).to(tl.int64) * chunks.width, visible, keys


@kernel("seqmix_select_confine", "turn", "within_groups", "runs")
def _confine(
    chunks: Chunks, turn: tl.tensor, within: tl.tensor, marks: tl.tensor, faults: tl.tensor, within_groups: tl.tensor,
    count: tl.tensor, runs: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Exclude the candidates that lie in no run of `within`."""
    query, group, ranks, visible, keys = row_of(chunks, turn)
    own, seen = marks + tl.program_id(0).to(tl.int64) * runs, tl.cdiv(visible, cfg.within_block)
    for first in range(0, seen, _BLOCK):
        tl.store(own + first + tl.arange(0, _BLOCK), 0, first + tl.arange(0, _BLOCK) < seen)
    tl.debug_barrier()
    at, bad = within + (query * within_groups + group % within_groups) * count, tl.zeros([_BLOCK], tl.int1)
    for first in range(0, tl.where(keys >= 0, count, 0), _BLOCK):
        picks, out_of_range = load_picks(at, first + tl.arange(0, _BLOCK), count, visible, keys, cfg.within_block)
        tl.store(own + picks, 1, picks >= 0)
        bad |= out_of_range
    tl.store(faults + tl.program_id(0), tl.max(bad.to(tl.int32)))
    tl.debug_barrier()
    candidates = tl.cdiv(visible, cfg.within_block // cfg.within_size)
    for first in range(0, candidates, _BLOCK):
        candidate = first + tl.arange(0, _BLOCK)
        marked = tl.load(own + candidate // cfg.within_size, candidate < candidates, other=1, volatile=True)
        tl.store(ranks + candidate, EXCLUDED, marked == 0)


def select(
    plan: Plan, p: Problem, out: Array, scorer: Callable[[Plan, Problem, Chunks], Stage],
    choose: Callable[[Plan, Problem, Chunks, Loop, Array | None, Array], None],
) -> None:  # fmt: skip
    queries, choice = p.q.shape[0] * p.q.shape[1], p.choice
    if queries == 0:
        return
    width = sym_max(ceil_div(p.layout.capacity, 16 * p.pool), 1) * 16
    ranks = sym_min(sym_max(_QUERIES * p.groups * width, _FEWEST_RANKS), _MOST_RANKS)
    turns = ceil_div(queries, sym_max(ranks // (p.groups * width * _ALIGNMENT), 1) * _ALIGNMENT)
    size = sym_min(ceil_div(queries, turns * _ALIGNMENT) * _ALIGNMENT, queries)
    chunks = Chunks(
        spans.list_spans(plan, p.layout), plan.new("ranks", (size, p.groups, width), torch.int32), queries,
        size, p.groups, width, choice.count if choice.within is None else 0,
    )  # fmt: skip
    score, within = scorer(plan, p, chunks), plan.dense(choice.within)
    faults = None if within is None else plan.new("faults", (size, p.groups), torch.int32)
    with plan.repeated(ceil_div(queries, size)) as turn:
        score(turn)
        if within is not None:
            runs, cfg = (
                ceil_div(width, choice.within_size),
                _Config(int(p.pool * choice.within_size), int(choice.within_size)),
            )
            plan.launch(
                _confine, size * p.groups, cfg, chunks=chunks, turn=turn, within=within, faults=faults, runs=runs,
                marks=plan.new("marks", (size, p.groups, runs), torch.int8), within_groups=within.shape[2],
                count=within.shape[3],
            )  # fmt: skip
        choose(plan, p, chunks, turn, faults, out)
