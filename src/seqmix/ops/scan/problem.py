"""A checked call of the scan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqmix.runtime import checks, protocols, sequences
from seqmix.runtime.plans.buffers import contiguous_strides
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along


def state_shape(inputs: Tensor, dim: int, cu_seqlens: Tensor | None) -> list[int]:
    shape = [size for i, size in enumerate(inputs.shape) if i != dim]
    if cu_seqlens is not None:
        shape[0] = cu_seqlens.shape[0] - 1
    return shape


@dataclass(kw_only=True, eq=False)
class Problem(protocols.Problem):
    LEAD = "gates"

    gates: Tensor  # of the shape of `inputs`
    inputs: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    dim: int  # not negative
    reverse: bool
    log_gates: bool
    return_state: bool
    deterministic: bool
    backend: str

    @property
    def packings(self) -> list[sequences.Packing]:
        time_axes = dict.fromkeys(("out", "gates", "inputs"), self.dim)
        return sequences.packings(self.cu_seqlens, self.inputs.shape[self.dim], time_axes)

    def new_results(self) -> list[Tensor]:
        """Every state, and the last one (empty unless asked for)."""
        shape = state_shape(self.inputs, self.dim, self.cu_seqlens) if self.return_state else [0]
        return [self._like_inputs(self.inputs.dtype), self.inputs.new_empty(shape, dtype=wide(self.inputs))]

    def new_gradient(self, name: str) -> Tensor:
        x = getattr(self, name)
        return x.new_empty(x.shape) if name == "initial_state" else self._like_inputs(x.dtype)

    def check_extent(self) -> None:
        checks.check_extent("inputs", sequences.count(1, self.cu_seqlens), self.inputs.shape[self.dim])

    def _like_inputs(self, dtype: torch.dtype) -> Tensor:
        """With no gaps, and with up to three axes in the order of `inputs` in memory. More axes are merged."""
        shape, given = self.inputs.shape, self.inputs.stride()
        order = list(range(len(shape)))
        if len(shape) <= 3 and all(stride > 0 for stride in given):
            order.sort(key=lambda axis: given[axis], reverse=True)
        strides = contiguous_strides([shape[axis] for axis in order])
        return self.inputs.new_empty_strided(shape, [strides[order.index(i)] for i in range(len(shape))], dtype=dtype)

    def shardings(self) -> list[Sharding]:
        axes = [i for i in range(self.inputs.dim()) if i != self.dim and (i > 0 or self.has_separate_rows)]
        return [along(i, "gates inputs out") | along(i - (i > self.dim), "initial_state state") for i in axes]
