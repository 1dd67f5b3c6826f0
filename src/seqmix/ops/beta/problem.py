"""A checked call of `beta_sigmoid`."""

from typing import NamedTuple

from torch import Tensor

from seqmix.runtime.precision import wide
from seqmix.runtime.registration import present
from seqmix.runtime.sequences import Packing


class Problem(NamedTuple):
    x: Tensor
    scale: float
    backend: str

    @property
    def differentiable(self) -> list[str]:
        return present(self, "x")

    @property
    def packings(self) -> list[Packing]:
        return []

    def new_results(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape, dtype=wide(self.x))]

    def new_gradient(self, name: str) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def check_extent(self) -> None:
        """Every size is allowed."""

    def check_values(self) -> None:
        """Every value is allowed."""
