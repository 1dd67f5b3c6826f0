"""The selective scan in PyTorch. The states of one chunk of tokens exist at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.selective.problem import Problem, Step
from seqmix.runtime import sequences
from seqmix.runtime.eager_slots import EagerBatch
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Gradients

_CHUNK = 32


def unsupported(p: Problem | Step) -> str | None:
    return None


def new_saved(p: Problem) -> list[Tensor]:
    return []


class _Chunk:
    """The tokens `where` in [batch, time], from the state `entering`.

    `states` and `decays` are [batch, time, groups, channels of a group, N]. The other tensors broadcast to that.
    """

    def __init__(self, p: Problem | Step, where: Any, entering: Tensor, restarts: Tensor | None = None) -> None:
        self.p, self.where = p, where
        self.x, self.raw = self.of_tokens(p.x), self.of_tokens(p.dt)
        if p.dt_bias is not None:
            self.raw = self.raw + self.of_channels(p.dt_bias[:, None])
        self.dt = F.softplus(self.raw, threshold=50) if p.dt_softplus else self.raw
        self.B, self.C = (y[where].to(self.x.dtype)[:, :, :, None] for y in (p.B, p.C))
        self.restarts = None if restarts is None else restarts[where][..., None, None, None]
        self.decays, self.states = (self.dt * self.of_channels(p.A)).exp_(), self.dt * self.x * self.B
        self.entering = state = entering.to(self.x.dtype).unflatten(1, (p.B.shape[2], -1))
        for t in range(self.x.shape[1]):
            state = self.states[:, t].addcmul_(self.decays[:, t], self._unless_restarting(state, t))
        self.leaving = state.flatten(1, 2).clone()

    def of_tokens(self, y: Tensor) -> Tensor:
        return y[self.where].to(wide(self.p.x)).unflatten(2, (self.p.B.shape[2], -1))[..., None]

    def of_channels(self, y: Tensor) -> Tensor:
        return y.to(wide(self.p.x)).unflatten(0, (self.p.B.shape[2], -1))

    def _unless_restarting(self, y: Tensor, tokens: int | slice) -> Tensor:
        return y if self.restarts is None else y.masked_fill(self.restarts[:, tokens], 0)

    def _ungated(self) -> Tensor:
        y = (self.states * self.C).sum(4, keepdim=True)
        return y if self.p.D is None else y + self.of_channels(self.p.D[:, None]) * self.x

    def output(self) -> Tensor:
        y = self._ungated() if self.p.z is None else self._ungated() * F.silu(self.of_tokens(self.p.z))
        return y.flatten(2).to(self.p.x.dtype)

    def backward(self, d_out: Tensor, d_leaving: Tensor, found: dict[str, Tensor]) -> Tensor:
        """Writes the tokens' gradients into `found`, adds to the parameters', and returns that of `entering`."""
        p, d_y, by_token = self.p, self.of_tokens(d_out), {}
        if p.z is not None:
            z = self.of_tokens(p.z)
            by_token["z"], d_y = torch.ops.aten.silu_backward(d_y * self._ungated(), z), d_y * F.silu(z)
        d_states, d_state = d_y * self.C, d_leaving.unflatten(1, (p.B.shape[2], -1))
        for t in reversed(range(self.x.shape[1])):
            d_state = self._unless_restarting(d_states[:, t].add_(d_state) * self.decays[:, t], t)
        before = torch.cat([self.entering[:, None], self.states[:, :-1]], 1)
        d_logs = self._unless_restarting(before.mul_(self.decays).mul_(d_states), slice(None))
        d_input = (d_states * self.B).sum(4, keepdim=True)  # of dt * x
        d_dt = (d_logs * self.of_channels(p.A)).sum(4, keepdim=True) + d_input * self.x
        by_token["dt"] = d_dt * self.raw.sigmoid() if p.dt_softplus else d_dt
        by_token["x"] = d_input * self.dt if p.D is None else d_input * self.dt + d_y * self.of_channels(p.D[:, None])
        by_token |= {"B": (d_states * (self.dt * self.x)).sum(3), "C": (self.states * d_y).sum(3)}
        for name, y in by_token.items():
            found[name][self.where] = (y if name in "BC" else y.flatten(2)).to(found[name].dtype)
        for name, terms in (("A", d_logs * self.dt), ("D", d_y * self.x), ("dt_bias", by_token["dt"])):
            if name in found:
                found[name] += terms.sum((0, 1)).reshape(found[name].shape)
        return d_state.flatten(1, 2)


def _batches(p: Problem) -> Iterator[tuple[Any, list[Any], Tensor]]:
    """Sequences of one length: their numbers, each chunk's index in [batch, time], and their initial states."""
    states = p.x.new_zeros(()).expand(p.state_shape) if p.initial_state is None else p.initial_state
    if p.cu_seqlens is None:
        for rows in sequences.rows(len(p.x), p.deterministic):
            yield rows, [(rows, slice(t, t + _CHUNK)) for t in range(0, p.x.shape[1], _CHUNK)], states[rows]
        return
    for numbers, (tokens,) in sequences.by_length(p.cu_seqlens, alone=p.deterministic):
        yield numbers, [(0, part) for part in tokens.split(_CHUNK, 1) if part.numel()], states[numbers]


def _restarts(p: Problem) -> Tensor | None:
    return None if p.seq_idx is None else F.pad(p.seq_idx.diff() != 0, (1, 0))


def forward(p: Problem) -> list[Tensor]:
    (out, final), restarts = p.new_results(), _restarts(p)
    if p.cu_seqlens is not None:
        out.zero_()
    for numbers, chunks, state in _batches(p):
        for where in chunks:
            chunk = _Chunk(p, where, state, restarts)
            out[where], state = chunk.output(), chunk.leaving
        if p.return_state:
            final[numbers] = state.to(final.dtype)
    return [out, final]


def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found, restarts, dtype = {name: p.new_gradient(name).zero_() for name in p.differentiable}, _restarts(p), wide(p.x)
    found |= {name: found[name].to(dtype) for name in ("A", "D", "dt_bias", "initial_state") if name in found}
    for numbers, chunks, state in _batches(p):
        entering = [state]
        for where in chunks[:-1]:
            entering.append(_Chunk(p, where, entering[-1], restarts).leaving)
        d_state = grads[1][numbers] if p.return_state and grads[1] is not None else torch.zeros_like(state, dtype=dtype)
        for where, state in reversed(list(zip(chunks, entering))):
            d_state = _Chunk(p, where, state, restarts).backward(grads[0], d_state, found)
        if p.initial_state is not None:
            found["initial_state"][numbers] = d_state
    return found


def step(p: Step, out: Tensor) -> None:
    if p.cu_seqlens is not None:
        out.zero_()
    for pool in EagerBatch.each(p):
        state, done = pool.read(), 0
        for count, slots in pool.stores:
            for first in range(done, count, _CHUNK):
                chunk = _Chunk(p, pool.tokens(first, min(first + _CHUNK, count)), state)
                out[chunk.where], state = chunk.output(), chunk.leaving
            pool.write(slots, state)
            done = count
        pool.finish(out)
