"""Checked calls of the causal convolution."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.runtime import checks, protocols, sequences, slots
from seqmix.runtime.protocols import Sharding, along

MAX_WIDTH, MAX_DILATION = 8, 2**16


@dataclass(kw_only=True, eq=False)
class Convolution(protocols.Problem):
    """The fields that training and decoding share."""

    LEAD = "x"

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    dilation: int
    silu: bool
    backend: str

    @property
    def reach(self) -> int:
        """How many tokens before its own an output reads."""
        return (self.weight.shape[1] - 1) * self.dilation

    def check_extent(self) -> None:
        checks.check_extent("x", sequences.count(self.x.shape[0], self.cu_seqlens), self.x.shape[1])

    def shardings(self) -> list[Sharding]:
        by_channel = along(2, "x out initial_state state") | along(0, "weight bias")
        return [*self.by_batch("x out initial_state state seq_idx"), by_channel]


@dataclass(kw_only=True, eq=False)
class Problem(Convolution):
    initial_state: Tensor | None
    seq_idx: Tensor | None
    return_state: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return sequences.count(self.x.shape[0], self.cu_seqlens), self.reach, self.x.shape[2]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.x.shape[1], {"out": 1, "x": 1})

    def new_results(self) -> list[Tensor]:
        """The output, and the final state (empty unless asked for)."""
        return [self.x.new_empty(self.x.shape), self.x.new_empty(self.state_shape if self.return_state else 0)]


@dataclass(kw_only=True, eq=False)
class Step(Convolution, slots.PoolStep):
    """Its pool is [slots, at least the reach, channels]."""

    @property
    def most_drafted(self) -> int:
        return super().most_drafted if self.pool.has_table else self.pool.state.shape[1] - self.reach + 1

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape)]
