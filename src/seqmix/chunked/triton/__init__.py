"""The Triton back end: `prepare` and `state_pass`, then `backward_state_pass`, `gradients` and `finishing`."""

from collections.abc import Sequence

import torch

from seqmix.chunked.geometry import Chunks
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.chunked.shared_triton import decoding, deferred, finishing, splitting
from seqmix.chunked.shared_triton.gates import inputs_of, skip_argument
from seqmix.chunked.triton import config, scratch
from seqmix.chunked.triton.gradients import key_gradients, pair_gradients
from seqmix.chunked.triton.prepare import prepare
from seqmix.chunked.triton.state_passes import backward_state_pass, forward_state_pass
from seqmix.runtime import hardware
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.launch import Kernel, ceil_div, unsupported_dtype
from seqmix.runtime.triton.rows import aligned
from seqmix.runtime.triton.slots import pool_arguments, snapshot_arguments


def unsupported(p: Problem | Step) -> str | None:
    return "its rounding depends on later tokens" if p.exact else unsupported_dtype(p.q)


def saved_layout(p: Problem, for_backward: bool = True) -> Saved:
    """As `scratch` describes it."""
    cfg, dtype = _configs(p).state_pass, config.operand_dtype(p.v.dtype)
    entries = Chunks.of(cfg, p).entries
    layout: Saved = {"squares": ((entries, 1 + p.rule.is_delta, cfg.chunk, cfg.chunk), dtype)}
    if for_backward:
        layout["states"] = (entries, cfg.values, cfg.keys), dtype
    if for_backward and p.rule.is_delta:
        layout["v_new"] = (entries, cfg.values, cfg.chunk), dtype
    if cfg.gate == "channel":
        layout["operands"] = (entries, 2 + p.rule.is_delta, cfg.chunk, cfg.keys), dtype
    return layout | {"columns": ((entries, scratch.DECAY.value * cfg.chunk + cfg.keys), torch.float32)}


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    _Passes(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    passes = _Passes(plan, p, for_backward=True)
    if not p.save:
        passes.forward(None, None)
    return passes.gradients(aligned(plan, grads[0]), grads[1] if p.return_state else None)


def step(plan: Plan, p: Step, out: Array) -> None:
    if p.deferral.pending is not None:
        return deferred.step(plan, p, out, step)
    if not is_prefill(p):
        return decoding.step(plan, p, out)
    passes = _Passes(plan, p.as_problem(), for_backward=False, step=p)
    passes.forward(out, p.pool.state)
    decoding.finish_prefill(plan, p, out, passes.configs.state_pass.chunk)


def _configs(p: Problem) -> config.Configs:
    gpu, dtype = hardware.describe(p.q.device), p.q.dtype
    precision = hardware.fp32_products(gpu) if dtype == torch.float32 or gpu.vendor != "cuda" else "tf32"
    sizes, grouped = (int(p.q.shape[3]), int(p.v.shape[3])), bool(p.v.shape[2] > p.q.shape[2])
    return config.choose(
        gpu, dtype, precision, *sizes, gate_kind(p.rule), p.rule.normalize_qk, p.rule.is_delta, grouped
    )


class _Passes:
    """Adds the passes to a plan. It holds the arguments that they share. A prefill gives its `step`."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool, step: Step | None = None) -> None:
        self.plan, self.p, self.step, self.configs = plan, p, step, _configs(p)
        self.chunks = Chunks.of(self.configs.state_pass, p)
        self.gates, self.group, self.v = inputs_of(plan, p), p.v.shape[2] // p.q.shape[2], aligned(plan, p.v)
        self.shared = {"q": aligned(plan, p.q), "k": aligned(plan, p.k), "group": self.group, **self.chunks.layout}
        self.pool = pool_arguments(plan, step)
        self.scratch: Arguments = dict.fromkeys(("states", "v_new", "operands"))
        self.scratch |= plan.scratch(saved_layout(p, for_backward), p.save)

    def forward(self, out: Array | None, final: Array | None) -> None:
        plan, p, cfg = self.plan, self.p, self.configs.prepare
        programs = self.chunks.tile_ids(cfg.chunk) * p.q.shape[2]
        skipped: Arguments = {"skipped": 1 if self.step is not None and self.step.skips_decodes else None}
        plan.launch(
            prepare,
            programs,
            cfg,
            **self.shared,
            gate_inputs=self.gates,
            scale=p.query_scale,
            **self.scratch,
            **skipped,
        )
        outputs = {"out": out, "states": self.scratch["states"], "saved_v_new": self.scratch["v_new"]}
        outputs |= snapshot_arguments(plan, self.step)
        self._state_pass(forward_state_pass, {"v": self.v, **self.pool, **skipped}, p.initial_state, final, outputs)

    def gradients(self, d_out: Array, d_final: Array | None) -> Arguments:
        plan, p, chunks, kept, cfg = self.plan, self.p, self.chunks, self.scratch, self.configs.keys
        found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
        operand = config.operand_dtype(p.v.dtype)
        if (
            p.rule.is_delta
        ):  # the other gradients are found from dV, so it needs an operand's range, which float16 lacks
            found["v"] = plan.new("d_v", p.v.shape, operand)
        d_states = plan.new("d_states", kept["states"].shape, operand)
        outputs = {"d_v": found["v"], "d_states": d_states}
        self._state_pass(backward_state_pass, {"d_out": d_out}, d_final, found.get("initial_state"), outputs)

        shares = finishing.new_shares(plan, found, p.q.shape[2] if cfg.sums_group else chunks.heads, operand)
        sums = finishing.new_sums(plan, chunks, p, cfg.parts)
        shared = self.shared | {
            "gate_inputs": self.gates, "v": self.v, "d_out": d_out, "d_v": found["v"], "columns": kept["columns"],
            "saved_v_new": kept["v_new"], "d_pairs": plan.new("d_pairs", kept["squares"].shape, operand),
            "token_sums": sums["token_sums"],
        }  # fmt: skip
        plan.launch(pair_gradients, chunks.entries, self.configs.pairs, **shared, skip_sums=sums["skip_sums"])
        plan.launch(
            key_gradients, chunks.tile_ids(cfg.chunk) * shares["q"].shape[2] * (cfg.parts - 1), cfg, **shared,
            states=kept["states"], d_states=d_states, d_queries=shares["q"], d_keys=shares["k"],
            d_log_decay=found["log_decay"] if cfg.gate == "channel" else None, gate_sums=sums["gate_sums"],
        )  # fmt: skip
        if shares["q"] is not found["q"] or p.rule.normalize_qk:
            finishing.finish_keys(plan, chunks, self.shared, shares, found, p.rule.normalize_qk)
        finishing.finish_gates(plan, chunks, p, self.gates, sums, found)
        return found

    def _state_pass(
        self, kernel: Kernel, inputs: Arrays, first: Array | None, last: Array | None, outputs: Arguments
    ) -> None:
        """One of the two state passes, over whole sequences or over segments of them."""
        plan, p, chunks, cfg = self.plan, self.p, self.chunks, self.configs.state_pass
        segments, sizes = chunks.sequences, (chunks.sequences, chunks.batch * chunks.length, chunks.heads)
        segment_tokens = (0 if p.deterministic else config.segment_length(plan.gpu, cfg, *sizes)) or None
        shared = self.shared | inputs | {name: self.scratch[name] for name in ("squares", "columns", "operands")}
        shared |= {"segment_tokens": segment_tokens, "skip": skip_argument(p)}
        if segment_tokens is not None:
            transitions, segments = (
                splitting.new_transitions(plan, chunks, segment_tokens, p.rule.is_delta),
                chunks.tile_ids(segment_tokens),
            )
            programs = segments * chunks.heads * ceil_div(cfg.values + cfg.keys * p.rule.is_delta, cfg.value_block)
            plan.launch(
                kernel,
                programs,
                cfg,
                **shared,
                first=None,
                last=None,
                transitions=transitions,
                **dict.fromkeys(outputs),
            )
            first = splitting.scan_segments(
                plan, chunks, transitions, first, self.pool, segment_tokens=segment_tokens, is_delta=p.rule.is_delta,
                backwards=kernel is backward_state_pass,
            )  # fmt: skip
        programs = segments * chunks.heads * (cfg.values // cfg.value_block)
        plan.launch(kernel, programs, cfg, **shared, first=first, last=last, transitions=None, **outputs)
