"""Handing states from rank to rank.

The tokens of a shard map the state that enters it to the state that leaves: S -> F S + H. Each rank finds F and H for
the one sequence that goes on past its shard. One all-gather shares the maps, and each rank chains those before it to
get its own initial state. Which sequence that is stays on the device, so nothing here waits for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqmix.distributed.collectives import add_up, gather, tied
from seqmix.distributed.shards import Shards
from seqmix.runtime.sequences import INVALID


def _where(chosen: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
    """Chooses along the first axis. Unlike a product with 0 or 1, it lets no NaN through."""
    return torch.where(chosen.reshape(-1, *[1] * (x.dim() - 1)), x, other)


class Relay:
    """The way of the states through the ranks, or with `reverse` back.

    Attributes:
        leaving: the boundaries [2], in this shard, of the sequence that goes on past it. None for a dense batch.
        passing: the same, but empty unless that sequence also enters the shard, as only then is F used.
    """

    def __init__(self, shards: Shards, options: dict[str, Any], reverse: bool = False) -> None:
        self.shards, self.reverse = shards, reverse
        self.options = {name: x for name, x in options.items() if name not in ("initial_state", "return_state")}
        self.initial, self.return_state = options.get("initial_state"), bool(options.get("return_state"))
        self.earlier = list(range(shards.ranks - 1, shards.rank, -1) if reverse else range(shards.rank))
        self.is_last = len(self.earlier) == shards.ranks - 1
        self.leaving = self.passing = None
        if shards.bounds is not None and shards.cuts is not None:
            bounds, cuts, rank = shards.bounds, shards.cuts[:, None], shards.rank
            self._valid = bounds[0] != INVALID
            crosses = (bounds[:-1] < cuts) & (cuts < bounds[1:])  # [cuts, sequences]
            self._enters, self._leaves = crosses[rank + reverse], crosses[rank + 1 - reverse]
            self._passes = (crosses[:-1] & crosses[1:]).any(1)  # for each rank
            self._own_bounds = (bounds - shards.first_token).clamp(0, shards.lengths[rank])
            spans = torch.stack([self._own_bounds[:-1], self._own_bounds[1:]], 1)
            self.leaving = _where(self._leaves, spans, 0).sum(0)
            self.passing = self.leaving * self._passes[rank]

    def opening(self) -> Tensor | None:
        """The initial state of the sequence that leaves, if it starts here. H includes its effect."""
        if self.initial is None:
            return None
        if self.leaving is None:
            return _where(self.initial.new_full((1,), not self.earlier, dtype=torch.bool), self.initial, 0)
        return _where(self._leaves & ~self._enters, self.initial, 0).sum(0, keepdim=True)

    def for_map(self, state: Tensor | None, bounds: Tensor | None) -> dict[str, Any]:
        """The options of a call that finds a part of this shard's map."""
        return self.options | {"initial_state": state, "return_state": True, "cu_seqlens": bounds}

    def run(
        self, operator: Callable[..., Any], x: Tensor, own_map: Tensor,
        advance: Callable[[Tensor | None, Tensor, int], Tensor],
    ) -> Any:  # fmt: skip
        """`operator(x, **options)` from the state that enters. `advance(state or None, map, rank)` applies a map."""
        maps, state = gather(own_map, self.shards.ranks, self.shards.group), None
        for rank in self.earlier:
            if state is not None and self.leaving is not None:
                state = _where(self._passes[rank], state, 0)
            state = advance(state, maps[rank], rank)
        options = self.options | self._own_start(state) | {"return_state": self.return_state}
        results = operator(tied(x, maps), **options)
        if not self.return_state:
            return results
        final = add_up(self._ended_here(results[1]), self.shards.group)
        return tied(results[0], final), final

    def _own_start(self, entering: Tensor | None) -> dict[str, Any]:
        """The initial states and boundaries of this rank's call."""
        if self.leaving is None:
            return {"initial_state": self.initial if entering is None else entering}
        own = self.shards.own
        states = None if self.initial is None else self.initial[own]
        if entering is not None:
            states = _where(self._enters[own], entering, 0 if states is None else states)
        bounds = self._own_bounds[own.start : None if own.stop is None else own.stop + 1]
        return {"initial_state": states, "cu_seqlens": torch.where(self._valid, bounds, INVALID)}

    def _ended_here(self, states: Tensor) -> Tensor:
        """All sequences' final states, with zeros for those that end on another rank."""
        bounds, cuts, own = self.shards.bounds, self.shards.cuts, self.shards.own
        if bounds is None or cuts is None:
            return _where(states.new_full((1,), self.is_last, dtype=torch.bool), states, 0)
        inner = cuts[1:-1, None]
        owners = (inner <= bounds[:-1] if self.reverse else inner < bounds[1:]).sum(0)
        everyone = states.new_zeros(owners.shape[0], *states.shape[1:])
        everyone[own] = _where(owners[own] == self.shards.rank, states, 0)
        return everyone
