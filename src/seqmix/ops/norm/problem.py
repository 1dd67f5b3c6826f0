"""A checked call of the gated RMS norm."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.runtime import protocols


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
