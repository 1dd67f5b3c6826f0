"""The causal convolution in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.conv.problem import Problem, Step
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide
from seqmix.runtime.slots import Pool


def unsupported(p: Problem | Step) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    if p.cu_seqlens is not None:
        out.zero_()
    for numbers, where, history in _batches(p):
        out[where] = _output(p, history).to(out.dtype)
        if p.return_state:
            final[numbers] = history[:, -final.shape[1] :].to(final.dtype)
    return [out, final]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name).zero_() for name in ("x", "initial_state") if name in p.differentiable}
    weight = p.weight.to(wide(p.x))
    d_weight, d_bias, before = weight.new_zeros(weight.shape), weight.new_zeros(len(weight)), weight.shape[1] - 1
    for numbers, where, history in _batches(p):
        d_sums, d_history, length = (
            grads[0][where].to(weight.dtype),
            torch.zeros_like(history),
            history.shape[1] - before,
        )
        if p.silu:
            d_sums = torch.ops.aten.silu_backward(d_sums, _sums(p, history))
        if p.return_state and grads[1] is not None:
            d_history[:, length:] = grads[1][numbers]
        for i in range(before + 1):
            d_history[:, i : i + length].addcmul_(d_sums, weight[:, i])
            d_weight[:, i] += (d_sums * history[:, i : i + length]).sum((0, 1))
        d_bias += d_sums.sum((0, 1))
        found["x"][where] = d_history[:, before:].to(p.x.dtype)
        if p.initial_state is not None:
            found["initial_state"][numbers] = d_history[:, :before].to(p.initial_state.dtype)
    return found | {"weight": d_weight, "bias": d_bias}


def step(p: Step) -> Tensor:
    pool, kept, length = Pool(p.state, p.x.shape[0], p.slots), p.state.shape[1], p.x.shape[1]
    history = torch.cat([pool.read().to(wide(p.x)), p.x], 1)
    for token, slots in pool.stores(length, p.token_slots):
        pool.write(slots, history[:, token + 1 : token + 1 + kept])
    return pool.masked(p.new_result().copy_(_output(p, history[:, kept + 1 - p.weight.shape[1] :])))


def _sums(p: Problem | Step, history: Tensor) -> Tensor:
    """`history` is the width - 1 tokens before the first, and then the tokens."""
    weight = p.weight.to(history.dtype)
    length = history.shape[1] - weight.shape[1] + 1
    sums = history[:, :length] * weight[:, 0]
    for i in range(1, weight.shape[1]):
        sums.addcmul_(history[:, i : i + length], weight[:, i])
    return sums if p.bias is None else sums.add_(p.bias)


def _output(p: Problem | Step, history: Tensor) -> Tensor:
    return F.silu(_sums(p, history), inplace=True) if p.silu else _sums(p, history)


def _batches(p: Problem) -> Iterator[tuple[Any, Any, Tensor]]:
    """Sequences of one length: their numbers, the [batch, time] index of their tokens, and their history."""
    groups: Any = [(..., ...)]
    if p.cu_seqlens is not None:
        groups = ((numbers, (0, tokens)) for numbers, (tokens,) in sequences.by_length((p.cu_seqlens, p.x.shape[1])))
    states = p.x.new_zeros(()).expand(p.state_shape) if p.initial_state is None else p.initial_state
    for numbers, where in groups:
        yield numbers, where, torch.cat([states[numbers].to(wide(p.x)), p.x[where]], 1)
