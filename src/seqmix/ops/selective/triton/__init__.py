"""The selective scan's Triton back end."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton import config, projections
from seqmix.ops.selective.triton.backward import scan_backward
from seqmix.ops.selective.triton.config import Config
from seqmix.ops.selective.triton.forward import scan_forward
from seqmix.ops.selective.triton.splitting import find_transitions
from seqmix.ops.selective.triton.stepping import scan_step, store_states
from seqmix.ops.selective.triton.tiles import Parameters, tiled
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.launch import unsupported_dtype
from seqmix.runtime.triton.sequences import layout_arguments
from seqmix.runtime.triton.slots import own_check_arguments, pool_arguments, snapshot_arguments
from seqmix.runtime.triton.sums import sum_shares

_RESIDENT = 8  # programs of the backward that fit on a processor


def unsupported(p: Problem | Step) -> str | None:
    return unsupported_dtype(p.x)


def saved_layout(p: Problem | Step) -> Saved:
    cfg = config.choose(p)
    return {"checkpoints": ((projections.chunks(p), config.blocks(p, cfg), cfg.rows, cfg.channels), torch.float32)}


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    checkpoints = plan.scratch(saved_layout(p), True)["checkpoints"] if p.save else None
    results = tiled(p, out=out) | {"final": final if p.return_state else None, "checkpoints": checkpoints}
    _scan(plan, p, _chunked_inputs(plan, p), results)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
    cfg = replace(config.choose(p, gradients=True), deterministic=p.deterministic)
    # The blocks of a group add to one total with atomics, or else each writes a copy of its own.
    totals = projections.new_buffer(plan, p, "totals", config.blocks(p, cfg) // p.B.shape[2] if p.deterministic else 1)
    inputs = _chunked_inputs(plan, p, None if p.deterministic else totals)
    checkpoints = plan.scratch(saved_layout(p), p.save)["checkpoints"]
    if not p.save:
        _scan(plan, p, inputs, {"out": None, "final": None, "checkpoints": checkpoints})
    of_d_out = {name: x for name, x in inputs.items() if name != "x_strides"} | tiled(p, x=grads[0])
    segments, split = _split(plan, p, replace(config.choose(p), reverse=True), of_d_out)
    (channels, size), works = p.A.shape, segments * config.blocks(p, cfg)
    programs = sym_min(works, _RESIDENT * plan.gpu.processors)
    shares = plan.new("shares", (segments, size + 1, channels))
    bias_shares = None if p.dt_bias is None else plan.new("bias_shares", (segments, 1, channels))
    plan.launch(
        scan_backward, programs, cfg, **inputs, **split, checkpoints=checkpoints, works=works,
        scratch=plan.new("entering", (programs, config.CHUNK // cfg.tokens, cfg.rows, cfg.channels)),
        d_final=grads[1] if p.return_state else None, d_dt=found["dt"], d_z=found.get("z"),
        d_initial=found.get("initial_state"), totals=totals, copy_size=totals.stride()[0] if p.deterministic else 0,
        shares=shares, bias_shares=bias_shares, **tiled(p, d_out=grads[0], d_x=found["x"]),
    )  # fmt: skip
    projections.unpack(plan, p, totals, found)
    sum_shares(plan, shares, found["A"], found.get("D"))
    if bias_shares is not None:
        sum_shares(plan, bias_shares, found["dt_bias"])
    return found


def step(plan: Plan, p: Step, out: Array) -> None:
    cfg = replace(config.choose(p), tokens=1)
    programs, on_pool = p.count * config.blocks(p, cfg), {"B": p.B, "state": p.pool.state} | pool_arguments(plan, p)
    if not is_prefill(p):
        plan.launch(
            scan_step, programs, cfg, **_inputs(plan, p), **on_pool, z=p.z,
            C=p.C, out=out, token_slots=plan.dense(p.pool.token_slots), **own_check_arguments(p),
        )  # fmt: skip
        return
    kept, snapshots = plan.scratch(saved_layout(p), False), snapshot_arguments(plan, p)
    _scan(plan, p, _chunked_inputs(plan, p), {"out": out, "final": None, **kept})
    stores = 1 if snapshots["snapshots"] is None else 1 + snapshots["snapshots"]
    plan.launch(store_states, programs * stores, cfg, **_inputs(plan, p), **on_pool, **kept, **snapshots)


def _inputs(plan: Plan, p: Problem | Step) -> Arguments:
    """What every kernel takes."""
    (batch, length, channels), groups = p.x.shape, p.B.shape[2]
    parameters = Parameters(plan.dense(p.A), plan.dense(p.D), plan.dense(p.dt_bias), p.A.shape[1], groups)
    given = tiled(p, x=p.x, dt=p.dt) | {"parameters": parameters, "width": channels // groups}
    return given | layout_arguments(batch, length, p.cu_seqlens)


def _chunked_inputs(plan: Plan, p: Problem | Step, totals: Array | None = None) -> Arguments:
    seq_idx = plan.dense(p.seq_idx) if isinstance(p, Problem) else None
    return _inputs(plan, p) | tiled(p, z=p.z) | {"seq_idx": seq_idx, "projections": projections.pack(plan, p, totals)}


def _split(plan: Plan, p: Problem | Step, cfg: Config, inputs: Arguments) -> tuple[int, Arguments]:
    """The number of segments, and the arguments with which a kernel finds its own."""
    if (segment := config.segment_length(plan.gpu, p, cfg)) is None:
        return p.count, {"segment": None, "transitions": None}
    segments, blocks = sequences.tile_ids(p.x.shape[0], p.x.shape[1], p.cu_seqlens, segment), config.blocks(p, cfg)
    split = {"segment": segment, "transitions": plan.new("transitions", (segments, blocks, 2, cfg.rows, cfg.channels))}
    plan.launch(find_transitions, segments * blocks, config.with_all_registers(plan.gpu, cfg), **inputs, **split)
    return segments, split


def _scan(plan: Plan, p: Problem | Step, inputs: Arguments, results: Arguments) -> None:
    cfg = config.with_all_registers(plan.gpu, config.choose(p))
    segments, split = _split(plan, p, cfg, inputs)
    initial, step = (p.initial_state, None) if isinstance(p, Problem) else (p.pool.state, p)
    start = {"initial": initial} | pool_arguments(plan, step)
    plan.launch(scan_forward, segments * config.blocks(p, cfg), cfg, **inputs, **split, **start, **results)
