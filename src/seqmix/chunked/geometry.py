"""The sizes of a chunked recurrence."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments
from seqmix.runtime.plans.symbols import Size

NORM_EPSILON = 1e-6  # of q and k


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """What kernels are compiled for. A kernel's configuration extends it."""

    key_size: int
    value_size: int
    keys: int  # the sizes as padded in scratch memory
    values: int
    chunk: int
    slices: int = 1  # into which V is cut, each of `values` channels with scratch memory of its own

    def sizes(self) -> Arguments:
        return {name: getattr(self, name) for name in Geometry.__dataclass_fields__}


class Chunks(NamedTuple):
    """Where a call's sequences lie. Scratch memory has an entry for each chunk id and value head."""

    geometry: Geometry
    batch: Size
    length: Size
    heads: Size
    cu_seqlens: Array | None

    @classmethod
    def of(cls, geometry: Geometry, p: Any) -> "Chunks":
        batch, length, heads, _ = p.v.shape
        return cls(geometry, batch, length, heads, p.cu_seqlens)

    @property
    def sequences(self) -> int:
        return sequences.count(self.batch, self.cu_seqlens)

    @property
    def entries(self) -> int:
        return self.tile_ids(self.geometry.chunk) * self.heads

    @property
    def layout(self) -> Arguments:
        """As kernels take it."""
        return {"cu_seqlens": self.cu_seqlens, "sequences": self.sequences, "total": self.length, "heads": self.heads}

    def tile_ids(self, tokens: int) -> int:
        """For runs of so many tokens."""
        return sequences.tile_ids(self.batch, self.length, self.cu_seqlens, tokens)

    def segments(self, segment_tokens: int | None) -> int:
        """A bound on the segments of so many tokens, or the number of whole sequences."""
        return self.sequences if segment_tokens is None else self.tile_ids(segment_tokens)
