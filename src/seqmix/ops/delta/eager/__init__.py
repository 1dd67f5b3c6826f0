"""The delta rule in PyTorch, a chunk at a time. It keeps nothing for the backward, which recomputes the states."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from seqmix.ops.delta.eager.chunk import Chunk
from seqmix.ops.delta.eager.inputs import Inputs
from seqmix.ops.delta.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, without_autocast


def unsupported(p: Problem) -> str | None:
    return None


@without_autocast
def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    if p.cu_seqlens is not None:
        out.zero_()
    for numbers, chunks in _batches(p):
        state = _state(p, p.initial_state, numbers)
        for where in chunks:
            x, chunk = _load(p, where)
            errors = chunk.errors(x.v, state)
            x.write(out, chunk.output(errors, state))
            state = chunk.next_state(errors, state)
        if p.return_state:
            final[numbers] = state
    return [out, final]


@without_autocast
def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    found = {
        name: x.new_zeros(x.shape, dtype=wide(p.q) if name in ("A_log", "dt_bias", "initial_state") else x.dtype)
        for name in p.DIFFERENTIABLE
        if (x := getattr(p, name)) is not None
    }
    for numbers, chunks in _batches(p):
        states = [_state(p, p.initial_state, numbers)]
        for where in chunks[:-1]:
            x, chunk = _load(p, where)
            states.append(chunk.next_state(chunk.errors(x.v, states[-1]), states[-1]))
        d_state = _state(p, grads[1] if p.return_state else None, numbers)
        for where in reversed(chunks):
            x, chunk = _load(p, where)
            *d_inputs, d_state = chunk.backward(x.v, states.pop(), x.read(grads[0]), d_state)
            x.backward(found, *d_inputs)
        if p.initial_state is not None:
            found["initial_state"][numbers] = d_state
    return found


def _load(p: Problem, where: tuple[Any, Any]) -> tuple[Inputs, Chunk]:
    x = Inputs(p, where)
    return x, Chunk(x.q, x.k, x.beta, x.g)


def _state(p: Problem, given: Tensor | None, numbers: Any) -> Tensor:
    states = p.v.new_zeros((), dtype=wide(p.v)).expand(p.state_shape) if given is None else given
    return states[numbers].to(wide(p.v))


def _batches(p: Problem) -> Iterator[tuple[Any, list[tuple[Any, Any]]]]:
    """Groups of sequences of one length: their numbers, and the [batch, time] index of each of their chunks."""
    # On a CPU the work inside a chunk dominates, and elsewhere the number of launches.
    size, length = 32 if p.q.is_cpu else 64, p.q.shape[1]
    if p.cu_seqlens is None:
        yield ..., [(slice(None), slice(t, t + size)) for t in range(0, length, size)]
    else:
        for numbers, (tokens,) in sequences.by_length((p.cu_seqlens, length)):
            yield numbers, [(0, tokens[:, t : t + size]) for t in range(0, tokens.shape[1], size)]
