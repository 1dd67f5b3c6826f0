"""Pools of decoding states, addressed by slot.

`slots` [batch] says where each sequence's state is. The state after its last token goes back there; or, with
`token_slots` [batch, time], the state after each token goes to that token's slot. A sequence whose slot is below 0 is
padding: it gives zeros and stores nothing. A slot past the pool is refused on the CPU, and counts as padding on a GPU.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from seqmix.runtime import checks


def check_slots(state: Tensor, x: Tensor, slots: Tensor | None, token_slots: Tensor | None) -> None:
    """`x` is [batch, time, ...]."""
    checks.check_writable("state", state)
    checks.check_integers("slots", slots, x.device, "[batch]", x.shape[:1])
    checks.check_integers("token_slots", token_slots, x.device, "[batch, time]", x.shape[:2])
    if slots is None and state.shape[0] < x.shape[0]:
        raise ValueError(f"state must have a slot for each of {x.shape[0]} sequences, got {state.shape[0]}")


def check_range(name: str, indices: Tensor, size: int) -> None:
    if indices.numel() and indices.max() >= size:
        raise ValueError(f"{name} must be below the pool's size, {size}, got {indices.max().item()}")


def check_values(size: int, length: int, slots: Tensor | None, token_slots: Tensor | None, name: str = "slots") -> None:
    """On the CPU, refuse slots past the pool, and a slot that one sequence writes and another reads or writes."""
    given = slots if token_slots is None else token_slots
    if given is None or not given.is_cpu:
        return
    read = torch.arange(len(given)) if slots is None else slots
    check_range(name, read, size)
    name, written = (name, read[:, None]) if token_slots is None else ("token_slots", token_slots)
    check_range(name, written, size)
    writers: dict[int, int] = {}
    rows = [
        (i, slot, row) for i, (slot, row) in enumerate(zip(read.tolist(), written.tolist())) if slot >= 0 and length
    ]
    uses = [(i, slot, True) for i, _, row in rows for slot in row if slot >= 0] + [
        (i, slot, False) for i, slot, _ in rows
    ]
    for sequence, slot, writes in uses:
        if (writers.setdefault if writes else writers.get)(slot, sequence) != sequence:
            both = f"sequences {writers[slot]} and {sequence}"
            raise ValueError(f"{name} must give each sequence slots of its own to write, got slot {slot} for {both}")


class Pool:
    """A pool as the eager back ends use it."""

    def __init__(self, state: Tensor, batch: int, slots: Tensor | None) -> None:
        self.state, self.slots = state, torch.arange(batch, device=state.device) if slots is None else slots.long()
        self.live = self._valid(self.slots)

    def read(self) -> Tensor:
        states = self.state.new_zeros(len(self.slots), *self.state.shape[1:])
        states[self.live] = self.state[self.slots[self.live]]
        return states

    def stores(self, length: int, token_slots: Tensor | None) -> Iterator[tuple[int, Tensor]]:
        """The tokens after which the state is stored, each with its slots."""
        if token_slots is not None:
            yield from enumerate(token_slots.long().T)
        elif length:
            yield length - 1, self.slots

    def write(self, slots: Tensor, states: Tensor) -> None:
        chosen = self.live & self._valid(slots)
        self.state[slots[chosen]] = states[chosen].to(self.state.dtype)

    def masked(self, out: Tensor) -> Tensor:
        """`out` [batch, ...] with zeros for padding."""
        out[~self.live] = 0
        return out

    def _valid(self, slots: Tensor) -> Tensor:
        return (slots >= 0) & (slots < self.state.shape[0])
