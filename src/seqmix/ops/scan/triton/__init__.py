"""The scan's Triton back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.scan.problem import Problem
from seqmix.ops.scan.triton import config
from seqmix.ops.scan.triton.kernels import scan_backward, scan_forward
from seqmix.ops.scan.triton.tiles import UNPUBLISHED
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import Kernel, ceil_div, unsupported_dtype
from seqmix.runtime.triton.sequences import layout_arguments


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.gates, p.inputs, p.initial_state)


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    gates, inputs, h = (_planes(plan, p, x) for x in (p.gates, p.inputs, out))
    last = final if p.return_state else None
    _launch(plan, scan_forward, p, p.reverse, h, gates=gates, inputs=inputs, out=h, final=last)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found, out = {name: p.new_gradient(name) for name in p.differentiable}, kept[0]
    if out.stride() != found["inputs"].stride():  # the kernel addresses these alike
        plan.call(Tensor.copy_, out := p.new_results()[0], kept[0])
    gates, d_out, h, d_gates, d_inputs = (
        _planes(plan, p, x) for x in (p.gates, grads[0], out, found["gates"], found["inputs"])
    )
    _launch(
        plan, scan_backward, p, not p.reverse, h, gates=gates, d_out=d_out, out=h, d_gates=d_gates,
        d_inputs=d_inputs, d_final=plan.dense(grads[1]) if p.return_state else None,
        d_initial=found.get("initial_state"),
    )  # fmt: skip
    return dict(found)


def _planes(plan: Plan, p: Problem, x: Array) -> Any:
    """`x` as [planes, time, channels]: a view, unless it has more than three axes and they do not merge."""
    rank, dim = x.dim(), int(p.dim)
    if rank == 3:
        return x.permute(*((1, 0, 2), (0, 1, 2), (0, 2, 1))[dim])
    if dim == rank - 1:
        return plan.merged(x, 0, dim, 1).permute(0, 2, 1)
    return plan.merged(x, dim, 1, rank - dim - 1)


def _launch(plan: Plan, kernel: Kernel, p: Problem, backwards: bool, like: Any, **arguments: Any) -> None:
    (planes, total, channels), time_last = like.shape, like.stride()[1] == 1
    layout = layout_arguments(1, total, p.cu_seqlens)
    if p.deterministic:
        cfg = config.invariant(plan.gpu, time_last)
    else:  # a packed batch may hide one long sequence among short ones, so it counts as one row
        cfg = config.choose(plan.gpu, time_last, planes, total, channels, kernel is scan_backward)
    cfg = replace(cfg, backwards=backwards, log_gates=p.log_gates)
    rows = sequences.tile_ids(1, total, p.cu_seqlens, cfg.tokens) if cfg.window else layout["sequences"]
    programs, board = rows * planes * ceil_div(channels, cfg.channels), None
    if cfg.window:
        fill(plan, UNPUBLISHED.value, board := plan.new("board", (programs * cfg.channels + 1,), torch.int64))
    plan.launch(
        kernel, programs, cfg, **arguments, initial=plan.dense(p.initial_state), board=board, planes=planes,
        channels=channels, **layout,
    )  # fmt: skip
