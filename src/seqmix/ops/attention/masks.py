"""The groups of arguments that say which keys a query sees."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from seqmix.ops.attention.block_mask import BlockMask
from seqmix.runtime import checks

# A side of the window that no sequence reaches. Sums of it with two lengths still fit in 32 bits.
UNLIMITED = 2**29
_LONGEST_UNCUT = 4096
WindowSize = int | tuple[int | None, int | None] | None


@dataclass(kw_only=True, eq=False)
class Window:
    """Query i sees the keys from c - left to c + right, where c = i + keys - queries."""

    left: int
    right: int

    @staticmethod
    def checked(window: WindowSize, causal: bool) -> "Window":
        if window is None:
            return _CAUSAL if causal else _WHOLE
        left, right = checked_window(window)
        return Window(left=left, right=0 if causal else right)


_CAUSAL, _WHOLE = Window(left=UNLIMITED, right=0), Window(left=UNLIMITED, right=UNLIMITED)


@dataclass(kw_only=True, eq=False)
class Mask:
    """The masks that are tensors."""

    key_ranges: Tensor | None = None  # [batch, queries, 2], along the time axis of k
    key_mask: Tensor | None = None  # [batch, keys]
    blocks: Tensor | None = None  # [1 or sequences, 1 or heads, query blocks, key blocks]
    block_queries: int = 0
    block_keys: int = 0

    def check(self, q: Tensor, k: Tensor) -> None:
        if self.ranged:
            checks.check_integers("key_ranges", self.key_ranges, q.device, "[batch, queries, 2]", (*q.shape[:2], 2))
            checks.check_booleans("key_mask", self.key_mask, q.device, "[batch, keys]", k.shape[:2])

    def set_blocks(self, block_mask: BlockMask, q: Tensor, keys: int, count: int, packed: bool) -> None:
        if not isinstance(block_mask, BlockMask):
            raise TypeError(f"block_mask must be a seqmix.BlockMask, got {type(block_mask).__name__}")
        blocks, (rows, columns) = block_mask.blocks, block_mask.block_shape
        checks.check_tensor("block_mask", blocks, q.device)
        blocks = blocks[(None,) * (4 - blocks.dim())]
        shape = blocks.shape
        needed = (count, q.shape[2], (q.shape[1] + rows - 1) // rows, (keys + columns - 1) // columns)
        shared_or_own = (shape[0] == 1 or shape[0] == count) and (shape[1] == 1 or shape[1] == needed[1])
        if not shared_or_own or not (packed or shape[2:] == needed[2:]):
            raise ValueError(
                f"block_mask must have shape [sequences, heads, query blocks, key blocks] = {list(needed)}, "
                f"whose first two sizes may be 1 or absent, got {list(block_mask.blocks.shape)}"
            )
        self.blocks, self.block_queries, self.block_keys = blocks, rows, columns

    @property
    def ranged(self) -> bool:
        """Whether the kernels need the tables of triton/ranges.py."""
        return self.key_ranges is not None or self.key_mask is not None

    def block_shape(self, queries: int, keys: int) -> tuple[int, int]:
        """The blocks' sizes, or zeros. Tiles are listed for whole blocks, so one far past the batch is cut."""
        return _cut(int(self.block_queries), queries), _cut(int(self.block_keys), keys)


NO_MASK = Mask()


def checked_window(window: Any) -> tuple[int, int]:
    if window is None:
        return UNLIMITED, UNLIMITED
    sides = (window - 1, window - 1) if checks.is_integer(window) and window > 0 else window
    if isinstance(sides, (tuple, list)) and len(sides) == 2:
        left, right = (-1 if side is None else side for side in sides)
        if checks.is_integer(left) and checks.is_integer(right) and left >= -1 and right >= -1:
            return _side(left), _side(right)
    raise ValueError(f"window must be a positive integer, or (left, right) of integers >= -1 or None, got {window!r}")


def _side(keys: int) -> int:
    return UNLIMITED if keys < 0 else min(checks.checked_integer("window", keys + 0, 0, None), UNLIMITED)


def _cut(block: int, length: int) -> int:
    bound = _LONGEST_UNCUT
    while bound < block and bound < length:
        bound *= 2
    return min(block, bound)
