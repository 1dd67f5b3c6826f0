"""A checked call of the gated RMS norm."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.runtime import protocols
from seqmix.runtime.protocols import Sharding, along


@dataclass(kw_only=True, eq=False)
class Problem(protocols.Problem):
    LEAD = "x"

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

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape)]

    def shardings(self) -> list[Sharding]:
        *leading, last = range(self.x.dim())
        by_group = along(last, "x gate out" if self.group_size else "x gate") | {"weight": 0}
        return [*(along(axis, "x gate out") for axis in leading), by_group]

    def check_extent(self) -> None:
        if self.group_size and self.x.shape[-1] % self.group_size:
            raise ValueError(f"group_size must divide each rank's {self.x.shape[-1]} channels, got {self.size}")
