"""The causal convolution in PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.conv.problem import Problem, Step
from seqmix.runtime import sequences
from seqmix.runtime.eager_slots import EagerBatch
from seqmix.runtime.precision import sigmoid, wide
from seqmix.runtime.protocols import Gradients


def unsupported(p: Problem | Step) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    if p.cu_seqlens is not None:
        out.zero_()
    for numbers, where, history in _batches(p):
        out[where] = _output(p, history, p.seq_idx).to(out.dtype)
        if p.return_state:
            final[numbers] = history[:, -final.shape[1] :].to(final.dtype)
    return [out, final]


def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name).zero_() for name in ("x", "initial_state") if name in p.differentiable}
    weight = p.weight.to(wide(p.x))
    d_weight, d_bias = weight.new_zeros(weight.shape), weight.new_zeros(len(weight))
    for numbers, where, history in _batches(p):
        d_sums, d_history = grads[0][where].to(weight.dtype), torch.zeros_like(history)
        if p.silu:
            d_sums = torch.ops.aten.silu_backward(d_sums, _sums(p, history, p.seq_idx))
        d_sums = _without_padding(d_sums, p.seq_idx)
        if p.return_state and grads[1] is not None:
            d_history[:, -p.reach :] = grads[1][numbers]
        for i, (tokens, shared) in enumerate(_taps(p, history, p.seq_idx)):
            d_history[:, tokens].addcmul_(_masked(d_sums, shared), weight[:, i])
            d_weight[:, i] += (d_sums * _masked(history[:, tokens], shared)).sum((0, 1))
        d_bias += d_sums.sum((0, 1))
        found["x"][where] = d_history[:, p.reach :].to(p.x.dtype)
        if p.initial_state is not None:
            found["initial_state"][numbers] = d_history[:, : p.reach].to(p.initial_state.dtype)
    return found | {"weight": d_weight, "bias": d_bias}


def step(p: Step, out: Tensor) -> None:
    if p.cu_seqlens is not None:
        out.zero_()
    for pool in EagerBatch.each(p):
        where, kept = pool.tokens(0, pool.length), p.pool.state.shape[1]
        if p.pool.accepted is None or p.pool.has_table:
            history = torch.cat([pool.read().to(wide(p.x)), p.x[where]], 1)
            for count, slots in pool.stores:
                pool.write(slots, history[:, count : count + kept])
            history = history[:, kept - p.reach :]
        else:
            history = _keep_drafts(p, pool, p.pool.accepted[pool.numbers])
        out[where] = _output(p, history, None)
        pool.finish(out)


def _keep_drafts(p: Step, pool: EagerBatch, accepted: Tensor) -> Tensor:
    """Store the window after the first token, and then the drafts. Returns the history."""
    offsets, x = torch.where(pool.live, accepted - 1, 0), p.x[pool.tokens(0, pool.length)]
    rows = offsets[:, None, None] + torch.arange(p.reach, device=x.device)[:, None]
    history = torch.cat([pool.read().take_along_dim(rows, 1).to(wide(x)), x], 1)
    if pool.live.any():
        pool.state[pool.own[pool.live], : history.shape[1] - 1] = history[pool.live, 1:].to(pool.state.dtype)
    return history


def _taps(p: Problem | Step, history: Tensor, seq_idx: Tensor | None) -> Iterator[tuple[slice, Tensor | None]]:
    """For each column of the weights: the tokens that it weighs, and which of them belong to their output's sequence.

    `history` is the `reach` tokens before the first, and then the tokens.
    """
    length = history.shape[1] - p.reach
    numbers = None if seq_idx is None else torch.cat([seq_idx[:, :1].expand(-1, p.reach * (length > 0)), seq_idx], 1)
    for first in range(0, p.reach + 1, p.dilation):
        tokens = slice(first, first + length)
        yield tokens, None if numbers is None else (numbers[:, tokens] == seq_idx) & (numbers[:, tokens] >= 0)


def _masked(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else torch.where(kept[..., None], x, 0)


def _without_padding(x: Tensor, seq_idx: Tensor | None) -> Tensor:
    return _masked(x, None if seq_idx is None else seq_idx >= 0)


def _sums(p: Problem | Step, history: Tensor, seq_idx: Tensor | None) -> Tensor:
    weight = p.weight.to(history.dtype)
    terms = (_masked(history[:, tokens], shared) for tokens, shared in _taps(p, history, seq_idx))
    sums = next(terms) * weight[:, 0]
    for i, term in enumerate(terms, 1):
        sums += term * weight[:, i]  # `addcmul_` would round otherwise in a tensor's last few elements
    return sums if p.bias is None else sums.add_(p.bias)


def _output(p: Problem | Step, history: Tensor, seq_idx: Tensor | None) -> Tensor:
    sums = _sums(p, history, seq_idx)
    return _without_padding(sums.mul_(sigmoid(sums)) if p.silu else sums, seq_idx)


def _batches(p: Problem) -> Iterator[tuple[Any, Any, Tensor]]:
    """Sequences of one length: their numbers, the [batch, time] index of their tokens, and their history."""
    groups: Any = [(..., ...)]
    if p.cu_seqlens is not None:
        groups = ((numbers, (0, tokens)) for numbers, (tokens,) in sequences.by_length(p.cu_seqlens))
    states = p.x.new_zeros(()).expand(p.state_shape) if p.initial_state is None else p.initial_state
    for numbers, where in groups:
        yield numbers, where, torch.cat([states[numbers].to(wide(p.x)), p.x[where]], 1)
