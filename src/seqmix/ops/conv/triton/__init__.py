"""The causal convolution's Triton back end."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.conv.problem import Problem, Step
from seqmix.ops.conv.triton.kernels import Config, convolve, convolve_backward, convolve_step
from seqmix.runtime import sequences
from seqmix.runtime.triton.launch import Kernel, ceil_div, dense, readable, unsupported_dtype
from seqmix.runtime.triton.sequences import clear_padding

_MOST_KEPT = 64  # a step holds its state in registers


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Step) and p.state.shape[1] > _MOST_KEPT:
        return f"it holds a state of at most {_MOST_KEPT} tokens, got {p.state.shape[1]}"
    return unsupported_dtype(p.x)


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    if p.return_state and p.x.shape[1] == 0:  # no tile passes the state through
        final.zero_() if p.initial_state is None else final.copy_(p.initial_state)
    _launch(convolve, p, out, final if p.return_state else None)
    clear_padding(dense(p.cu_seqlens), out)
    return [out, final]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name) for name in ("x", "initial_state") if name in p.differentiable}
    d_out, d_final, d_initial = (
        readable(grads[0]),
        dense(grads[1]) if p.return_state else None,
        found.get("initial_state"),
    )
    if d_initial is not None and p.x.shape[1] == 0:
        d_initial.zero_() if d_final is None else d_initial.copy_(d_final)
    (channels, width), tiles = p.weight.shape, _tiles(p, _config(p))
    shares = p.x.new_empty((tiles, width + 1, channels), dtype=torch.float32)
    _launch(convolve_backward, p, d_out, d_out.stride(), d_final, found["x"], d_initial, shares)
    clear_padding(dense(p.cu_seqlens), found["x"])
    sums = shares.sum(0)
    return found | {"weight": p.new_gradient("weight").copy_(sums[:width].T), "bias": sums[width].clone()}


def step(p: Step) -> Tensor:
    x, out, (batch, length, channels) = readable(p.x), p.new_result(), p.x.shape
    cfg = Config(p.weight.shape[1], p.silu, 256, p.dilation, kept=p.state.shape[1])
    convolve_step.launch(
        batch * ceil_div(channels, cfg.channels), cfg, x, x.stride(), dense(p.weight), dense(p.bias), p.state,
        p.state.stride(), out, dense(p.slots), dense(p.token_slots), p.state.shape[0], length, channels,
    )  # fmt: skip
    return out


def _config(p: Problem) -> Config:
    """Four channels a thread."""
    warps = 4 if p.x.shape[2] > 256 else 1
    return Config(p.weight.shape[1], p.silu, 128 * warps, p.dilation, warps=warps)


def _tiles(p: Problem, cfg: Config) -> int:
    return sequences.slots(p.x.shape[0], p.x.shape[1], p.cu_seqlens, cfg.tokens * p.dilation) * p.dilation


def _launch(kernel: Kernel, p: Problem, *tensors: Any) -> None:
    x, cfg, (batch, length, channels) = readable(p.x), _config(p), p.x.shape
    kernel.launch(
        _tiles(p, cfg) * ceil_div(channels, cfg.channels), cfg, x, x.stride(), dense(p.weight), dense(p.bias),
        dense(p.initial_state), dense(p.seq_idx), *tensors,
        dense(p.cu_seqlens), sequences.count(batch, p.cu_seqlens), length, channels,
    )  # fmt: skip
