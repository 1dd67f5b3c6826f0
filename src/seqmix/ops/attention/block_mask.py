"""`seqmix.BlockMask`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqmix.runtime import checks


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Which blocks of queries may attend to which blocks of keys.

    Blocks count from the first query and the first key of each sequence. The tensor is read anew at every call.

    Args:
        blocks: booleans [query blocks, key blocks] for all heads, [heads, ...] for each query head, or
            [sequences, heads, ...]. A leading size of 1 is shared.
        block_size: the queries and keys in a block, each a multiple of 16. One number stands for both.
    """

    blocks: Tensor
    block_size: int | tuple[int, int] = 128

    def __post_init__(self) -> None:
        checks.check_tensor("blocks", self.blocks)
        if self.blocks.dtype != torch.bool:
            raise TypeError(f"blocks must be torch.bool, got {self.blocks.dtype}")
        if not 2 <= self.blocks.dim() <= 4:
            shape = list(self.blocks.shape)
            raise ValueError(f"blocks must have 2 to 4 axes, the last two for query and key blocks, got {shape}")
        size = self.block_size
        sizes = size if isinstance(size, (tuple, list)) else (size, size)
        if len(sizes) != 2 or not all([checks.is_integer(n) and n > 0 and n % 16 == 0 for n in sizes]):  # noqa: C419
            raise ValueError(f"block_size must be a positive multiple of 16 or two of them, got {self.block_size!r}")

    @property
    def block_shape(self) -> tuple[int, int]:
        """(queries, keys) in a block."""
        size = self.block_size
        rows, columns = size if isinstance(size, (tuple, list)) else (size, size)
        return int(rows), int(columns)

    def to(self, device: torch.device | str) -> "BlockMask":
        return BlockMask(self.blocks.to(device), self.block_size)

    def to_dense(self, queries: int, keys: int) -> Tensor:
        """The mask per pair of tokens, [..., queries, keys]."""
        rows, columns = (
            torch.arange(length, device=self.blocks.device) // size
            for length, size in zip((queries, keys), self.block_shape)
        )
        return self.blocks[..., rows[:, None], columns]
