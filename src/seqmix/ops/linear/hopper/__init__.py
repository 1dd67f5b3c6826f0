"""Linear attention's Hopper back end.

Each direction is one state pass, and the backward adds a kernel over all chunks.
"""

from collections.abc import Sequence

import torch

from seqmix.chunked.geometry import Chunks
from seqmix.chunked.hopper import prepare, scheduler
from seqmix.chunked.hopper.scheduler import Scheduler
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.chunked.shared_triton import finishing
from seqmix.chunked.shared_triton.gates import inputs_of
from seqmix.ops.linear.hopper import config, kernels
from seqmix.ops.linear.hopper.config import CHUNK, KEYS, VALUES
from seqmix.ops.linear.hopper.config import slower as slower
from seqmix.runtime.hopper.launch import InRows, for_tma, numbers
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.plans.symbols import Size, sym_min
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import ceil_div


def unsupported(p: Problem | Step) -> str | None:
    if p.q.dtype != torch.bfloat16:
        return f"it needs bfloat16, got {p.q.dtype}"
    sizes = key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    if key_size % 8 or value_size % 8:
        return f"it needs head sizes (K, V) that are multiples of 8, got {sizes}"
    return "it has no decay per channel" if gate_kind(p.rule).gate == "channel" else scheduler.unsupported_step(p)


