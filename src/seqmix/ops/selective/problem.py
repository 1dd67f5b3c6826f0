"""Checked calls of the selective scan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqmix.runtime import checks, protocols, sequences, slots
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along

MAX_STATE_SIZE = 256
_PER_CHANNEL = "x", "dt", "z"  # the tensors [batch, time, channels]


@dataclass(kw_only=True, eq=False)
class SelectiveScan(protocols.Problem):
    """The fields that training and decoding share."""

    LEAD = "x"

    x: Tensor
    dt: Tensor
    A: Tensor  # [channels, N]
    B: Tensor  # [batch, time, groups, N]
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    dt_softplus: bool
    cu_seqlens: Tensor | None
    backend: str

    @property
    def count(self) -> int:
        return sequences.count(self.x.shape[0], self.cu_seqlens)

    @property
    def is_time_last(self) -> bool:
        """Whether `x` is a view of [batch, channels, time], as in mamba-ssm."""
        return self.x.stride()[1] == 1 and self.x.stride()[2] != 1

    def check_extent(self) -> None:
        checks.check_extent("x", self.count, self.x.shape[1])

    def shardings(self) -> list[Sharding]:
        by_channel = along(2, "x dt B C z out") | along(1, "initial_state state") | along(0, "A D dt_bias")
        return [*self.by_batch("x dt B C z out initial_state state seq_idx"), by_channel]


@dataclass(kw_only=True, eq=False)
class Problem(SelectiveScan):
    initial_state: Tensor | None
    seq_idx: Tensor | None
    return_state: bool
    save: bool
    deterministic: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.count, self.A.shape[0], self.A.shape[1]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.x.shape[1], dict.fromkeys(("out", "B", "C", *_PER_CHANNEL), 1))

    def new_results(self) -> list[Tensor]:
        """The output, and the final state (empty unless asked for)."""
        state = self.x.new_empty(self.state_shape if self.return_state else 0, dtype=wide(self.x))
        return [self._like_x(self.x.dtype), state]

    def new_gradient(self, name: str) -> Tensor:
        given = getattr(self, name)
        return self._like_x(given.dtype) if name in _PER_CHANNEL else given.new_empty(given.shape)

    def _like_x(self, dtype: torch.dtype) -> Tensor:
        _, length, channels = self.x.shape
        if self.is_time_last:
            return self.x.new_empty_strided(self.x.shape, (length * channels, 1, length), dtype=dtype)
        return self.x.new_empty(self.x.shape, dtype=dtype)


@dataclass(kw_only=True, eq=False)
class Step(SelectiveScan, slots.PoolStep):
    """Its pool is [slots, channels, N]."""

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape)]
