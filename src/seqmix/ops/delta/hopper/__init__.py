"""The delta rule's Hopper back end. Each direction is one walk, and KDA's backward adds a kernel over all chunks."""

from typing import Any

import torch

from seqmix.chunked import finishing, work
from seqmix.chunked.gates import gate_kind
from seqmix.chunked.geometry import Chunks
from seqmix.ops.delta.hopper.config import GEOMETRY
from seqmix.ops.delta.hopper.config import slower as slower
from seqmix.ops.delta.hopper.kernels import family, kernel
from seqmix.ops.delta.hopper.walks import Walks
from seqmix.ops.delta.problem import Problem
from seqmix.runtime.hopper.launch import FORMATS, Kernel, for_tma
from seqmix.runtime.plans.plan import Plan, Saved
from seqmix.runtime.plans.symbols import least
from seqmix.runtime.triton.fills import fill


def unsupported(p: Problem) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    needed, given = (GEOMETRY.key_size, GEOMETRY.value_size), (p.q.shape[3], p.v.shape[3])
    return None if given == needed else f"it needs head sizes (K, V) of {needed}, got {given}"


def cuda_kernels(p: Problem) -> list[Kernel]:
    return family(gate_kind(p).gate == "channel", p.q.dtype)


def saved_layout(p: Problem) -> Saved:
    return work.scratch_layout(Chunks(GEOMETRY, *p.v.shape[:3], p.cu_seqlens), p, for_backward=True)


def forward(plan: Plan, p: Problem) -> list[Any]:
    out, final = p.new_results()
    Walks(plan, p, for_backward=p.save).forward(out, final if p.return_state else None)
    return [out, final]


def backward(plan: Plan, p: Problem, kept: list[Any], grads: list[Any]) -> dict[str, Any]:
    walks = Walks(plan, p, for_backward=True)
    if not p.save:
        walks.forward(None, None)
    found: dict[str, Any] = {name: p.new_gradient(name) for name in p.differentiable}
    if p.initial_state is not None:
        found["initial_state"] = plan.new("d_initial_state", p.state_shape)
    sums = {
        "token_sums": plan.new("token_sums", (walks.chunks.entries, 1, 3, GEOMETRY.chunk)),
        "gate_sums": finishing.new_gate_sums(plan, walks.chunks, p),
    }
    d_out, d_final = for_tma(plan, grads[0]), grads[1] if p.return_state else None
    shares = (_by_channel if walks.by_channel else _by_head)(walks, d_out, d_final, found, sums)
    if shares["q"] is not found["q"]:
        finishing.finish_keys(plan, walks.chunks, walks.inputs, shares, found, normalize=False)
    finishing.finish_gates(plan, walks.chunks, p, walks.gates, found=found, **sums)
    return found


def _new_shares(walks: Walks, found: dict[str, Any], sharing: int) -> dict[str, Any]:
    """Where each `sharing` value heads leave their part of the gradients of q and k."""
    (batch, length, heads, _), dtype = walks.p.v.shape, walks.p.v.dtype
    shape = batch, length, heads // sharing, GEOMETRY.key_size
    return {x: found[x] if walks.group == sharing else walks.plan.new(f"{x}_shares", shape, dtype) for x in "qk"}


def _by_head(walks: Walks, d_out: Any, d_final: Any, found: dict[str, Any], sums: dict[str, Any]) -> dict[str, Any]:
    plan, p = walks.plan, walks.p
    # Two value heads add to one place in either order with the same result. More would not repeat bit for bit.
    # TMA, which adds them, takes every tensor for bfloat16.
    sharing = 2 if walks.group % 2 == 0 and p.v.dtype == torch.bfloat16 else 1
    shares = _new_shares(walks, found, sharing)
    if sharing > 1:
        fill(plan, 0.0, *shares.values())
    walks.walk(
        "backward", d_final, found.get("initial_state"), v=for_tma(plan, p.v), d_out=d_out, d_q=shares["q"],
        d_k=shares["k"], d_v=found["v"], token_sums=sums["token_sums"], sharing=sharing,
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
    walks.walk("backward", d_final, found.get("initial_state"), **both, d_v=found["v"], d_v_operand=operand)
    shares, blocks = _new_shares(walks, found, 1), least(entries, plan.gpu.processors)
    plan.launch(
        kernel("channel_gradients", p.v.dtype, False), blocks, **walks.shared(scratch.get("chunk_work"), None, None),
        **both, **sums, d_v=operand, d_q=shares["q"], d_k=shares["k"], d_gates=d_gates.view(torch.bfloat16),
        entries=entries, blocks=blocks,
    )  # fmt: skip
    return shares
