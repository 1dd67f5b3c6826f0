"""Walking through sequences on Hopper, whole or in segments, for any gate."""

from typing import Any

import torch

from seqmix.chunked import splitting, work
from seqmix.chunked.gates import gate_arguments, gate_kind
from seqmix.chunked.geometry import Chunks
from seqmix.ops.delta.hopper import config
from seqmix.ops.delta.hopper.kernels import kernel
from seqmix.ops.delta.problem import Problem
from seqmix.runtime.hopper.launch import for_tma
from seqmix.runtime.plans.plan import Plan


class Walks:
    """Adds walks to a plan. It holds the arguments that they share."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool) -> None:
        self.plan, self.p, self.by_channel = plan, p, gate_kind(p).gate == "channel"
        self.chunks = chunks = Chunks.of(plan, config.GEOMETRY, p.v, p.cu_seqlens)
        self.gates, self.group = gate_arguments(plan, p), p.v.shape[2] // p.q.shape[2]
        self.scratch = plan.scratch(work.scratch_layout(chunks, p, for_backward), p.save)
        sizes, packed = (chunks.sequences, chunks.batch * chunks.length, chunks.heads), p.cu_seqlens is not None
        segment = (
            0 if p.deterministic else config.segment_length(plan.gpu.processors, *sizes, packed, gate_kind(p).gate)
        )
        self.segment = segment or None
        self.inputs = {"q": for_tma(plan, p.q), "k": for_tma(plan, p.k)}
        if self.by_channel:  # TMA moves float32 gates as pairs of 16-bit elements
            gates = self.gates["log_decay"]
            self.gate_dtype = torch.bfloat16 if gates.dtype == torch.bfloat16 else torch.float32
            gates = for_tma(plan, gates) if gates.dtype == self.gate_dtype else plan.copy(gates, self.gate_dtype)
            self.inputs["gates"] = gates.view(torch.bfloat16)

    def forward(self, out: Any, final: Any) -> None:
        plan, p = self.plan, self.p
        work.prepare_walks(plan, self.chunks, p, self.gates, self.scratch, self.segment, out)
        self.walk("forward", p.initial_state, final, v=for_tma(plan, p.v), out=out)

    def walk(self, direction: str, first: Any, last: Any, **own: Any) -> None:
        """From the state `first` to `last`. The rest are the kernel's own arguments."""
        plan, chunks, dtype = self.plan, self.chunks, self.p.v.dtype
        job, blocks = (
            f"{'channel' if self.by_channel else 'head'}_{direction}",
            work.piece_count(chunks, self.segment) * chunks.heads,
        )
        first = plan.dense(first, torch.float32)
        listed = None if self.segment is None and chunks.cu_seqlens is None else self.scratch["work"]
        if self.segment is not None:
            maps = splitting.new_maps(plan, chunks, self.segment)
            plan.launch(kernel(job, dtype, True), 2 * blocks, **self.shared(listed, first, maps), **own)
            first = splitting.stitch(plan, chunks, maps, first, self.segment, direction == "backward")
        plan.launch(kernel(job, dtype, False), blocks, **self.shared(listed, first, last), **own)

    def shared(self, listed: Any, first: Any, last: Any) -> dict[str, Any]:
        """The arguments that all kernels of this kind of gate have."""
        p, scratch = self.p, self.scratch
        walk = {
            "work": listed,
            **{name: scratch.get(name) for name in ("factors", "inverses", "states", "units")},
            "first": first,
            "last": last,
            "length": self.chunks.length,
            "heads": self.chunks.heads,
            "group": self.group,
            "normalize": p.normalize_qk,
            "scale": p.query_scale,
        }
        if not self.by_channel:
            return self.inputs | {"walk": walk}
        common = {
            "errors": scratch.get("errors"),
            "parameters": scratch.get("parameters"),
            "walk": walk,
            "formula": work.FORMULAS.index(gate_kind(p).formula),
            "wide_gates": self.gate_dtype == torch.float32,
            "lower_bound": 0.0 if p.lower_bound is None else p.lower_bound,
        }
        return self.inputs | {"common": common}
