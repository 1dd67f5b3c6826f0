"""A checked call of the gated RMS norm."""

from typing import NamedTuple

from torch import Tensor

from seqmix.runtime.sequences import Packing


class Problem(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor
    silu: bool  # else the sigmoid
    eps: float
    group_size: int  # 0 for the whole last axis
    gate_first: bool
    backend: str

    @property
    def size(self) -> int:
        """The channels that share a mean."""
        return self.group_size or self.x.shape[-1]

    @property
    def differentiable(self) -> list[str]:
        return ["x", "gate", "weight"]

    @property
    def packings(self) -> list[Packing]:
        return []

    def new_results(self) -> list[Tensor]:
        return [self.new_gradient("x")]

    def new_gradient(self, name: str) -> Tensor:
        x = getattr(self, name)
        return x.new_empty(x.shape)

    def check_extent(self) -> None:
        """Every size is allowed."""

    def check_values(self) -> None:
        """Every value is allowed."""
