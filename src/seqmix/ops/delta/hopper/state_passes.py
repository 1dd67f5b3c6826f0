"""The delta rule's state passes on Hopper, over whole sequences or segments, for any gate."""

from typing import Any

import torch

from seqmix.chunked.geometry import Chunks
from seqmix.chunked.hopper import prepare, scheduler
from seqmix.chunked.hopper.scheduler import Scheduler
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.chunked.shared_triton.gates import inputs_of
from seqmix.ops.delta.hopper import config
from seqmix.ops.delta.hopper.kernels import FACTORS_PER_TOKEN, PREPARED_CHUNK_BYTES, kernel
from seqmix.runtime.hopper.launch import for_tma
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.plans.symbols import Size


def scratch_layout(p: Problem, for_backward: bool) -> Saved:
    chunks, dtype, by_channel = Chunks.of(config.geometry(p), p), p.v.dtype, gate_kind(p.rule).gate == "channel"
    sizes, entries, records = (
        chunks.geometry,
        chunks.entries,
        (chunks.tile_ids(config.CHUNK), prepare.SEGMENT_INTS.value),
    )
    layout: Saved = {"factors": ((entries, FACTORS_PER_TOKEN, sizes.chunk), torch.float32)}
    if for_backward:
        layout["inverses"] = (entries, sizes.chunk, sizes.chunk), torch.float16
        layout["states"] = (entries, sizes.slices, sizes.values, sizes.keys), dtype
        if by_channel:
            layout["v_new"] = (entries, sizes.values, sizes.chunk), dtype
    layout["segment_table"] = records, torch.int32  # there are no more segments than chunk ids
    if by_channel and for_backward and chunks.cu_seqlens is not None:
        layout["chunk_table"] = records, torch.int32
    if by_channel and p.rule.gate.A_log is not None:
        layout["parameters"] = (chunks.heads, sizes.keys + prepare.FORMULA_TAIL.value), torch.float32
    if for_backward and dtype == torch.float16:
        layout["operand_scales"] = (entries, sizes.slices, prepare.OPERAND_SCALES.value), torch.float32
    return layout


