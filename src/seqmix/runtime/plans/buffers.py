"""Tensors as a plan sees them: a dtype, sizes, strides and a place, but no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqmix.runtime.plans.symbols import Scope, Size


@dataclass(eq=False)
class Memory:
    """A tensor that the call brings, if it has an `address`, and otherwise one that the executor allocates."""

    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    address: Size | None = None
    saved_at: Size | None = None  # its first byte in what the forward saves for the backward, if it lies there

    @property
    def nbytes(self) -> Size:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Buffer:
    """A view of a `Memory`. It answers like a tensor, so a problem can hold buffers instead."""

    memory: Memory
    device: torch.device
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    first_byte: Size = 0

    @classmethod
    def whole(cls, memory: Memory, device: torch.device) -> "Buffer":
        return cls(memory, device, memory.dtype, memory.shape, memory.strides)

    @classmethod
    def given(cls, scope: Scope, name: str, x: Tensor) -> "Buffer":
        sizes = scope.define(f"{name}.shape", None).name
        scope.add_guard(f"len({sizes}) == {x.dim()}")
        shape = scope.read((f"{name}_size{i}" for i in range(x.dim())), sizes, x.shape)
        strides = scope.read((f"{name}_stride{i}" for i in range(x.dim())), f"{name}.stride()", x.stride())
        address = scope.define(f"{name}.data_ptr()", x.data_ptr())
        return cls.whole(Memory(name, x.dtype, shape, strides, address), x.device)

    @property
    def is_whole(self) -> bool:
        memory = self.memory
        return self.shape is memory.shape and self.strides is memory.strides and self.dtype == memory.dtype

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self) -> tuple[Size, ...]:
        return self.strides

    def data_ptr(self) -> Size:
        """As far as alignment goes: what the executor allocates is aligned."""
        return self.first_byte if self.memory.address is None else self.memory.address + self.first_byte

    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape)
        return all(stride == dense or size == 1 for size, stride, dense in zip(self.shape, self.strides, wanted))

    def new_empty(self, shape: Size | Sequence[Size], *, dtype: torch.dtype | None = None) -> "Buffer":
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        return self.new_empty_strided(shape, contiguous_strides(shape), dtype=dtype)

    def new_empty_strided(
        self, shape: Sequence[Size], strides: Sequence[Size], *, dtype: torch.dtype | None = None
    ) -> "Buffer":
        """The strides must leave no gaps."""
        return Buffer.whole(Memory("result", dtype or self.dtype, tuple(shape), tuple(strides)), self.device)

    def as_strided(self, shape: Sequence[Size], strides: Sequence[Size]) -> "Buffer":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def from_byte(self, first: Size) -> "Buffer":
        """`self[..., first:]`, of bytes."""
        return replace(self, shape=(*self.shape[:-1], self.shape[-1] - first), first_byte=first)

    def permute(self, *axes: int) -> "Buffer":
        return self.as_strided([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def view(self, dtype: torch.dtype) -> "Buffer":
        """The same bytes in another dtype. For one of another width, the last axis must have a stride of 1."""
        if (old := self.dtype.itemsize) == (new := dtype.itemsize):
            return replace(self, dtype=dtype)

        def counted(n: Size) -> Size:
            return n * (old // new) if old > new else n // (new // old)

        shape, strides = (*self.shape[:-1], counted(self.shape[-1])), (*map(counted, self.strides[:-1]), 1)
        return replace(self, dtype=dtype, shape=shape, strides=strides)


# A problem's fields are declared as tensors, and hold buffers while it is planned.
Array = Tensor | Buffer
Arrays = dict[str, Array]  # by name


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] if shape[axis] > 0 else 1)
    return tuple(strides)
