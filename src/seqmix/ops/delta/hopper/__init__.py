"""The delta rule's Hopper back end.

Each direction is one state pass. KDA's backward adds a kernel over all chunks, as may a forward whose time is split.
"""

from collections.abc import Sequence

import torch

from seqmix.chunked.hopper import scheduler
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.chunked.shared_triton import finishing
from seqmix.ops.delta.hopper.config import KEYS, VALUES
from seqmix.ops.delta.hopper.config import slower as slower
from seqmix.ops.delta.hopper.kernels import kernel
from seqmix.ops.delta.hopper.state_passes import StatePasses, scratch_layout
from seqmix.runtime.hopper.launch import FORMATS, for_tma
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.protocols import Gradients


def unsupported(p: Problem | Step) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    sizes = key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    if key_size > KEYS or key_size % 8 or value_size % 8:
        return f"it needs head sizes (K, V) that are multiples of 8, with K up to {KEYS}, got {sizes}"
    if gate_kind(p.rule).gate == "channel" and value_size > VALUES:
        return f"with a gate per channel it needs V up to {VALUES}, got {value_size}"
    return scheduler.unsupported_step(p)


def saved_layout(p: Problem) -> Saved:
    return scratch_layout(p, for_backward=True)


def step(plan: Plan, p: Step, out: Array) -> None:
    scheduler.step(plan, p, out, _prefill)


def _prefill(plan: Plan, p: Step, out: Array | None) -> None:
    StatePasses(plan, p.as_problem(), for_backward=False, step=p).forward(out, p.pool.state)


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    StatePasses(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    passes = StatePasses(plan, p, for_backward=True)
    if not p.save:
        passes.forward(None, None)
    found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
    if p.initial_state is not None and p.initial_state.dtype == torch.float64:
        found["initial_state"] = plan.new("d_initial_state", p.state_shape)
    sums = finishing.new_sums(plan, passes.chunks, p, parts=passes.chunks.geometry.slices)
    d_out, d_final = for_tma(plan, grads[0]), grads[1] if p.return_state else None
    shares = (_by_channel if passes.by_channel else _by_head)(passes, d_out, d_final, found, sums)
    if shares["q"] is not found["q"]:
        finishing.finish_keys(plan, passes.chunks, passes.inputs, shares, found, normalize=False)
    finishing.finish_gates(plan, passes.chunks, p, passes.gates, sums, found)
    return found


def _by_head(passes: StatePasses, d_out: Array, d_final: Array | None, found: Arrays, sums: Arguments) -> Arguments:
    plan, cta_group_size = passes.plan, passes.scheduler.cta_group_size
    shares = finishing.new_shares(plan, found, passes.scheduler.state_tiles // cta_group_size, passes.p.v.dtype)
    passes.state_pass(
        "head_backward", d_final, found.get("initial_state"),
        passes.scheduler.zeroed_semaphores(orders_sums=cta_group_size > 1), v=passes.v, d_out=d_out,
        d_q=shares["q"], d_k=shares["k"], d_v=found["v"], token_sums=sums["token_sums"],
    )  # fmt: skip
    return shares


def _by_channel(passes: StatePasses, d_out: Array, d_final: Array | None, found: Arrays, sums: Arguments) -> Arguments:
    plan, p, scratch, entries = passes.plan, passes.p, passes.scratch, passes.chunks.entries
    found["log_decay"] = d_gates = plan.new("d_log_decay", found["log_decay"].shape, passes.gate_dtype)
    # The other gradients are found from dV, so in float16 they need a copy that has a scale.
    scaled = "operand_scales" in scratch
    operand = plan.new("d_v_operand", p.v.shape, p.v.dtype) if scaled else found["v"]
    both = {
        "d_out": d_out,
        "d_states": plan.new("d_states", scratch["states"].shape, p.v.dtype),
        "d_operand_scales": plan.new("d_operand_scales", scratch["operand_scales"].shape) if scaled else None,
    }
    semaphores = passes.scheduler.zeroed_semaphores(orders_sums=False)
    passes.state_pass(
        "channel_backward", d_final, found.get("initial_state"), semaphores, **both, d_v=found["v"], d_v_operand=operand
    )
    shares, blocks = (
        finishing.new_shares(plan, found, passes.chunks.heads, p.v.dtype),
        sym_min(entries, plan.gpu.processors),
    )
    plan.launch(
        kernel("channel_gradients", p.v.dtype, "plain", gate_kind(p.rule).formula), blocks,
        **passes.shared(passes.scheduler.params(segment_table=scratch.get("chunk_table"))), **both,
        token_sums=sums["token_sums"], gate_sums=sums["gate_sums"], d_v=operand, d_q=shares["q"], d_k=shares["k"],
        d_gates=d_gates.view(torch.bfloat16), entries=entries, blocks=blocks,
    )  # fmt: skip
    return shares
