"""The causal convolution's Triton back end."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqmix.ops.conv.problem import Problem, Step
from seqmix.ops.conv.triton.kernels import Config, convolve, convolve_backward
from seqmix.ops.conv.triton.stepping import convolve_step, store_states
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import Kernel, ceil_div, unsupported_dtype
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.sequences import layout_arguments
from seqmix.runtime.triton.slots import own_check_arguments, pool_arguments, snapshot_arguments
from seqmix.runtime.triton.sums import sum_shares

_MOST_KEPT = 64  # a step holds its state in registers
_STEP_CHANNELS = 256


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Step) and p.pool.state.shape[1] > _MOST_KEPT:
        return f"it holds a state of at most {_MOST_KEPT} tokens, got {p.pool.state.shape[1]}"
    return unsupported_dtype(p.x)


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    layout = _layout(p)
    if p.return_state and p.x.shape[1] == 0:
        _pass_through(plan, p.initial_state, final)
    states = {"initial": plan.dense(p.initial_state), "final": final if p.return_state else None}
    _launch(plan, convolve, p, **layout, **states, **pool_arguments(plan, None), seq_idx=plan.dense(p.seq_idx), out=out)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
    d_final, d_initial = plan.dense(grads[1]) if p.return_state else None, found.get("initial_state")
    layout = _layout(p)
    if d_initial is not None and p.x.shape[1] == 0:
        _pass_through(plan, d_final, d_initial)
    channels, width = p.weight.shape
    shares = plan.new("shares", (_tiles(p, _config(p, True)), width + 1, channels))
    _launch(
        plan, convolve_backward, p, **layout, d_out=readable(plan, grads[0]), d_final=d_final, d_x=found["x"],
        initial=plan.dense(p.initial_state), seq_idx=plan.dense(p.seq_idx), d_initial=d_initial, shares=shares,
    )  # fmt: skip
    sum_shares(plan, shares, found["weight"], found.get("bias"))
    return found


def step(plan: Plan, p: Step, out: Array) -> None:
    layout, pool, inputs = _layout(p), pool_arguments(plan, p), _inputs(plan, p)
    cfg = Config(int(p.weight.shape[1]), p.silu, _STEP_CHANNELS, int(p.dilation), kept=int(p.pool.state.shape[1]))
    programs = layout["sequences"] * ceil_div(p.x.shape[2], cfg.channels)
    if is_prefill(p):
        _launch(plan, convolve, p, **layout, **pool, initial=p.pool.state, final=None, seq_idx=None, out=out)
        plan.launch(
            store_states, programs, cfg, x=inputs["x"], state=p.pool.state, **pool, **snapshot_arguments(plan, p),
            **layout, channels=p.x.shape[2],
        )  # fmt: skip
    else:
        plan.launch(
            convolve_step, programs, cfg, **inputs, state=p.pool.state, out=out, **pool, **own_check_arguments(p),
            token_slots=plan.dense(p.pool.token_slots), accepted=plan.dense(p.pool.accepted), **layout,
        )  # fmt: skip


def _layout(p: Problem | Step) -> Arguments:
    return layout_arguments(p.x.shape[0], p.x.shape[1], p.cu_seqlens)


def _pass_through(plan: Plan, source: Array | None, target: Array) -> None:
    """With no tokens, there is no tile to carry a state or its gradient."""
    if source is None:
        fill(plan, 0.0, target)
    else:
        plan.call(Tensor.copy_, target, source)


def _config(p: Problem | Step, gradients: bool) -> Config:
    """`scripts/fit conv-tiles` fits this on an H100."""
    warps, kept = 4 if p.x.shape[2] > 256 else 1, int(p.pool.state.shape[1]) if isinstance(p, Step) else 0
    channels = (2 if gradients else 4) * 32 * warps  # so many for each thread
    return Config(int(p.weight.shape[1]), p.silu, channels, int(p.dilation), warps=warps, kept=kept)


def _tiles(p: Problem | Step, cfg: Config) -> int:
    return sequences.tile_ids(p.x.shape[0], p.x.shape[1], p.cu_seqlens, cfg.tokens * cfg.dilation) * cfg.dilation


def _inputs(plan: Plan, p: Problem | Step) -> Arguments:
    x, weight, bias = readable(plan, p.x), plan.dense(p.weight), plan.dense(p.bias)
    return {"x": x, "strides": x.stride(), "weight": weight, "bias": bias, "channels": p.x.shape[2]}


def _launch(plan: Plan, kernel: Kernel, p: Problem | Step, **arguments: Any) -> None:
    cfg = _config(p, kernel is convolve_backward)
    plan.launch(kernel, _tiles(p, cfg) * ceil_div(p.x.shape[2], cfg.channels), cfg, **_inputs(plan, p), **arguments)
