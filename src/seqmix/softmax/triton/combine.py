"""Combining split keys.

Each split gives a normalised output and a log-sum-exp in base 2, and those are weighed together.
The partial outputs are [rows, heads, splits, DV] in float32, and their lse [rows, heads, splits].
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel, power_of_two
from seqmix.runtime.triton.sequences import span
from seqmix.softmax.triton.online import with_sink

MOST_SPLITS = 64
_FEW_SPLITS, _SOME_SPLITS = 4, 16  # which one warp combines


@dataclass(frozen=True)
class _Config:
    value_size: int
    values: int  # the same as padded
    splits: int  # a bound on them
    warps: int
    stages: int = 1


@triton.jit
def partial_row(position: tl.tensor, sequence: tl.tensor, query: tl.tensor, room: tl.tensor) -> tl.tensor:
    """A query's row among the partial results. Each sequence has `room` rows, or if that is 0, one for each token."""
    return tl.where(room > 0, sequence.to(tl.int64) * room + query, position)


@kernel("seqmix_attention_combine", "sequences", "total", "heads", "tiles", "splits", "room", "most_short")
def _combine(
    partials: tl.tensor, partial_lse: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, tiles: tl.tensor,
    splits: tl.tensor, room: tl.tensor, most_short: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence has `tiles` programs for each head, which go round its queries."""
    head, program = tl.program_id(0) % heads, tl.program_id(0) // heads
    split, channel = tl.arange(0, cfg.splits), tl.arange(0, cfg.values)
    batch, start, queries = span((cu_seqlens, sequences, total), program // tiles)
    for query in range(program % tiles, tl.where(queries <= most_short, queries, 0), tiles):
        position = batch * total + start + query
        index = (partial_row(position, program // tiles, query, room) * heads + head) * splits + split
        logs = tl.load(partial_lse + index, split < splits, other=float("-inf"))
        inside = (split[:, None] < splits) & (channel[None, :] < cfg.value_size)
        parts = tl.load(partials + index[:, None] * cfg.value_size + channel[None, :], inside, other=0.0)
        weights, of_sink, row_max = with_sink(logs, tl.max(logs), sinks, head)
        whole = tl.sum(weights) + of_sink
        mean = tl.sum(parts * weights[:, None], 0) / tl.where(whole == 0, 1.0, whole)
        tl.store(out + (position * heads + head) * cfg.value_size + channel, mean, channel < cfg.value_size)
        tl.store(lse + (batch * heads + head) * total + start + query, (row_max + tl.log2(whole)) / LOG2_E)


def combine_splits(plan: Plan, results: Arguments, sinks: Array | None, layout: Arguments, usual_queries: int) -> None:
    """`results` has `partials`, `partial_lse`, `out`, `lse`, `splits`, `room` and `most_short`.

    Sequences with more than `most_short` queries are left alone.
    """
    heads, value_size = results["out"].shape[2], int(results["out"].shape[3])
    bound = next(n for n in (_FEW_SPLITS, _SOME_SPLITS, MOST_SPLITS) if results["splits"] <= n)
    cfg = _Config(value_size, power_of_two(value_size, 16), bound, warps=1 if bound <= _SOME_SPLITS else 4)
    plan.launch(
        _combine, layout["sequences"] * heads * usual_queries, cfg, **results, sinks=plan.dense(sinks), **layout,
        heads=heads, tiles=usual_queries,
    )  # fmt: skip
