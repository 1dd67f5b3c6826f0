"""The scan in PyTorch: linear work and memory, in a logarithmic number of steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.scan.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, widest
from seqmix.runtime.protocols import Gradients

_MOST_POWER = 2**29  # so that a sum of three fits 32 bits


def unsupported(p: Problem) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    if p.cu_seqlens is not None:
        out.zero_()
    for batch in _batches(p):
        states = batch.states(batch.gates())
        batch.write(out, states[1:])
        if p.return_state:
            final[batch.numbers] = states[-1]
    return [out, final]


def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    found = {name: p.new_gradient(name).zero_() for name in p.differentiable}
    for batch in _batches(p):
        gates, d_out = batch.gates(), batch.read(grads[0])
        # The gradient of the states, the initial one included, is the same scan run backwards.
        d_states = torch.cat([batch.state(None)[None], d_out])
        d_states[-1] += batch.state(grads[1] if p.return_state else None)
        d_states = _scan(torch.cat([torch.ones_like(d_states[:1]), gates.flip(0)]), d_states.flip(0)).flip(0)
        d_gates = d_states[1:] * batch.states(gates)[:-1]
        batch.write(found["gates"], d_gates * gates if p.log_gates else d_gates)
        batch.write(found["inputs"], d_states[1:])
        if p.initial_state is not None:
            found["initial_state"][batch.numbers] = d_states[0].to(p.initial_state.dtype)
    return found


def _scan(gates: Tensor, values: Tensor) -> Tensor:
    """Scan along axis 0 from a zero state.

    A product of gates above 1 may overflow where no state does, so then its power of two is kept apart. A GPU is not
    asked whether there are such gates, as that would stall it. The products are float64: with a constant gate
    all of a level round alike, and those errors would add up over a long memory.
    """
    gates = widest(gates)
    if gates.is_cpu and not (gates.abs() > 1).any():
        return _scan_pairs(gates, None, values)
    return _scan_pairs(*torch.frexp(gates), values)


def _scan_pairs(gates: Tensor, powers: Tensor | None, values: Tensor) -> Tensor:
    """Merge neighbours, scan the pairs, then fill in between them. The true gates are `gates * 2 ** powers`.

    `addcmul` would round once in some elements and twice in others, depending on the size of the batch.
    """
    length = values.shape[0]
    if length <= 1:
        return values

    def gated(tokens: slice, x: Tensor) -> Tensor:
        product = gates[tokens].to(x.dtype) * x
        return product if powers is None else _scaled(product, powers[tokens])

    even, odd, later = slice(0, length - 1, 2), slice(1, None, 2), slice(2, None, 2)
    products, sums = gates[odd] * gates[even], None
    if powers is not None:
        products, sums = torch.frexp(products)
        sums = (sums + powers[odd] + powers[even]).clamp(-_MOST_POWER, _MOST_POWER)
    out = torch.empty_like(values)
    out[odd] = _scan_pairs(products, sums, gated(odd, values[even]) + values[odd])
    out[0] = values[0]
    out[later] = gated(later, out[1:-1:2]) + values[later]
    return out


def _scaled(x: Tensor, powers: Tensor) -> Tensor:
    """x * 2 ** powers, in three steps that each fit the dtype. Together they span more than its range."""
    most = 1022 if x.dtype == torch.float64 else 126
    for _ in range(3):
        step = powers.clamp(-most, most)
        x, powers = x * step.to(x.dtype).exp2(), powers - step
    return x


class _Batch:
    """Sequences of one length, seen with time first and in the order of the scan."""

    def __init__(self, p: Problem, numbers: Any, tokens: Tensor | None) -> None:
        self.p, self.numbers, self.tokens = p, numbers, tokens

    def read(self, x: Tensor) -> Tensor:
        x = x.movedim(self.p.dim, 0)
        x = (x if self.tokens is None else x[:, 0][self.tokens]).to(wide(self.p.inputs))
        return x.flip(0) if self.p.reverse else x

    def write(self, x: Tensor, values: Tensor) -> None:
        x, values = x.movedim(self.p.dim, 0), values.flip(0) if self.p.reverse else values
        if self.tokens is None:
            x.copy_(values)
        else:
            x[:, 0][self.tokens] = values.to(x.dtype)

    def state(self, x: Tensor | None) -> Tensor:
        """These sequences' part of a state, or zeros."""
        inputs = self.p.inputs.movedim(self.p.dim, 0)
        if x is not None:
            return x[self.numbers].to(wide(inputs))
        shape = inputs.shape[1:] if self.tokens is None else (len(self.numbers), *inputs.shape[2:])
        return inputs.new_zeros(shape, dtype=wide(inputs))

    def gates(self) -> Tensor:
        gates = self.read(self.p.gates)
        return gates.exp() if self.p.log_gates else gates

    def states(self, gates: Tensor) -> Tensor:
        """The initial state, then the state after each token."""
        first = self.state(self.p.initial_state)[None]
        return _scan(torch.cat([torch.ones_like(first), gates]), torch.cat([first, self.read(self.p.inputs)]))


def _batches(p: Problem) -> Iterator[_Batch]:
    if p.cu_seqlens is None:
        yield _Batch(p, ..., None)
    else:
        for numbers, (tokens,) in sequences.by_length(p.cu_seqlens):
            yield _Batch(p, numbers, tokens.T)
