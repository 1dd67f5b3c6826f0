"""Launching a Hopper walk so that it fills the GPU. include/course.cuh describes pieces, tracks and teams."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from seqmix.chunked import splitting, work
from seqmix.chunked.geometry import Chunks
from seqmix.chunked.problem import Problem, Step
from seqmix.runtime.hopper.launch import INTEGERS, NUMBER_DTYPES, NUMBERS, integers
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div
from seqmix.runtime.triton.slots import pool_arguments

# What a walk is compiled for. A plain one takes whole walks and one layout of states, and is spared the code for the
# rest. "maps" finds a piece's affine map instead of its results.
Form = Literal["plain", "general", "snapshots", "maps"]
USUAL_FORMS: tuple[Form, ...] = "plain", "maps"  # the others are compiled at first need

INCLUDE = Path(__file__).parent / "include"
SNAPSHOT_TOKENS = 64  # a walk stores snapshots at multiples of this
_COUNT_INTS, _RELAY_FLOATS = 4, 2 * 64 * 128  # for each block
# `scripts/fit recurrence-shares` fits these on an H100. A dense batch's walks are shared out if whole ones would keep
# the GPU less busy than this. A packed batch's are if each team has at most so many: more balance well enough.
_BUSY, _MOST_PACKED_WALKS = 0.92, 3
# The delta rule's teams sum dq and dk in 16 bits, where each member adds a rounding.
_LARGEST_TEAM = 4
# A packed batch's lengths are not known on the host, so only a sequence that is so much longer than a processor's share
# of the work is cut, into segments of at least so many tokens, and only among so many walks for each processor.
_PACKED_EXCESS, _PACKED_LEAST_TOKENS, _PACKED_MOST_WALKS = 1.25, 512, 8

STATES = Struct("States", numbers=NUMBERS, slot_stride="i64", head_stride="i64", key_stride="i64", value_stride="i64")
POOL = Struct(
    "Pool",
    **dict.fromkeys(("slots", "initial_slots", "snapshot_counts", "snapshot_slots"), INTEGERS),
    size="int",  # -1 outside a step
    snapshots="int",  # of each sequence
)
COURSE = Struct(
    "Course",
    work="const Work*",  # null if the pieces are the whole sequences of a dense batch
    counts="Counts*",  # for each block. Null if none waits for another.
    relay="Relay*",  # [block][warpgroup]
    maps="float*",
    first=STATES,
    last=STATES,
    pool=POOL,
    first_by_piece="int",  # and else by slot
    pieces="int",
    tracks="int",
    team="int",
    teams="int",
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
    sizes = {"CHUNK": chunk, "WORK_BYTES": 4 * work.WORK_INTS.value}
    sizes["SNAPSHOT_TOKENS"] = SNAPSHOT_TOKENS if form == "snapshots" else 1
    return sizes | {"MAPS": form == "maps", "PLAIN": form == "plain"}


def unsupported_step(p: Problem | Step) -> str | None:
    if isinstance(p, Problem):
        return None
    if p.token_slots is not None:
        return "it has no token_slots"
    return None if p.state.dtype in NUMBER_DTYPES else f"it needs a state of at most 32 bits, got {p.state.dtype}"


def slower_step(p: Step) -> str | None:
    return None if is_prefill(p) else "Triton is faster on so few tokens"


def team(tracks_per_key_head: int) -> int:
    return max(n for n in range(1, _LARGEST_TEAM + 1) if tracks_per_key_head % n == 0)


def packed_segment(processors: int, count: int, tokens: int, tracks: int, chunk: int) -> int:
    """The tokens per segment for several packed sequences, or 0."""
    share = int(_PACKED_EXCESS * tokens * tracks) // processors
    segment = ceil_div(max(share, _PACKED_LEAST_TOKENS), chunk) * chunk
    return segment if count * tracks <= _PACKED_MOST_WALKS * processors and tokens >= 2 * segment - chunk else 0


class Course:
    """Adds the walks of one call to a plan. `listed` is where `prepare_walks` lists the pieces.

    A team takes tracks that read the same q and k, which the L2 cache then fetches once.
    """

    def __init__(
        self, plan: Plan, chunks: Chunks, p: Problem, step: Step | None, listed: Any, *, segment: int, tracks: int,
        team: int,
    ) -> None:  # fmt: skip
        self.plan, self.chunks, self.p, self.step = plan, chunks, p, step
        self.segment, self.tracks, self.team = segment or None, tracks, team
        self.listed = None if self.segment is None and chunks.cu_seqlens is None else listed
        self.pieces, teams = chunks.pieces(self.segment), max(plan.gpu.processors // team, 1)
        bundles = self.pieces * (tracks // team)
        if chunks.cu_seqlens is None:
            uneven = bundles < _BUSY * (ceil_div(bundles, teams) * teams)
        else:
            uneven = bundles <= _MOST_PACKED_WALKS * teams
        self.teams = teams if uneven and bundles > teams and chunks.length > 0 else 0

    def prepare(self, arguments: dict[str, Any], scratch: dict[str, Any]) -> Any:
        """Returns the counts for the forward walk."""
        counts, sorts = (
            self._new_counts() if self.teams else None,
            self.chunks.cu_seqlens is not None and not self.teams,
        )
        work.prepare_walks(
            self.plan, self.chunks, self.p, arguments, scratch, segment=self.segment, sorts=sorts, counts=counts,
        )  # fmt: skip
        return counts

    def zeroed_counts(self, takes_turns: bool) -> Any:
        """For a later walk."""
        if not (self.teams or takes_turns):
            return None
        fill(self.plan, 0, counts := self._new_counts())
        return counts

    def walk(
        self, launch: Callable[[Any, dict[str, Any], Form], None], first: Any, last: Any, counts: Any, backwards: bool
    ) -> None:
        """From the states `first` to `last`. `launch` takes the blocks, a COURSE and the form."""
        plan, p, chunks = self.plan, self.p, self.chunks
        first = first if first is None or first.dtype in NUMBER_DTYPES else plan.copy(first, torch.float32)
        if self.segment is not None:
            maps = splitting.new_maps(plan, chunks, self.segment, p.corrects)
            launch(self.pieces * self.tracks * (1 + p.corrects), self.value(first=_states(first), maps=maps), "maps")
            first = splitting.stitch(
                plan, chunks, maps, first, pool_arguments(plan, self.step), segment=self.segment, corrects=p.corrects,
                backwards=backwards,
            )  # fmt: skip
        relay = plan.new("relay", (self._blocks, _RELAY_FLOATS)) if self.teams else None
        states = {"first": _states(first), "last": _states(last), "first_by_piece": self.segment is not None}
        launch(self._blocks, self.value(**states, counts=counts, relay=relay), self._form(first, last))

    def _form(self, *states: Any) -> Form:
        if self.step is not None and self.step.snapshot_counts is not None:
            return "snapshots"
        return "general" if self.teams or not all(map(_is_plain, states)) else "plain"

    def value(self, **changes: Any) -> dict[str, Any]:
        """Of COURSE."""
        chunks, sizes, step = self.chunks, self.chunks.geometry, self.step
        pool: dict[str, Any] = {
            name: integers(self.plan, step and getattr(step, name)) for name, x in POOL.fields.items() if x is INTEGERS
        }
        pool["size"] = -1 if step is None else step.state.shape[0]
        pool["snapshots"] = 0 if step is None or step.snapshot_counts is None else step.snapshot_counts.shape[1]
        return {
            "work": self.listed,
            **dict.fromkeys(("counts", "relay", "maps")),
            **dict.fromkeys(("first", "last"), _states(None)),
            "pool": pool,
            "first_by_piece": False,
            "pieces": self.pieces,
            "tracks": self.tracks,
            "team": self.team,
            "teams": self.teams,
            "tile_ids": chunks.tile_ids(sizes.chunk),
            "length": chunks.length,
            "heads": chunks.heads,
            "group": chunks.heads // self.p.q.shape[2],
            "slices": sizes.slices,
            "key_size": sizes.key_size,
            "value_size": sizes.value_size,
        } | changes

    @property
    def _blocks(self) -> Any:
        return self.teams * self.team or self.pieces * self.tracks

    def _new_counts(self) -> Any:
        return self.plan.new("counts", (self._blocks * _COUNT_INTS,), torch.int32)


def _is_plain(x: Any) -> bool:
    return x is None or (x.dtype == torch.float32 and (*x.shape[2:], *x.stride()[2:]) == (128, 128, 128, 1))


def _states(x: Any) -> dict[str, Any]:
    strides = dict(zip(list(STATES.fields)[1:], (0, 0, 0, 0) if x is None else x.stride()))
    return {"numbers": {"data": x, "format": 0 if x is None else NUMBER_DTYPES.index(x.dtype)}, **strides}
