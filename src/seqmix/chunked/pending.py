"""Deferred states: a slot's last tokens wait in its `pending` bytes, and its state is the one before them.

A slot's bytes hold these arrays, each by head and then by row. Zeros are a slot in which nothing waits.

    counts      for each 16 value channels of a head, so that no two programs share one: the rows that are sure to stay
                in the first byte, the drafts after them in the second, and in the third the row at which they start
    log_decay   in base 2, summed from the state on
    beta        times the key's norm
    v           what the token writes: for the delta rule, less what the state recalled
    k           as it was given

Rows are a ring, so that a program never overwrites a key that another still reads. With `deterministic`, they are the
open chunk of the training forward instead. They then start at row 0, and hold all four inputs as they were given.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks
from seqmix.runtime.plans.buffers import Array, Buffer

CHUNK = 64  # on which a deterministic slot's state lies
COUNTED_VALUES = 16
_DRAFTED = 4, 8, 16  # the tokens that a sequence may have in a call with drafts
_ALIGNMENT = 128


@dataclass(kw_only=True, eq=False)
class Deferral:
    pending: Tensor | None = None
    fold: bool = False
    deterministic: bool = False
    drafted: int = 0  # as the size of `pending` says


class Layout(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    channel_gates: bool
    drafted: int
    deterministic: bool

    @property
    def rows(self) -> int:
        return CHUNK + self.drafted if self.deterministic else 4 * self.drafted

    def arrays(self) -> dict[str, tuple[torch.dtype, int, int, int]]:
        """Each one's dtype, heads, rows and channels. Those of `v` need float32's range."""
        wide = torch.promote_types(self.dtype, torch.float32)
        return {
            "counts": (torch.int32, self.heads, 1, (self.value_size + COUNTED_VALUES - 1) // COUNTED_VALUES),
            "log_decay": (wide, self.heads, self.rows, self.key_size if self.channel_gates else 1),
            "beta": (wide, self.heads, self.rows, 1),
            "v": (self.dtype if self.dtype == torch.bfloat16 else wide, self.heads, self.rows, self.value_size),
            "k": (self.dtype, self.key_heads, self.rows, self.key_size),
        }

    def offsets(self) -> list[int]:
        """Of each array, and of the end."""
        found = [0]
        for dtype, heads, rows, channels in self.arrays().values():
            found.append(
                found[-1] + (heads * rows * channels * dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            )
        return found

    def views(self, pending: Array) -> dict[str, Any]:
        """Each array as [slots, rows, heads, channels], like a dense batch."""
        found: dict[str, Array] = {}
        pending = pending.view(torch.uint8)
        for (name, (dtype, heads, rows, channels)), offset in zip(self.arrays().items(), self.offsets()):
            shape = pending.shape[0], rows, heads, channels
            strides = pending.stride()[0] // dtype.itemsize, channels, rows * channels, 1
            bytes_on = pending.from_byte(offset) if isinstance(pending, Buffer) else pending[:, offset:]
            found[name] = bytes_on.view(dtype).as_strided(shape, strides)
        return found


def array_of(name: str) -> str:
    """In which a deterministic slot keeps an input."""
    return "beta" if name == "dt" else name


def pending_bytes(
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    channel_gates: bool = False,
    drafts: int = 0,
    deterministic: bool = False,
) -> int:
    """The size of a slot of `pending`, for `delta_rule_step` and `linear_attention_step`.

    Args:
        key_heads, value_heads, key_size, value_size: H, HV, K and V.
        dtype: that of q, k and v.
        channel_gates: whether the decay is per channel, as in KDA and GLA.
        drafts: the most that a sequence has in one call, up to 15.
        deterministic: whether the steps are.
    """
    given = {"key_heads": key_heads, "value_heads": value_heads, "key_size": key_size, "value_size": value_size}
    heads, value_heads, keys, values = [checks.checked_integer(name, n, 1, None) for name, n in given.items()]
    if dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {dtype}")
    drafts = checks.checked_integer("drafts", drafts, 0, _DRAFTED[-1] - 1)
    drafted = min([n for n in _DRAFTED if n > drafts])
    return Layout(heads, value_heads, keys, values, dtype, bool(channel_gates), drafted, bool(deterministic)).offsets()[
        -1
    ]


def drafted_by_size(layout: Layout, size: int) -> int:
    """The `drafted` that gives a slot of so many bytes."""
    sizes = []
    for drafted in _DRAFTED:
        sizes.append(layout._replace(drafted=drafted).offsets()[-1])
        if sizes[-1] == size:
            return drafted
    raise ValueError(f"pending must have pending_bytes(...) for each slot, here one of {sizes}, got {size}")


def widened(shape: tuple[int, ...], dtype: torch.dtype, size: int) -> tuple[int, int, int]:
    """For a cache that holds one tensor for each slot: a wider shape than [heads, V, K], with `size` bytes to spare."""
    (heads, values, keys), vector = shape, 16 // dtype.itemsize
    keys += (size + 16) // (heads * values * dtype.itemsize) + 1
    return heads, values, keys + -keys % vector


def split_wide(wide: Tensor, shape: tuple[int, ...], size: int) -> dict[str, Tensor]:
    """A step's `state` and `pending`, as views of slots that have the `widened` shape."""
    flat, elements = wide.flatten(1), math.prod(list(shape))
    pending = flat[:, elements + -elements % (16 // wide.element_size()) :][:, : size // wide.element_size()]
    pending = pending if wide.element_size() >= 4 else pending.view(torch.uint8)
    return {"state": flat[:, :elements].unflatten(1, shape).mT, "pending": pending}


class Counts(NamedTuple):
    sure: int = 0
    drafts: int = 0
    start: int = 0

    @classmethod
    def unpacked(cls, word: int) -> "Counts":
        return cls(word & 255, word >> 8 & 255, word >> 16)

    def packed(self) -> int:
        return self.sure | self.drafts << 8 | self.start << 16

    def kept(self, layout: Layout, accepted: int) -> int | None:
        """The rows that count. None if no call could have left these counts, or they lack the accepted drafts."""
        if layout.deterministic:
            is_valid = self.start == 0 and self.sure < CHUNK
        else:
            is_valid = 0 <= self.start < layout.rows and self.sure + self.drafts <= layout.rows - layout.drafted
        return self.sure + accepted - 1 if is_valid and 0 < accepted <= self.drafts + 1 <= layout.drafted else None
