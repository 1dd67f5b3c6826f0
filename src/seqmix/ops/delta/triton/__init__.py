"""The delta rule's Triton back end: `prepare` and `sweep`, then `reverse_sweep`, `gradients` and `finishing`."""

from typing import Any

import torch

from seqmix.chunked import finishing, splitting
from seqmix.chunked.gates import gate_arguments, gate_kind
from seqmix.chunked.geometry import Chunks
from seqmix.ops.delta.problem import Problem, Step
from seqmix.ops.delta.triton import config, tiles
from seqmix.ops.delta.triton.gradients import key_gradients, pair_gradients
from seqmix.ops.delta.triton.prepare import prepare
from seqmix.ops.delta.triton.step import step as step
from seqmix.ops.delta.triton.sweeps import reverse_sweep, sweep
from seqmix.runtime import hardware
from seqmix.runtime.plans.plan import Plan, Saved
from seqmix.runtime.triton.fills import zero_padding
from seqmix.runtime.triton.launch import Kernel, ceil_div, unsupported_dtype
from seqmix.runtime.triton.rows import aligned
from seqmix.runtime.triton.sequences import layout_arguments


def unsupported(p: Problem | Step) -> str | None:
    return unsupported_dtype(p.q)


def saved_layout(p: Problem, for_backward: bool = True) -> Saved:
    """As `tiles` describes it."""
    cfg, dtype = _configs(p).sweep, config.operand_dtype(p.v.dtype)
    entries = Chunks(cfg, *p.v.shape[:3], p.cu_seqlens).entries
    layout: Saved = {"squares": ((entries, 2, cfg.chunk, cfg.chunk), dtype)}
    if for_backward:
        layout["states"] = (entries, cfg.values, cfg.keys), dtype
        layout["errors"] = (entries, cfg.values, cfg.chunk), dtype
    if cfg.gate == "channel":
        layout["operands"] = (entries, 3, cfg.chunk, cfg.keys), dtype
    return layout | {"columns": ((entries, tiles.DECAY.value * cfg.chunk + cfg.keys), torch.float32)}


def forward(plan: Plan, p: Problem) -> list[Any]:
    out, final = p.new_results()
    _Passes(plan, p, for_backward=p.save).sweep(out, final if p.return_state else None)
    zero_padding(plan, layout_arguments(plan, *p.v.shape[:2], p.cu_seqlens), out)
    return [out, final]


def backward(plan: Plan, p: Problem, kept: list[Any], grads: list[Any]) -> dict[str, Any]:
    passes = _Passes(plan, p, for_backward=True)
    if not p.save:
        passes.sweep(None, None)
    return passes.gradients(aligned(plan, grads[0]), plan.dense(grads[1]) if p.return_state else None)


def _configs(p: Problem) -> config.Configs:
    gpu, dtype = hardware.describe(p.q.device), p.q.dtype
    precision = hardware.fp32_products(gpu) if dtype == torch.float32 or gpu.vendor != "cuda" else "tf32"
    return config.choose(gpu, dtype, precision, int(p.q.shape[3]), int(p.v.shape[3]), gate_kind(p), p.normalize_qk)


