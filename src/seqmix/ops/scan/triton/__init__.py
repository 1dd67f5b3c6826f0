"""The scan's Triton back end."""

import math
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.scan.problem import Problem
from seqmix.ops.scan.triton import config
from seqmix.ops.scan.triton.kernels import scan_backward, scan_forward
from seqmix.ops.scan.triton.tiles import UNPUBLISHED
from seqmix.runtime import sequences
from seqmix.runtime.triton.hardware import describe
from seqmix.runtime.triton.launch import Kernel, ceil_div, dense, unsupported_dtype
from seqmix.runtime.triton.sequences import clear_padding


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.gates, p.inputs, p.initial_state)


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    gates, inputs, h = _planes(p, p.gates), _planes(p, p.inputs), _planes(p, out)
    states = dense(p.initial_state), final if p.return_state else None
    _launch(scan_forward, p, p.reverse, h, gates, gates.stride(), inputs, inputs.stride(), h, h.stride(), *states)
    clear_padding(dense(p.cu_seqlens), h)
    return [out, final]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name) for name in p.differentiable}
    out = kept[0] if kept[0].stride() == found["inputs"].stride() else p.new_results()[0].copy_(kept[0])
    gates, d_out, h, d_gates, d_inputs = (
        _planes(p, x) for x in (p.gates, grads[0], out, found["gates"], found["inputs"])
    )
    states = dense(p.initial_state), dense(grads[1]) if p.return_state else None, found.get("initial_state")
    tensors = gates, gates.stride(), d_out, d_out.stride(), h, d_gates, d_inputs, h.stride()
    _launch(scan_backward, p, not p.reverse, h, *tensors, *states)
    clear_padding(dense(p.cu_seqlens), d_gates, d_inputs)
    return found


def _planes(p: Problem, x: Tensor) -> Tensor:
    """`x` as [planes, time, channels]: a view, unless it has more than three axes and they do not merge."""
    shape, dim = x.shape, p.dim
    if len(shape) == 3:
        return x if dim == 1 else x.transpose(1, dim)
    if dim == len(shape) - 1:
        return x.reshape(1, math.prod(shape[:dim]), shape[dim]).transpose(1, 2)
    return x.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def _launch(kernel: Kernel, p: Problem, backwards: bool, h: Tensor, *args: Any) -> None:
    planes, total, channels = h.shape
    count, gpu, time_last = sequences.count(1, p.cu_seqlens), describe(h.device), h.stride(1) == 1
    if p.deterministic:
        cfg = config.invariant(gpu, time_last, backwards, p.log_gates)
    else:  # a packed batch may hide one long sequence among short ones, so it counts as one row
        cfg = config.choose(gpu, time_last, planes, total, channels, backwards, p.log_gates)
    units = sequences.slots(1, total, p.cu_seqlens, cfg.tokens) if cfg.window else count
    programs = units * planes * ceil_div(channels, cfg.channels)
    board = h.new_full((programs, cfg.channels), UNPUBLISHED.value, dtype=torch.int64) if cfg.window else None
    kernel.launch(programs, cfg, *args, board, dense(p.cu_seqlens), count, planes, total, channels)
