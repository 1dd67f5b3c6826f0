"""A checked call of `beta_sigmoid`."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.runtime import protocols
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along


@dataclass(kw_only=True, eq=False)
class Problem(protocols.Problem):
    LEAD = "x"

    x: Tensor
    scale: float
    backend: str

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape, dtype=wide(self.x))]

    def shardings(self) -> list[Sharding]:
        return [along(axis, "x out") for axis in range(self.x.dim())]
