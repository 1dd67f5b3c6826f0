"""The highest ranks of each row, in the order of their candidates.

A search, two bits at a time, finds a threshold. The ranks above it win, and so do the first of those that equal it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.ops.select.problem import Problem
from seqmix.ops.select.triton.chunks import EXCLUDED, FORCED, Chunks, row_of
from seqmix.picks.triton.spans import INVALID, PADDING
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Loop, Plan
from seqmix.runtime.triton.launch import kernel

_INVALID_PICK = tl.constexpr(sequences.INVALID)


@dataclass(frozen=True)
class _Config:
    pool: int
    block: int
    warps: int
    stages: int = 1


@triton.jit
def _load(row: tl.tuple, first: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    ranks, candidates, forced_end, forced_start = row
    candidate = first + tl.arange(0, cfg.block)
    is_forced = (candidate < forced_end) | (candidate >= forced_start)
    found = tl.load(ranks + candidate, candidate < candidates, other=EXCLUDED)
    return tl.where(is_forced & (candidate < candidates), FORCED, found)


@triton.jit
def _count_from(row: tl.tuple, low: tl.tensor, step: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """How many ranks reach `low` plus one, two and three steps."""
    one, two, three = tl.zeros([cfg.block], tl.int32), tl.zeros([cfg.block], tl.int32), tl.zeros([cfg.block], tl.int32)
    for first in range(0, row[1], cfg.block):
        ranks = _load(row, first, cfg)
        one += (ranks >= low + step).to(tl.int32)
        two += (ranks >= low + step + step).to(tl.int32)
        three += (ranks >= low + step + step + step).to(tl.int32)
    return tl.sum(one), tl.sum(two), tl.sum(three)


@kernel("seqmix_select_top_k", "turn", "first_forced", "last_forced")
def _choose(
    chunks: Chunks, turn: tl.tensor, faults: tl.tensor, out: tl.tensor, count: tl.tensor, first_forced: tl.tensor,
    last_forced: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    query, group, ranks, visible, keys = row_of(chunks, turn)
    if keys == PADDING:
        return
    is_valid = keys != INVALID
    if faults is not None:
        is_valid &= tl.load(faults + tl.program_id(0)) == 0
    candidates = tl.where(is_valid, tl.cdiv(visible, cfg.pool), 0)
    target, listed, written = out + (query * chunks.groups + group) * count, candidates, tl.zeros([], tl.int32)
    if candidates > chunks.most_unscored:
        row = ranks, candidates, first_forced, candidates - last_forced
        # At least `count` ranks reach `low`, unless it is EXCLUDED, and `above` reach `low` plus four steps.
        low, step = tl.full([], EXCLUDED, tl.int32), tl.full([], 2**30, tl.int32)
        reaching, above = candidates, tl.zeros([], tl.int32)
        while (step > 0) & (reaching > count):
            one, two, three = _count_from(row, low, step, cfg)
            for n in tl.static_range(3):
                own = one if n == 0 else two if n == 1 else three
                low, reaching = tl.where(own >= count, low + step, low), tl.where(own >= count, own, reaching)
                above = tl.where(own < count, tl.maximum(above, own), above)
            step >>= 2
        ties = tl.where(low == EXCLUDED, 0, tl.where(reaching > count, count - above, count))
        for first in range(0, candidates, cfg.block):
            own_ranks = _load(row, first, cfg)
            is_tie = (own_ranks == low).to(tl.int32)
            wins = ((own_ranks > low) | ((is_tie != 0) & (tl.cumsum(is_tie, 0) <= ties))).to(tl.int32)
            tl.store(target + written + tl.cumsum(wins, 0) - 1, first + tl.arange(0, cfg.block), wins != 0)
            written, ties = written + tl.sum(wins), ties - tl.sum(is_tie)
        listed = written
    for first in range(written, count, cfg.block):
        place = first + tl.arange(0, cfg.block)
        tl.store(target + place, tl.where(place < listed, place, tl.where(is_valid, -1, _INVALID_PICK)), place < count)


def choose(plan: Plan, p: Problem, chunks: Chunks, turn: Loop, faults: Array | None, out: Array) -> None:
    cfg = _Config(int(p.pool), *((256, 1) if chunks.width <= 1024 else (2048, 8)))
    plan.launch(
        _choose, chunks.size * p.groups, cfg, chunks=chunks, turn=turn, faults=faults, out=out, count=p.choice.count,
        first_forced=p.choice.first, last_forced=p.choice.last,
    )  # fmt: skip
