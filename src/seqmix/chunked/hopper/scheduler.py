"""The host's side of the state passes' tile scheduler. include/stream_k.cuh describes the schedule."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from seqmix.chunked.geometry import Chunks
from seqmix.chunked.hopper import prepare, replay
from seqmix.chunked.problem import Problem, Step
from seqmix.chunked.shared_triton import decoding, deferred, gates, splitting
from seqmix.runtime.hopper.launch import INTEGERS, NUMBER_DTYPES, NUMBERS, integers
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import Size, arithmetic
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div
from seqmix.runtime.triton.slots import pool_arguments

# What a state pass is compiled for. A "plain" one has no Stream-K and one layout of states, and is spared the code for
# the rest. A "transitions" one finds each segment's affine transition instead of its results. A "replay"
# takes each slot's open chunk, and stores the output of its last token.
Form = Literal["plain", "general", "snapshots", "transitions", "replay"]

INCLUDE = Path(__file__).parent / "include"
SNAPSHOT_TOKENS = 64  # a state pass stores snapshots at multiples of this
_SEMAPHORE_INTS, _PARTIAL_STATE_FLOATS = 3, 2 * 64 * 128  # for each block
# `scripts/fit recurrence-stream-k` fits these on an H100. A dense batch gets Stream-K if a data-parallel schedule would
# keep the GPU less busy than this. A packed batch gets it if each CTA group has at most so many work tiles, since more
# balance well enough.
_BUSY, _MOST_PACKED_TILES = 0.92, 3
# In state tiles: the time to fill a pipeline. And for replays, how much longer the slowest CTA takes for each tile.
_PIPELINE_START, _REPLAY_SPREAD = 1, 0.5
# The delta rule's CTA groups sum dq and dk in 16 bits, where each CTA adds a rounding.
_LARGEST_CTA_GROUP = 4
# A packed batch's lengths are not known on the host, so only a sequence that is so much longer than a processor's share
# of the work is cut, into segments of at least so many tokens, and only among so many state passes for each processor.
_SPLIT_EXCESS, _SPLIT_LEAST_TOKENS, _SPLIT_MOST_TILES = 1.25, 512, 8

STATES = Struct("States", numbers=NUMBERS, slot_stride="i64", head_stride="i64", key_stride="i64", value_stride="i64")
POOL = Struct(
    "Pool",
    **dict.fromkeys(("slots", "initial_slots", "snapshot_counts", "snapshot_slots"), INTEGERS),
    size="int",  # -1 outside a step
    snapshots="int",  # of each sequence
    only_snapshots="int",  # the last state is not stored
)
SCHEDULER_PARAMS = Struct(
    "SchedulerParams",
    segment_table="const Segment*",  # null if the segments are the whole sequences of a dense batch
    semaphores="Semaphores*",  # for each block. Null if none waits for another.
    partial_states="PartialState*",  # [block][warpgroup]
    transitions="float*",
    first=STATES,
    last=STATES,
    pool=POOL,
    first_by_segment="int",  # and else by slot
    segments="int",
    state_tiles="int",
    cta_group_size="int",
    cta_groups="int",
    tile_ids="int",
    length="int",
    heads="int",
    group="int",
    slices="int",
    key_size="int",
    value_size="int",
)


def macros(chunk: int, form: Form) -> dict[str, int]:
    """For the headers in INCLUDE."""
    sizes = {"CHUNK": chunk, "SEGMENT_BYTES": 4 * prepare.SEGMENT_INTS.value}
    sizes["SNAPSHOT_TOKENS"] = SNAPSHOT_TOKENS if form == "snapshots" else 1
    return sizes | {"TRANSITIONS": form == "transitions", "PLAIN": form == "plain", "REPLAYS": form == "replay"}


def unsupported_step(p: Problem | Step) -> str | None:
    if isinstance(p, Problem):
        return None
    if p.pool.token_slots is not None or p.pool.has_table:
        return "it has no token_slots"
    if p.exact and p.q.dtype != torch.bfloat16:
        return f"it gives training's bits only in bfloat16, got {p.q.dtype}"
    return (
        None
        if p.pool.state.dtype in NUMBER_DTYPES
        else f"it needs a state of at most 32 bits, got {p.pool.state.dtype}"
    )


def slower_step(p: Step) -> str | None:
    return None if is_prefill(p) or p.exact else "Triton is faster on so few tokens"


def step(plan: Plan, p: Step, out: Array, state_pass: Callable[[Plan, Step, Array | None], None]) -> None:
    """Any step, from a `state_pass` that adds the training forward on a step's pool."""

    def plain_step(plan: Plan, p: Step, out: Array) -> None:
        state_pass(plan, p, out)
        decoding.finish_prefill(plan, p, out, SNAPSHOT_TOKENS)

    if p.exact:
        replay.step(plan, p, out, state_pass)
    elif p.deferral.pending is not None:
        deferred.step(plan, p, out, plain_step)
    else:
        plain_step(plan, p, out)