def saved_layout(p: Problem, for_backward: bool = True) -> Saved:
    chunks = Chunks.of(config.geometry(p), p)
    records = (chunks.tile_ids(CHUNK), prepare.SEGMENT_INTS.value), torch.int32
    layout: Saved = {"factors": ((chunks.entries, 2, CHUNK), torch.float32), "segment_table": records}
    if for_backward:
        layout["states"] = (chunks.entries, chunks.geometry.slices, VALUES, chunks.geometry.keys), p.v.dtype
    return layout | {"chunk_table": records} if for_backward and p.cu_seqlens is not None else layout


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    _StatePasses(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    passes = _StatePasses(plan, p, for_backward=True)
    if not p.save:
        passes.forward(None, None)
    return passes.backward(for_tma(plan, grads[0]), grads[1] if p.return_state else None)


def step(plan: Plan, p: Step, out: Array) -> None:
    scheduler.step(plan, p, out, _prefill)


def _prefill(plan: Plan, p: Step, out: Array | None) -> None:
    _StatePasses(plan, p.as_problem(), for_backward=False, step=p).forward(out, p.pool.state)


class _StatePasses:
    """Adds state passes to a plan. It holds the arguments that they share. A prefill gives its `step`."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool, step: Step | None = None) -> None:
        self.plan, self.p, self.key_heads = plan, p, p.q.shape[2]
        self.chunks = chunks = Chunks.of(config.geometry(p), p)
        self.gates, self.scratch = inputs_of(plan, p), plan.scratch(saved_layout(p, for_backward), p.save)
        self.v_slices, self.key_slices = chunks.heads * chunks.geometry.slices, chunks.geometry.keys // KEYS
        self.states = {"states": self.scratch.get("states"), "first_v_slice": 0, "v_slices": self.v_slices}
        state_tiles, segment_tokens = self.key_heads * ceil_div(self.key_slices * self.v_slices // self.key_heads, 2), 0
        if not p.deterministic:
            sizes = chunks.sequences, chunks.batch * chunks.length, state_tiles
            segment_tokens = config.segment_length(plan.gpu.processors, *sizes, p.cu_seqlens is not None)
        cta_group_size = scheduler.choose_cta_group_size(state_tiles // self.key_heads)
        self.scheduler = Scheduler(
            plan,
            chunks,
            p,
            step,
            self.scratch["segment_table"],
            segment_tokens=segment_tokens,
            state_tiles=state_tiles,
            cta_group_size=cta_group_size,
        )
        self.q, self.k, self.v = (for_tma(plan, x) for x in (p.q, self.scheduler.tokens.k, self.scheduler.tokens.v))

    def forward(self, out: Array | None, final: Array | None) -> None:
        semaphores = self.scheduler.prepare(self.gates, self.scratch, out)
        own = {"values": self.v, "out": out, "kept": self.states, "first_key_head": 0}
        self._state_pass(self.scheduler, self.p.initial_state, final, semaphores, False, own)

    def backward(self, d_out: Array, d_final: Array | None) -> Arguments:
        plan, p, chunks, processors = self.plan, self.p, self.chunks, self.plan.gpu.processors
        found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
        if p.initial_state is not None and p.initial_state.dtype == torch.float64:
            found["initial_state"] = plan.new("d_initial_state", p.state_shape)
        # A packed batch's segments are listed for the forward's scheduler.
        halves = self.scheduler.segment_table is None and config.halves(
            processors, self.key_heads, chunks.batch * self.scheduler.state_tiles
        )
        rounds, tile_ids, members = 1 + halves, chunks.tile_ids(CHUNK), self.v_slices // self.key_heads
        key_heads, v_slices = self.key_heads // rounds, self.v_slices // rounds
        if not p.deterministic:
            members = config.members(processors, tile_ids * key_heads, members)
        own_scheduler = self.scheduler
        if halves:
            own_scheduler = Scheduler(
                plan,
                chunks,
                p,
                None,
                None,
                segment_tokens=0,
                state_tiles=own_scheduler.state_tiles // 2,
                cta_group_size=own_scheduler.cta_group_size,
            )

        sums = finishing.new_sums(plan, chunks, p, parts=chunks.geometry.slices * self.key_slices)
        shares = finishing.new_shares(plan, found, self.v_slices // members, p.v.dtype)
        d_states = plan.new("d_states", (tile_ids, v_slices, VALUES, chunks.geometry.keys), p.v.dtype)
        work_groups = v_slices // members
        inputs = {name: InRows(x, CHUNK) for name, x in {"q": self.q, "k": self.k, "v": self.v, "d_out": d_out}.items()}
        blocks = sym_min(tile_ids * work_groups, processors)
        for number in range(rounds):
            kept = {"states": d_states, "first_v_slice": number * v_slices, "v_slices": v_slices}
            own = {"values": d_out, "out": found["v"], "kept": kept, "first_key_head": number * key_heads}
            self._state_pass(
                own_scheduler, d_final, found.get("initial_state"), own_scheduler.zeroed_semaphores(False), True, own
            )
            for key_slice in range(self.key_slices):
                plan.launch(
                    kernels.gradients(self.key_slices), blocks, **inputs,
                    params=own_scheduler.params(segment_table=self.scratch.get("chunk_table")), states=self.states,
                    d_states=kept, gates=self.scratch["factors"], d_q=shares["q"], d_k=shares["k"],
                    token_sums=sums["token_sums"], skip_sums=None if key_slice else sums["skip_sums"],
                    key_slice=key_slice, first_work_group=number * work_groups, work_groups=work_groups,
                    members=members, blocks=blocks, scale=p.query_scale,
                )  # fmt: skip
        if shares["q"] is not found["q"]:
            finishing.finish_keys(plan, chunks, {"q": self.q, "k": self.k}, shares, found, normalize=False)
        finishing.finish_gates(plan, chunks, p, self.gates, sums, found)
        return found

    def _state_pass(
        self,
        way: Scheduler,
        first: Array | None,
        last: Array | None,
        semaphores: Array | None,
        backwards: bool,
        own: Arguments,
    ) -> None:
        plan, p = self.plan, self.p
        skip = {"skip": numbers(plan, p.rule.D), "skip_by_channel": p.rule.D is not None and p.rule.D.dim() == 2}

        def launch(blocks: Size, value: Arguments, form: scheduler.Form) -> None:
            plan.launch(
                kernels.state_pass(backwards, form, self.key_slices), blocks, q=self.q, k=self.k, params=value,
                gates=self.scratch["factors"], scale=p.query_scale, **skip, **own,
            )  # fmt: skip

        way.state_pass(launch, first, last, semaphores, backwards)
