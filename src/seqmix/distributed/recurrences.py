"""The operators that carry a state.

The tokens of a shard map the state that enters it to the state that leaves: S -> F S + H. Each rank finds F and H for
the one sequence that goes on past its shard, with the operator itself. One all-gather shares the maps, and each rank
chains those before it to get its own initial state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.distributed.collectives import gather, tied
from seqmix.distributed.shards import Group, Shards, without
from seqmix.ops.conv.api import checked_options
from seqmix.ops.delta.api import check_tokens
from seqmix.ops.delta.problem import MAX_HEAD_SIZE
from seqmix.ops.scan.api import checked_gates
from seqmix.runtime import checks

_STATES = "initial_state", "return_state"


class _Relay:
    """The way of the states from rank to rank, or with `reverse` back."""

    def __init__(self, shards: Shards, reverse: bool = False) -> None:
        self.shards, self.reverse = shards, reverse
        self.leaving = self.sent(shards.rank)
        # F is needed only for a sequence that enters the shard too.
        self.passing = self.leaving if self._passes(shards.rank) else slice(0, 0)

    def sent(self, rank: int) -> slice:
        """A rank's tokens of the sequence that goes on past its shard."""
        tokens = self.shards.crossing(rank + (not self.reverse))
        return slice(self.shards.within(tokens.start, rank), self.shards.within(tokens.stop, rank))

    def _passes(self, rank: int) -> bool:
        return bool(self.shards.crossing(rank)) and self.shards.crossing(rank) == self.shards.crossing(rank + 1)

    def finish(
        self, x: Tensor, own_map: Tensor, advance: Callable[[Tensor | None, Tensor, int], Tensor]
    ) -> tuple[Tensor, dict[str, Any]]:
        """`x` and the options for this rank's call. `advance(state or None, map, rank)` applies a rank's map."""
        shards, step = self.shards, -1 if self.reverse else 1
        maps, bounds, state = gather(own_map, shards.group), shards.own_boundaries(), None
        if shards.crossing(shards.rank + self.reverse) and shards.lengths[shards.rank]:
            first = shards.rank - step
            while self._passes(first):
                first -= step
            for rank in range(first, shards.rank, step):
                state = advance(state, maps[rank], rank)
        if state is not None and bounds is not None:
            others = len(bounds) - 2
            state = F.pad(state, (0, 0) * (state.dim() - 1) + (0, others)[::step])
        return tied(x, maps), {"initial_state": state, "cu_seqlens": bounds}


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """`seqmix.delta_rule` on this rank's tokens."""
    options = without(options, *_STATES)
    q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE)
    check_tokens(q, k, v, beta, log_decay)
    relay = _Relay(Shards(q, 1, group, cu_seqlens, shard_lengths))
    (batch, _, heads, value_size), key_size = v.shape, k.shape[3]

    def leaving_state(tokens: slice, values: Tensor, state: Tensor | None) -> Tensor:
        own: list[Any] = [None if x is None else x[:, tokens] for x in (q, k, values, beta, log_decay)]
        changes: dict[str, Any] = {"initial_state": state, "return_state": True, "recompute": True}
        return seqmix.delta_rule(*own, **options | changes)[1]

    def advance(state: Tensor | None, both: Tensor, rank: int) -> Tensor:
        added, factor = both.split([value_size, key_size], -1)
        with torch.autocast(v.device.type, enabled=False):
            return added if state is None else factor @ state + added

    added = leaving_state(relay.leaving, v, None)
    identity = torch.eye(key_size, dtype=added.dtype, device=v.device).expand(batch, heads, -1, -1)
    factor = leaving_state(relay.passing, v.new_zeros(()).expand(*v.shape[:3], key_size), identity)
    v, own = relay.finish(v, torch.cat([added, factor], -1), advance)
    return seqmix.delta_rule(q, k, v, beta, log_decay, **options | own)


def scan(
    gates: Tensor,
    inputs: Tensor,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    dim: int = 1,
    **options: Any,
) -> Tensor:
    """`seqmix.scan` on this rank's tokens."""
    options = without(options, *_STATES)
    gates, dim = checked_gates(gates, inputs, dim)
    relay = _Relay(Shards(inputs, dim, group, cu_seqlens, shard_lengths), bool(options.get("reverse")))
    leaving = (slice(None),) * dim + (relay.leaving,)
    added = seqmix.scan(gates[leaving], inputs[leaving], dim=dim, return_state=True, **options)[1]
    factors = gates.movedim(dim, 0)[relay.passing].to(added.dtype)
    factor = factors.sum(0).exp() if options.get("log_gates") else factors.prod(0)

    def advance(state: Tensor | None, both: Tensor, rank: int) -> Tensor:
        return both[0] if state is None else both[1] * state + both[0]

    inputs, own = relay.finish(inputs, torch.stack([added, factor]), advance)
    return seqmix.scan(gates, inputs, dim=dim, **options | own)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """`seqmix.causal_conv` on this rank's tokens. Its state is the last few tokens, so H is those and F a shift."""
    options = without(options, *_STATES, "seq_idx")
    dilation, _ = checked_options(x, weight, bias, options.get("activation"), options.get("dilation", 1))
    relay, kept = _Relay(Shards(x, 1, group, cu_seqlens, shard_lengths)), (weight.shape[1] - 1) * dilation
    last = x[:, relay.leaving][:, -kept:]

    def advance(state: Tensor | None, halo: Tensor, rank: int) -> Tensor:
        count = min(relay.sent(rank).stop - relay.sent(rank).start, kept)
        return halo if state is None else torch.cat([state[:, count:], halo[:, kept - count :]], 1)

    x, own = relay.finish(x, F.pad(last, (0, 0, kept - last.shape[1], 0)), advance)
    return seqmix.causal_conv(x, weight, bias, **options | own)
