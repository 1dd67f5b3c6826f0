"""Checked calls of the causal convolution."""

from typing import NamedTuple

from torch import Tensor

from seqmix.runtime import checks, sequences, slots
from seqmix.runtime.registration import present

MAX_WIDTH, MAX_DILATION = 8, 2**16


class Problem(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    dilation: int
    silu: bool
    return_state: bool
    backend: str

    @property
    def differentiable(self) -> list[str]:
        return present(self, "x", "weight", "bias", "initial_state")

    @property
    def reach(self) -> int:
        """How many tokens before its own an output reads."""
        return (self.weight.shape[1] - 1) * self.dilation

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return sequences.count(self.x.shape[0], self.cu_seqlens), self.reach, self.x.shape[2]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.x.shape[1], {"out": 1, "x": 1})

    def new_results(self) -> list[Tensor]:
        """The output, and the final state (empty unless asked for)."""
        return [self.x.new_empty(self.x.shape), self.x.new_empty(self.state_shape if self.return_state else 0)]

    def new_gradient(self, name: str) -> Tensor:
        x = getattr(self, name)
        return x.new_empty(x.shape)

    def check_extent(self) -> None:
        checks.check_extent("x", self.state_shape[0], self.x.shape[1])

    def check_values(self) -> None:
        sequences.check_packings(self)


class Step(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor  # [slots, at least the reach, channels]
    out: Tensor | None
    slots: Tensor | None  # these six are the `slots.Places`
    token_slots: Tensor | None
    cu_seqlens: Tensor | None
    initial_slots: Tensor | None
    snapshot_counts: Tensor | None
    snapshot_slots: Tensor | None
    dilation: int
    silu: bool
    backend: str

    @property
    def reach(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation

    @property
    def written(self) -> list[Tensor]:
        return [self.state]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.x.shape[1], {"out": 1})

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape)]

    def check_extent(self) -> None:
        checks.check_extent("x", *self.x.shape[:2])

    def check_values(self) -> None:
        slots.check_values(self)