class StatePasses:
    """Adds state passes to a plan. It holds the arguments that they share. A prefill gives its `step`."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool, step: Step | None = None) -> None:
        self.plan, self.p, self.by_channel = plan, p, gate_kind(p.rule).gate == "channel"
        self.chunks = chunks = Chunks.of(config.geometry(p), p)
        self.gates, self.scratch = inputs_of(plan, p), plan.scratch(scratch_layout(p, for_backward), p.save)
        state_tiles, packed, segment_tokens = chunks.heads * chunks.geometry.slices, p.cu_seqlens is not None, 0
        if not p.deterministic:
            sizes = chunks.sequences, chunks.batch * chunks.length, state_tiles
            segment_tokens = config.segment_length(plan.gpu.processors, *sizes, packed, gate_kind(p.rule).gate)
        cta_group_size = scheduler.choose_cta_group_size(state_tiles // p.q.shape[2])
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
        tokens = self.scheduler.tokens
        self.inputs, self.v = {"q": for_tma(plan, p.q), "k": for_tma(plan, tokens.k)}, for_tma(plan, tokens.v)
        if self.by_channel:  # TMA moves float32 gates as pairs of 16-bit elements
            gates: Any = tokens.rule.gate.log_decay if self.scheduler.replays else self.gates.gate.log_decay
            self.gate_dtype = torch.bfloat16 if gates.dtype == torch.bfloat16 else torch.float32
            gates = for_tma(plan, gates) if gates.dtype == self.gate_dtype else plan.copy(gates, self.gate_dtype)
            self.inputs["gates"] = gates.view(torch.bfloat16)

    def forward(self, out: Array | None, final: Array | None) -> None:
        prepares = self._pays_to_prepare()
        if prepares and self.p.cu_seqlens is not None:
            table = self.plan.new("chunk_table", self.scratch["segment_table"].shape, torch.int32)
            self.scratch.setdefault("chunk_table", table)
        semaphores = self.scheduler.prepare(self.gates, self.scratch, out)
        own: Arguments
        if self.by_channel and prepares:
            name, own = "channel_prepared", {"prepared": self._prepare_by_channel()}
        elif self.by_channel:
            name, own = "channel_forward", {}
        else:
            name, own = "head_forward", {"scores": self._prepare_by_head() if prepares else None}
        self.state_pass(name, self.p.initial_state, final, semaphores, v=self.v, out=out, **own)

    def _pays_to_prepare(self) -> bool:
        """Whether the chunks are prepared once, side by side, ahead of the transitions and the state pass."""
        p = self.p
        # Among several packed sequences, few may be long enough to be split.
        if self.scheduler.segment_tokens is None or (p.cu_seqlens is not None and self.chunks.sequences > 1):
            return False
        if p.v.dtype != torch.bfloat16:
            return False
        if self.by_channel:
            return self.chunks.entries * PREPARED_CHUNK_BYTES <= config.MOST_PREPARED_BYTES
        return p.v.shape[2] >= config.PREPARED_GROUP * p.q.shape[2]

    def _prepare_by_head(self) -> Array:
        """Returns P."""
        plan, shape = self.plan, (self.chunks.entries, config.CHUNK, config.CHUNK)
        self.scratch.setdefault("inverses", plan.new("inverses", shape, torch.float16))
        scores, blocks = (
            plan.new("scores", shape, self.p.v.dtype),
            self.chunks.tile_ids(config.CHUNK) * self.p.q.shape[2],
        )
        shared = self.shared(self.scheduler.params(segment_table=self.scratch.get("chunk_table")))
        plan.launch(kernel("head_prepare", self.p.v.dtype, "plain"), blocks, **shared, scores=scores)
        return scores

    def _prepare_by_channel(self) -> Array:
        plan, chunks, heads = self.plan, self.chunks.tile_ids(config.CHUNK), self.chunks.heads
        prepared = plan.new("prepared", (self.chunks.entries, PREPARED_CHUNK_BYTES), torch.uint8)
        in_turn = scheduler.tiles_per_cta(plan.gpu.processors, chunks, heads)
        params = self.scheduler.params(segment_table=self.scratch.get("chunk_table"), cta_group_size=in_turn)
        compiled = kernel("channel_prepare", self.p.v.dtype, "plain", gate_kind(self.p.rule).formula)
        plan.launch(compiled, chunks * (heads // in_turn), **self.shared(params), v=None, prepared=prepared)
        return prepared

    def state_pass(
        self, name: str, first: Array | None, last: Array | None, semaphores: Array | None, **own: Any
    ) -> None:
        """The kernel `name`, from the states `first` to `last`. The rest are its own arguments."""

        def launch(blocks: Size, value: Arguments, form: scheduler.Form) -> None:
            compiled = kernel(name, self.p.v.dtype, form, prepared=own.get("scores") is not None)
            inputs = {} if "prepared" in own else self.inputs
            self.plan.launch(compiled, blocks, **inputs, **self._pass_arguments(value), **own)

        self.scheduler.state_pass(launch, first, last, semaphores, name.endswith("backward"))

    def shared(self, value: Arguments) -> Arguments:
        """The arguments of the kernels that read q and k, with the scheduler's `value`."""
        return self.inputs | self._pass_arguments(value)

    def _pass_arguments(self, value: Arguments) -> Arguments:
        p, scratch = self.p, self.scratch
        state_pass = {
            "params": value,
            **{name: scratch.get(name) for name in ("factors", "inverses", "states", "operand_scales")},
            "normalize": p.rule.normalize_qk,
            "scale": p.query_scale,
        }
        if not self.by_channel:
            return {"state_pass": state_pass}
        common = {
            "v_new": scratch.get("v_new"),
            "parameters": scratch.get("parameters"),
            "state_pass": state_pass,
            "gate": p.rule.gate.cuda_arguments(self.gate_dtype),
        }
        return {"common": common}
