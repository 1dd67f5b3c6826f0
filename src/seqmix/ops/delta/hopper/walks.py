"""Walking through sequences on Hopper, whole or in segments, for any gate."""

from typing import Any

import torch

from seqmix.chunked import course, work
from seqmix.chunked.course import Course
from seqmix.chunked.gates import gate_arguments
from seqmix.chunked.geometry import Chunks
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.ops.delta.hopper import config
from seqmix.ops.delta.hopper.kernels import FACTORS_PER_TOKEN, FORMULAS, kernel
from seqmix.runtime.hopper.launch import for_tma
from seqmix.runtime.plans.plan import Plan, Saved


def scratch_layout(p: Problem, for_backward: bool) -> Saved:
    chunks, dtype, by_channel = Chunks.of(config.geometry(p), p), p.v.dtype, gate_kind(p).gate == "channel"
    sizes, entries, records = chunks.geometry, chunks.entries, (chunks.tile_ids(config.CHUNK), work.WORK_INTS.value)
    layout: Saved = {"factors": ((entries, FACTORS_PER_TOKEN, sizes.chunk), torch.float32)}
    if for_backward:
        layout["inverses"] = (entries, sizes.chunk, sizes.chunk), torch.float16
        layout["states"] = (entries, sizes.slices, sizes.values, sizes.keys), dtype
        if by_channel:
            layout["errors"] = (entries, sizes.values, sizes.chunk), dtype
    layout["work"] = records, torch.int32  # there are no more pieces than chunk ids
    if by_channel and for_backward and chunks.cu_seqlens is not None:
        layout["chunk_work"] = records, torch.int32
    if by_channel and p.A_log is not None:
        layout["parameters"] = (chunks.heads, sizes.keys + work.FORMULA_TAIL.value), torch.float32
    if for_backward and dtype == torch.float16:
        layout["units"] = (entries, sizes.slices, work.UNIT_FLOATS.value), torch.float32
    return layout


class Walks:
    """Adds walks to a plan. It holds the arguments that they share. A prefill gives its `step`."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool, step: Step | None = None) -> None:
        self.plan, self.p, self.by_channel = plan, p, gate_kind(p).gate == "channel"
        self.chunks = chunks = Chunks.of(config.geometry(p), p)
        self.gates, self.scratch = gate_arguments(plan, p), plan.scratch(scratch_layout(p, for_backward), p.save)
        tracks, packed, segment = chunks.heads * chunks.geometry.slices, p.cu_seqlens is not None, 0
        if not p.deterministic:
            sizes = chunks.sequences, chunks.batch * chunks.length, tracks
            segment = config.segment_length(plan.gpu.processors, *sizes, packed, gate_kind(p).gate)
        team = course.team(tracks // p.q.shape[2])
        self.course = Course(plan, chunks, p, step, self.scratch["work"], segment=segment, tracks=tracks, team=team)
        self.inputs = {"q": for_tma(plan, p.q), "k": for_tma(plan, p.k)}
        if self.by_channel:  # TMA moves float32 gates as pairs of 16-bit elements
            gates = self.gates["log_decay"]
            self.gate_dtype = torch.bfloat16 if gates.dtype == torch.bfloat16 else torch.float32
            gates = for_tma(plan, gates) if gates.dtype == self.gate_dtype else plan.copy(gates, self.gate_dtype)
            self.inputs["gates"] = gates.view(torch.bfloat16)

    def forward(self, out: Any, final: Any) -> None:
        counts = self.course.prepare(self.gates, self.scratch)
        self.walk("forward", self.p.initial_state, final, counts, v=for_tma(self.plan, self.p.v), out=out)

    def walk(self, direction: str, first: Any, last: Any, counts: Any, **own: Any) -> None:
        """From the states `first` to `last`. The rest are the kernel's own arguments."""
        job = f"{'channel' if self.by_channel else 'head'}_{direction}"

        def launch(blocks: Any, value: dict[str, Any], form: course.Form) -> None:
            self.plan.launch(kernel(job, self.p.v.dtype, form), blocks, **self.shared(value), **own)

        self.course.walk(launch, first, last, counts, direction == "backward")

    def shared(self, value: dict[str, Any]) -> dict[str, Any]:
        """The arguments that all kernels of this kind of gate have, with the course's `value`."""
        p, scratch = self.p, self.scratch
        walk = {
            "course": value,
            **{name: scratch.get(name) for name in ("factors", "inverses", "states", "units")},
            "normalize": p.normalize_qk,
            "scale": p.query_scale,
        }
        if not self.by_channel:
            return self.inputs | {"walk": walk}
        common = {
            "errors": scratch.get("errors"),
            "parameters": scratch.get("parameters"),
            "walk": walk,
            "formula": FORMULAS.index(gate_kind(p).formula),
            "wide_gates": self.gate_dtype == torch.float32,
            "lower_bound": 0.0 if p.lower_bound is None else p.lower_bound,
        }
        return self.inputs | {"common": common}