class _Passes:
    """Adds the passes to a plan. It holds the arguments that they share."""

    def __init__(self, plan: Plan, p: Problem, for_backward: bool) -> None:
        self.plan, self.p, self.configs = plan, p, _configs(p)
        self.chunks = Chunks.of(plan, self.configs.sweep, p.v, p.cu_seqlens)
        self.gates, self.group = gate_arguments(plan, p), p.v.shape[2] // p.q.shape[2]
        self.shared = {"q": aligned(plan, p.q), "k": aligned(plan, p.k), "group": self.group, **self.chunks.layout}
        self.scratch = dict.fromkeys(("states", "errors", "operands")) | plan.scratch(
            saved_layout(p, for_backward), p.save
        )

    def sweep(self, out: Any, final: Any) -> None:
        plan, p, scratch = self.plan, self.p, self.scratch
        programs = self.chunks.tile_ids(self.configs.prepare.chunk) * p.q.shape[2]
        plan.launch(
            prepare, programs, self.configs.prepare, **self.shared, **self.gates, scale=p.query_scale, **scratch
        )
        outputs = {"out": out, "states": scratch["states"], "errors": scratch["errors"]}
        self._walk(sweep, {"v": aligned(plan, p.v)}, plan.dense(p.initial_state), final, outputs)

    def gradients(self, d_out: Any, d_final: Any) -> dict[str, Any]:
        plan, p, chunks, scratch, cfg = self.plan, self.p, self.chunks, self.scratch, self.configs.keys
        found: dict[str, Any] = {name: p.new_gradient(name) for name in p.differentiable}
        # The other gradients are found from dV, so until then it needs an operand's range, which float16 lacks.
        operand = config.operand_dtype(p.v.dtype)
        found["v"] = d_v = plan.new("d_v", p.v.shape, operand)
        d_states = plan.new("d_states", scratch["states"].shape, operand)
        outputs = {"d_v": d_v, "d_states": d_states}
        self._walk(reverse_sweep, {"d_out": d_out}, d_final, found.get("initial_state"), outputs)

        shape = (*p.v.shape[:3], cfg.key_size)
        shares = {name: found[name] if self.group == 1 else plan.new(f"{name}_shares", shape, operand) for name in "qk"}
        token_sums = plan.new("token_sums", (chunks.entries, cfg.parts, 3, cfg.chunk))
        gate_sums = finishing.new_gate_sums(plan, chunks, p)
        shared = self.shared | self.gates | {
            "d_out": d_out, "d_v": d_v, "columns": scratch["columns"], "errors": scratch["errors"],
            "d_pairs": plan.new("d_pairs", scratch["squares"].shape, operand), "token_sums": token_sums,
        }  # fmt: skip
        plan.launch(pair_gradients, chunks.entries, self.configs.pairs, **shared)
        plan.launch(
            key_gradients, chunks.entries * (cfg.parts - 1), cfg, **shared, states=scratch["states"], d_states=d_states,
            d_queries=shares["q"], d_keys=shares["k"], d_log_decay=found.get("log_decay"), gate_sums=gate_sums,
        )  # fmt: skip
        if self.group > 1 or p.normalize_qk:
            finishing.finish_keys(plan, chunks, self.shared, shares, found, p.normalize_qk)
        finishing.finish_gates(plan, chunks, p, self.gates, token_sums, gate_sums, found)
        return found

    def _walk(self, kernel: Kernel, values: dict[str, Any], first: Any, last: Any, outputs: dict[str, Any]) -> None:
        """One of the two sweeps, over whole sequences or over segments of them."""
        plan, chunks, cfg = self.plan, self.chunks, self.configs.sweep
        pieces, sizes = chunks.sequences, (chunks.sequences, chunks.batch * chunks.length, chunks.heads)
        segment = (0 if self.p.deterministic else config.segment_length(plan.gpu, cfg, *sizes)) or None
        shared = self.shared | values | {name: self.scratch[name] for name in ("squares", "columns", "operands")}
        if segment is not None:
            maps, pieces = splitting.new_maps(plan, chunks, segment), chunks.tile_ids(segment)
            plan.launch(
                kernel, pieces * chunks.heads * ceil_div(cfg.values + cfg.keys, cfg.value_block), cfg, **shared,
                segment=segment, first=None, last=None, maps=maps, **dict.fromkeys(outputs),
            )  # fmt: skip
            first = splitting.stitch(plan, chunks, maps, first, segment, kernel is reverse_sweep)
        programs = pieces * chunks.heads * (cfg.values // cfg.value_block)
        plan.launch(kernel, programs, cfg, **shared, segment=segment, first=first, last=last, maps=None, **outputs)
