"""The definition of the scan, one token at a time, in the dtype of its inputs."""

import torch
from torch import Tensor


def scan(
    gates: Tensor,
    inputs: Tensor,
    *,
    dim: int = 1,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    log_gates: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return every state, and the last one, of a dense batch."""
    gates = (gates.exp() if log_gates else gates).expand_as(inputs)
    state = torch.zeros_like(inputs.sum(dim)) if initial_state is None else initial_state
    steps = list(zip(gates.unbind(dim), inputs.unbind(dim)))
    states = []
    for gate, value in reversed(steps) if reverse else steps:
        state = gate * state + value
        states.append(state)
    return torch.stack(states[::-1] if reverse else states, dim) if states else inputs, state
