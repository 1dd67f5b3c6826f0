"""The eager back end, a run of chunks at a time. It keeps states only for a dense batch taken whole."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from seqmix.chunked.eager import deferred
from seqmix.chunked.eager.inputs import Inputs
from seqmix.chunked.problem import Problem, Step
from seqmix.runtime import sequences
from seqmix.runtime.eager_slots import EagerBatch
from seqmix.runtime.precision import wide, without_autocast
from seqmix.runtime.protocols import Gradients


class _Batch(NamedTuple):
    """Sequences of one length."""

    numbers: Any
    size: int
    chunk: int
    runs: list[tuple[tuple[Any, Any], slice]]  # each run's [batch, time] index, and its chunks


def unsupported(p: Problem) -> str | None:
    return None


def new_saved(p: Problem) -> list[Tensor]:
    (batch, length), chunk = p.v.shape[:2], _chunk(p, p.v.shape[1])
    whole = p.cu_seqlens is None and not p.deterministic
    return _new_history(p, (length + chunk - 1) // chunk, batch, chunk) if p.save and whole else []


@without_autocast
def forward(p: Problem) -> list[Tensor]:
    (out, final), saved = p.new_results(), new_saved(p)
    if p.cu_seqlens is not None:
        out.zero_()
    for batch in _batches(p):
        state = _state_pass(p, batch, saved, out)
        if p.return_state:
            final[batch.numbers] = state
    return [out, final, *saved]


@without_autocast
def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name) for name in p.differentiable}
    for name, gradient in found.items():
        if gradient.dim() < 3:  # it is a sum over time
            found[name] = gradient.zero_().to(wide(p.q))
        elif p.cu_seqlens is not None:
            gradient.zero_()
    for batch in _batches(p):
        states, v_new = kept or _new_history(p, batch.runs[-1][1].stop if batch.runs else 0, batch.size, batch.chunk)
        if not kept:
            _state_pass(p, batch, [states, v_new], None)
        d_state = _state(p, grads[1] if p.return_state else None, batch.numbers)
        for where, own in reversed(batch.runs):
            x = Inputs(p, where, batch.chunk)
            d_out = x.read(grads[0])
            *d_inputs, d_state = x.run().backward(states[own], v_new[own], d_out, d_state)
            x.backward(found, d_out, *d_inputs)
        if p.initial_state is not None:
            found["initial_state"][batch.numbers] = d_state.to(p.initial_state.dtype)
    return found


@without_autocast
def step(p: Step, out: Tensor) -> None:
    """Each stretch of tokens up to a store is taken in runs of chunks."""
    if p.cu_seqlens is not None:
        out.zero_()
    if p.deferral.pending is not None:
        return deferred.step(p, out, forward)
    for pool in EagerBatch.each(p):
        state, done = pool.read().to(wide(p.q)), 0
        for count, slots in pool.stores:
            chunk = _chunk(p, count - done)
            for time in _runs(p, len(state), chunk, done, count):
                x = Inputs(p, pool.tokens(time.start, time.stop), chunk)
                run, v = x.run(), x.read(p.v)
                states, v_new = state.new_empty((len(v), *state.shape)), v.new_empty(v.shape)
                state = run.state_pass(v, state, states, v_new)
                x.write_output(out, run.output(states, v_new))
            pool.write(slots, state)
            done = count
        pool.finish(out)


def _state_pass(p: Problem, batch: _Batch, history: list[Tensor], out: Tensor | None) -> Tensor:
    """Fill in `history` and `out`, where given, and return the final state."""
    state = _state(p, p.initial_state, batch.numbers)
    reused = _new_history(p, batch.runs[0][1].stop, batch.size, batch.chunk) if batch.runs and not history else []
    for where, own in batch.runs:
        x = Inputs(p, where, batch.chunk)
        run = x.run()
        states, v_new = [part[own] for part in history] or [part[: len(x.q)] for part in reused]
        state = run.state_pass(x.read(p.v), state, states, v_new)
        if out is not None:
            x.write_output(out, run.output(states, v_new))
    return state


def _runs(p: Problem | Step, count: int, chunk: int, first: int, end: int) -> list[slice]:
    """Of tokens. A run's tensors should stay in a CPU's cache, or keep an accelerator busy."""
    per_chunk = max(count * p.v.shape[2] * chunk * max(p.q.shape[3], p.v.shape[3]), 1)
    most = chunk if _is_deterministic(p) else chunk * max(2 ** (18 if p.q.is_cpu else 24) // per_chunk, 1)
    return [slice(start, min(start + most, end)) for start in range(first, end if count else 0, most)]


def _chunk(p: Problem | Step, length: int) -> int:
    """On a CPU the work inside a chunk costs most, and elsewhere the number of launches."""
    chunk = 32 if p.q.is_cpu else 64
    return chunk if _is_deterministic(p) else max(min(chunk, length), 1)


def _is_deterministic(p: Problem | Step) -> bool:
    """If so, every tensor has the shape of one whole chunk, so that its bits do not depend on the sequence's length."""
    return isinstance(p, Problem) and p.deterministic


def _new_history(p: Problem, chunks: int, count: int, chunk: int) -> list[Tensor]:
    """Room for each chunk's entering state and errors."""
    _, heads, key_size, value_size = p.state_shape
    return [p.v.new_empty((chunks, count, heads, rows, value_size), dtype=wide(p.v)) for rows in (key_size, chunk)]


def _state(p: Problem, given: Tensor | None, numbers: Any) -> Tensor:
    states = p.v.new_zeros(()).expand(p.state_shape) if given is None else given
    return states[numbers].to(wide(p.v)).contiguous()


def _batches(p: Problem) -> Iterator[_Batch]:
    def batch(numbers: Any, count: int, length: int, tokens: Tensor | None) -> _Batch:
        chunk, runs = _chunk(p, length), []
        for time in _runs(p, count, chunk, 0, length):
            where = (numbers, time) if tokens is None else (0, tokens[:, time])
            runs.append((where, slice(time.start // chunk, -(-time.stop // chunk))))
        return _Batch(numbers, count, chunk, runs)

    if p.cu_seqlens is None:
        for rows in sequences.rows(p.q.shape[0], p.deterministic):
            yield batch(rows, rows.stop - rows.start, p.q.shape[1], None)
    else:
        for numbers, (tokens,) in sequences.by_length(p.cu_seqlens, alone=p.deterministic):
            yield batch(numbers, len(numbers), tokens.shape[1], tokens)