def choose_cta_group_size(tiles_per_key_head: int) -> int:
    return max(n for n in range(1, _LARGEST_CTA_GROUP + 1) if tiles_per_key_head % n == 0)


def packed_segment(processors: int, count: int, tokens: int, state_tiles: int, chunk: int) -> int:
    """The tokens per segment for several packed sequences, or 0."""
    share = int(_SPLIT_EXCESS * tokens * state_tiles) // processors
    segment_tokens = ceil_div(max(share, _SPLIT_LEAST_TOKENS), chunk) * chunk
    return (
        segment_tokens
        if count * state_tiles <= _SPLIT_MOST_TILES * processors and tokens >= 2 * segment_tokens - chunk
        else 0
    )


@arithmetic
def tiles_per_cta(processors: int, chunks: int, state_tiles: int, spread: float = 0) -> int:
    """How many state tiles of one chunk a CTA takes in turn, if there are so many such `chunks`."""
    divisors = [n for n in range(1, state_tiles + 1) if state_tiles % n == 0]
    return min(
        divisors, key=lambda n: ceil_div(chunks * state_tiles // n, processors) * (n + _PIPELINE_START) + spread * n
    )


class Scheduler:
    """Adds the state passes of one call to a plan. `segment_table` is where `prepare_state_passes` lists the segments.

    A CTA group takes state tiles that read the same q and k, which the L2 cache then fetches once.
    """

    def __init__(
        self, plan: Plan, chunks: Chunks, p: Problem, step: Step | None, segment_table: Array | None, *,
        segment_tokens: int, state_tiles: int, cta_group_size: int,
    ) -> None:  # fmt: skip
        self.plan, self.chunks, self.p, self.step = plan, chunks, p, step
        self.segment_tokens, self.state_tiles, self.cta_group_size = segment_tokens or None, state_tiles, cta_group_size
        self.replays = step is not None and replay.is_in_place(step)
        if self.replays:
            is_sliced = p.rule.is_delta and chunks.geometry.slices > 1
            in_turn = tiles_per_cta(plan.gpu.processors, p.v.shape[0], state_tiles, _REPLAY_SPREAD)
            self.cta_group_size = 1 if is_sliced else in_turn
        is_listed = self.segment_tokens is not None or chunks.cu_seqlens is not None or self.replays
        self.segment_table = segment_table if is_listed else None
        self.segments, cta_groups = chunks.segments(self.segment_tokens), max(plan.gpu.processors // cta_group_size, 1)
        work_groups = self.segments * (state_tiles // cta_group_size)
        if chunks.cu_seqlens is None:
            uneven = work_groups < _BUSY * (ceil_div(work_groups, cta_groups) * cta_groups)
        else:
            uneven = work_groups <= _MOST_PACKED_TILES * cta_groups
        self.cta_groups = (
            cta_groups if uneven and work_groups > cta_groups and chunks.length > 0 and not self.replays else 0
        )

    @property
    def tokens(self) -> Problem | Step:
        """Where the state pass finds k, v and a gate per channel."""
        return replay.open_chunks(self.step) if self.replays and self.step is not None else self.p

    def prepare(self, gate_inputs: gates.Inputs, scratch: Arrays, out: Array | None) -> Array | None:
        """Add the launch that comes before the forward state pass. Returns that pass's semaphores."""
        if self.replays and self.step is not None and out is not None:
            replay.append(self.plan, self.step, out, self.chunks.geometry, scratch)
            return None
        semaphores = self._new_semaphores() if self.cta_groups else None
        sorts = self.chunks.cu_seqlens is not None and not self.cta_groups
        prepare.prepare_state_passes(
            self.plan, self.chunks, self.p, gate_inputs, scratch, segment_tokens=self.segment_tokens, sorts=sorts,
            skips_decodes=self.step is not None and self.step.skips_decodes, semaphores=semaphores,
        )  # fmt: skip
        return semaphores

    def zeroed_semaphores(self, orders_sums: bool) -> Array | None:
        """Semaphores for a state pass after the first, or None if its CTAs never wait for each other."""
        if not (self.cta_groups or orders_sums):
            return None
        fill(self.plan, 0, semaphores := self._new_semaphores())
        return semaphores

    def state_pass(
        self,
        launch: Callable[[Size, Arguments, Form], None],
        first: Array | None,
        last: Array | None,
        semaphores: Array | None,
        backwards: bool,
    ) -> None:
        """From the states `first` to `last`. `launch` takes the blocks, a SCHEDULER_PARAMS and the form."""
        plan, p, chunks = self.plan, self.p, self.chunks
        first = first if first is None or first.dtype in NUMBER_DTYPES else plan.copy(first, torch.float32)
        if self.segment_tokens is not None:
            transitions = splitting.new_transitions(plan, chunks, self.segment_tokens, p.rule.is_delta)
            launch(
                self.segments * self.state_tiles * (1 + p.rule.is_delta),
                self.params(first=_states(first), transitions=transitions),
                "transitions",
            )
            first = splitting.scan_segments(
                plan, chunks, transitions, first, pool_arguments(plan, self.step), segment_tokens=self.segment_tokens,
                is_delta=p.rule.is_delta, backwards=backwards,
            )  # fmt: skip
        partial_states = plan.new("partial_states", (self._blocks, _PARTIAL_STATE_FLOATS)) if self.cta_groups else None
        states = {"first": _states(first), "last": _states(last), "first_by_segment": self.segment_tokens is not None}
        launch(
            self._blocks,
            self.params(**states, semaphores=semaphores, partial_states=partial_states),
            self._form(first, last),
        )

    def _form(self, *states: Array | None) -> Form:
        if self.replays:
            return "replay"
        if self.step is not None and self.step.pool.snapshot_counts is not None:
            return "snapshots"
        return "general" if self.cta_groups or not all(map(_is_plain, states)) else "plain"

    def params(self, **changes: Any) -> Arguments:
        """The values of SCHEDULER_PARAMS."""
        chunks, sizes, step = self.chunks, self.chunks.geometry, self.step
        pool: Arguments = {
            name: integers(self.plan, None if step is None else getattr(step.pool, name))
            for name, x in POOL.fields.items()
            if x is INTEGERS
        }
        pool["size"] = -1 if step is None else step.pool.state.shape[0]
        pool["snapshots"] = (
            0 if step is None or step.pool.snapshot_counts is None else step.pool.snapshot_counts.shape[1]
        )
        pool["only_snapshots"] = step is not None and step.exact and step.pool.snapshot_counts is not None
        return {
            "segment_table": self.segment_table,
            **dict.fromkeys(("semaphores", "partial_states", "transitions")),
            **dict.fromkeys(("first", "last"), _states(None)),
            "pool": pool,
            "first_by_segment": False,
            "segments": self.segments,
            "state_tiles": self.state_tiles,
            "cta_group_size": self.cta_group_size,
            "cta_groups": self.cta_groups,
            "tile_ids": chunks.tile_ids(sizes.chunk),
            "length": chunks.length,
            "heads": chunks.heads,
            "group": chunks.heads // self.p.q.shape[2],
            "slices": sizes.slices,
            "key_size": sizes.key_size,
            "value_size": sizes.value_size,
        } | changes

    @property
    def _blocks(self) -> Size:
        if self.replays:
            return self.segments * (self.state_tiles // self.cta_group_size)
        return self.cta_groups * self.cta_group_size or self.segments * self.state_tiles

    def _new_semaphores(self) -> Array:
        return self.plan.new("semaphores", (self._blocks * _SEMAPHORE_INTS,), torch.int32)


def _is_plain(x: Array | None) -> bool:
    return x is None or (x.dtype == torch.float32 and (*x.shape[2:], *x.stride()[2:]) == (128, 128, 128, 1))


def _states(x: Array | None) -> Arguments:
    strides = dict(zip(list(STATES.fields)[1:], (0, 0, 0, 0) if x is None else x.stride()))
    return {"numbers": {"data": x, "format": 0 if x is None else NUMBER_DTYPES.index(x.dtype)}, **strides}
