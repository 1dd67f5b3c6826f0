"""Linear attention's Hopper back end. Each direction is one walk, and the backward adds a kernel over all chunks."""

from typing import Any

import torch

from seqmix.chunked import course, finishing, stepping, work
from seqmix.chunked.course import Course
from seqmix.chunked.gates import gate_arguments
from seqmix.chunked.geometry import Chunks
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.ops.linear.hopper import config, kernels
from seqmix.ops.linear.hopper.config import CHUNK, KEYS, VALUES
from seqmix.ops.linear.hopper.config import slower as slower
from seqmix.runtime.hopper.launch import InRows, Kernel, for_tma, numbers
from seqmix.runtime.plans.plan import Plan, Saved
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.triton.launch import ceil_div


def unsupported(p: Problem | Step) -> str | None:
    if p.q.dtype != torch.bfloat16:
        return f"it needs bfloat16, got {p.q.dtype}"
    sizes = key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    if key_size > KEYS or key_size % 8 or value_size % 8:
        return f"it needs head sizes (K, V) that are multiples of 8, with K up to {KEYS}, got {sizes}"
    return "it has no decay per channel" if gate_kind(p).gate == "channel" else course.unsupported_step(p)


def cuda_kernels(p: Problem | Step) -> list[Kernel]:
    return kernels.family()[:2] if isinstance(p, Step) else kernels.family()


def saved_layout(p: Problem, for_backward: bool = True) -> Saved:
    chunks = Chunks.of(config.geometry(p), p)
    records = (chunks.tile_ids(CHUNK), work.WORK_INTS.value), torch.int32
    layout: Saved = {"factors": ((chunks.entries, 2, CHUNK), torch.float32), "work": records}
    if for_backward:
        layout["states"] = (chunks.entries, chunks.geometry.slices, VALUES, KEYS), p.v.dtype
    return layout | {"chunk_work": records} if for_backward and p.cu_seqlens is not None else layout


def forward(plan: Plan, p: Problem, out: Any, final: Any) -> None:
    _Walks(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)


def backward(plan: Plan, p: Problem, kept: list[Any], grads: list[Any]) -> dict[str, Any]:
    walks = _Walks(plan, p, for_backward=True)
    if not p.save:
        walks.forward(None, None)
    return walks.backward(for_tma(plan, grads[0]), grads[1] if p.return_state else None)


def step(plan: Plan, p: Step, out: Any) -> None:
    _Walks(plan, p.as_problem(), for_backward=False, step=p).forward(out, p.state)
    stepping.finish_prefill(plan, p, out, course.SNAPSHOT_TOKENS)


class _Walks:
    """Adds walks to a plan. It holds the arguments that they share. A prefill gives its `step`."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool, step: Step | None = None) -> None:
        self.plan, self.p, self.key_heads = plan, p, p.q.shape[2]
        self.chunks = chunks = Chunks.of(config.geometry(p), p)
        self.gates, self.scratch = gate_arguments(plan, p), plan.scratch(saved_layout(p, for_backward), p.save)
        self.q, self.k, self.v = (for_tma(plan, x) for x in (p.q, p.k, p.v))
        self.strands = chunks.heads * chunks.geometry.slices
        self.states = {"states": self.scratch.get("states"), "first_strand": 0, "strands": self.strands}
        tracks, segment = self.key_heads * ceil_div(self.strands // self.key_heads, 2), 0
        if not p.deterministic:
            sizes = chunks.sequences, chunks.batch * chunks.length, tracks
            segment = config.segment_length(plan.gpu.processors, *sizes, p.cu_seqlens is not None)
        team = course.team(tracks // self.key_heads)
        self.course = Course(plan, chunks, p, step, self.scratch["work"], segment=segment, tracks=tracks, team=team)

    def forward(self, out: Any, final: Any) -> None:
        counts = self.course.prepare(self.gates, self.scratch)
        own = {"values": self.v, "out": out, "kept": self.states, "first_key_head": 0}
        self._walk(self.course, self.p.initial_state, final, counts, False, own)

    def backward(self, d_out: Any, d_final: Any) -> dict[str, Any]:
        plan, p, chunks, processors = self.plan, self.p, self.chunks, self.plan.gpu.processors
        found: dict[str, Any] = {name: p.new_gradient(name) for name in p.differentiable}
        if p.initial_state is not None and p.initial_state.dtype == torch.float64:
            found["initial_state"] = plan.new("d_initial_state", p.state_shape)
        # A packed batch's pieces are listed for the forward's course.
        halves = self.course.listed is None and config.halves(
            processors, self.key_heads, chunks.batch * self.course.tracks
        )
        passes, tile_ids, members = 1 + halves, chunks.tile_ids(CHUNK), self.strands // self.key_heads
        key_heads, strands = self.key_heads // passes, self.strands // passes
        if not p.deterministic:
            members = config.members(processors, tile_ids * key_heads, members)
        own_course = self.course
        if halves:
            own_course = Course(
                plan, chunks, p, None, None, segment=0, tracks=own_course.tracks // 2, team=own_course.team
            )

        sums = finishing.new_sums(plan, chunks, p, parts=chunks.geometry.slices)
        shares = finishing.new_shares(plan, found, self.strands // members, p.v.dtype)
        d_states, bundles = plan.new("d_states", (tile_ids, strands, VALUES, KEYS), p.v.dtype), strands // members
        inputs = {name: InRows(x, CHUNK) for name, x in {"q": self.q, "k": self.k, "v": self.v, "d_out": d_out}.items()}
        blocks = sym_min(tile_ids * bundles, processors)
        for number in range(passes):
            kept = {"states": d_states, "first_strand": number * strands, "strands": strands}
            own = {"values": d_out, "out": found["v"], "kept": kept, "first_key_head": number * key_heads}
            self._walk(own_course, d_final, found.get("initial_state"), own_course.zeroed_counts(False), True, own)
            plan.launch(
                kernels.gradients(), blocks, **inputs, course=own_course.value(work=self.scratch.get("chunk_work")),
                states=self.states, d_states=kept, gates=self.scratch["factors"], d_q=shares["q"], d_k=shares["k"],
                token_sums=sums["token_sums"], skip_sums=sums["skip_sums"], first_bundle=number * bundles,
                bundles=bundles, members=members, blocks=blocks, scale=p.query_scale,
            )  # fmt: skip
        if shares["q"] is not found["q"]:
            finishing.finish_keys(plan, chunks, {"q": self.q, "k": self.k}, shares, found, normalize=False)
        finishing.finish_gates(plan, chunks, p, self.gates, sums, found)
        return found

    def _walk(self, way: Course, first: Any, last: Any, counts: Any, backwards: bool, own: dict[str, Any]) -> None:
        plan, p = self.plan, self.p
        skip = {"skip": numbers(plan, p.D), "skip_by_channel": p.D is not None and p.D.dim() == 2}

        def launch(blocks: Any, value: dict[str, Any], form: course.Form) -> None:
            plan.launch(
                kernels.walk(backwards, form), blocks, q=self.q, k=self.k, course=value,
                gates=self.scratch["factors"], scale=p.query_scale, **skip, **own,
            )  # fmt: skip

        way.walk(launch, first, last, counts, backwards)
