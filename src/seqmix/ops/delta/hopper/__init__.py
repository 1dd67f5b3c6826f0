"""The delta rule's Hopper back end. Each direction is one walk, and KDA's backward adds a kernel over all chunks."""

from typing import Any

import torch

from seqmix.chunked import course, finishing, stepping
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.ops.delta.hopper.config import KEYS, VALUES
from seqmix.ops.delta.hopper.config import slower as slower
from seqmix.ops.delta.hopper.kernels import family, kernel
from seqmix.ops.delta.hopper.walks import Walks, scratch_layout
from seqmix.runtime.hopper.launch import FORMATS, Kernel, for_tma
from seqmix.runtime.plans.plan import Plan, Saved
from seqmix.runtime.plans.symbols import sym_min


def unsupported(p: Problem | Step) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    sizes = key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    if key_size > KEYS or key_size % 8 or value_size % 8:
        return f"it needs head sizes (K, V) that are multiples of 8, with K up to {KEYS}, got {sizes}"
    if gate_kind(p).gate == "channel" and value_size > VALUES:
        return f"with a gate per channel it needs V up to {VALUES}, got {value_size}"
    return course.unsupported_step(p)


def cuda_kernels(p: Problem | Step) -> list[Kernel]:
    kernels = family(gate_kind(p).gate == "channel", p.q.dtype, gate_kind(p).formula)
    return kernels[:2] if isinstance(p, Step) else kernels


def saved_layout(p: Problem) -> Saved:
    return scratch_layout(p, for_backward=True)


def step(plan: Plan, p: Step, out: Any) -> None:
    Walks(plan, p.as_problem(), for_backward=False, step=p).forward(out, p.state)
    stepping.finish_prefill(plan, p, out, course.SNAPSHOT_TOKENS)


def forward(plan: Plan, p: Problem, out: Any, final: Any) -> None:
    Walks(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)


def backward(plan: Plan, p: Problem, kept: list[Any], grads: list[Any]) -> dict[str, Any]:
    walks = Walks(plan, p, for_backward=True)
    if not p.save:
        walks.forward(None, None)
    found: dict[str, Any] = {name: p.new_gradient(name) for name in p.differentiable}
    if p.initial_state is not None and p.initial_state.dtype == torch.float64:
        found["initial_state"] = plan.new("d_initial_state", p.state_shape)
    sums = finishing.new_sums(plan, walks.chunks, p, parts=walks.chunks.geometry.slices)
    d_out, d_final = for_tma(plan, grads[0]), grads[1] if p.return_state else None
    shares = (_by_channel if walks.by_channel else _by_head)(walks, d_out, d_final, found, sums)
    if shares["q"] is not found["q"]:
        finishing.finish_keys(plan, walks.chunks, walks.inputs, shares, found, normalize=False)
    finishing.finish_gates(plan, walks.chunks, p, walks.gates, sums, found)
    return found


def _by_head(walks: Walks, d_out: Any, d_final: Any, found: dict[str, Any], sums: dict[str, Any]) -> dict[str, Any]:
    plan, team = walks.plan, walks.course.team
    shares = finishing.new_shares(plan, found, walks.course.tracks // team, walks.p.v.dtype)
    walks.walk(
        "backward", d_final, found.get("initial_state"), walks.course.zeroed_counts(takes_turns=team > 1),
        v=for_tma(plan, walks.p.v), d_out=d_out, d_q=shares["q"], d_k=shares["k"], d_v=found["v"],
        token_sums=sums["token_sums"],
    )  # fmt: skip
    return shares


def _by_channel(walks: Walks, d_out: Any, d_final: Any, found: dict[str, Any], sums: dict[str, Any]) -> dict[str, Any]:
    plan, p, scratch, entries = walks.plan, walks.p, walks.scratch, walks.chunks.entries
    found["log_decay"] = d_gates = plan.new("d_log_decay", walks.gates["log_decay"].shape, walks.gate_dtype)
    # The other gradients are found from dV, so in float16 they need a copy that has a unit.
    scaled = "units" in scratch
    operand = plan.new("d_v_operand", p.v.shape, p.v.dtype) if scaled else found["v"]
    both = {
        "d_out": d_out,
        "d_states": plan.new("d_states", scratch["states"].shape, p.v.dtype),
        "d_units": plan.new("d_units", scratch["units"].shape) if scaled else None,
    }
    counts = walks.course.zeroed_counts(takes_turns=False)
    walks.walk("backward", d_final, found.get("initial_state"), counts, **both, d_v=found["v"], d_v_operand=operand)
    shares, blocks = (
        finishing.new_shares(plan, found, walks.chunks.heads, p.v.dtype),
        sym_min(entries, plan.gpu.processors),
    )
    plan.launch(
        kernel("channel_gradients", p.v.dtype, "plain", gate_kind(p).formula), blocks,
        **walks.shared(walks.course.value(work=scratch.get("chunk_work"))), **both, token_sums=sums["token_sums"],
        gate_sums=sums["gate_sums"], d_v=operand, d_q=shares["q"], d_k=shares["k"],
        d_gates=d_gates.view(torch.bfloat16), entries=entries, blocks=blocks,
    )  # fmt: skip
    return shares
