"""The group of arguments that describe a cache of keys and values, and what a step appends to it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks, overlap, sequences, slots

FP8 = torch.float8_e4m3fn
_TWO_SCALES = "v_scale must be None or k_scale to append where v_cache is a view of k_cache, got another"


class Scale(NamedTuple):
    """Of a cache in 8 bits."""

    values: Tensor | None  # [1 or key heads]
    factor: float  # which serves if there are no values

    def of(self, head: int) -> Tensor | float:
        return self.factor if self.values is None else self.values[head % len(self.values)].float()


@dataclass(kw_only=True, eq=False)
class KVCache:
    """A contiguous cache is a paged one with one page for each sequence."""

    k: Tensor | None  # the new keys and values, if any
    v: Tensor | None
    k_cache: Tensor  # [pages, page size, key heads, dim]
    v_cache: Tensor
    lengths: Tensor  # where each sequence's cached keys end
    starts: Tensor | None  # and where they begin
    pages: Tensor | None  # [sequences, pages], or None for each sequence's own number
    paged: bool  # else `pages` holds the caller's slots
    k_scale: Tensor | None = None  # [1 or key heads]
    v_scale: Tensor | None = None
    k_factor: float = 1.0  # a scale that was given as a number
    v_factor: float | None = None  # None if `v_scale` was not given in either form

    def is_one_for_each(self, rows: int) -> bool:
        """Whether each of so many rows has the slot of its own number, and there is no other."""
        return self.pages is None and self.k_cache.shape[0] == rows

    @property
    def table_width(self) -> int:
        return 1 if self.pages is None else self.pages.shape[1]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k_cache.shape[1] * self.table_width

    @property
    def appended(self) -> int:
        """The length of the new keys' time axis."""
        return 0 if self.k is None else self.k.shape[1]

    @property
    def values_lie_in_keys(self) -> bool:
        """Whether `v_cache` is the first channels of `k_cache`, as in latent attention."""
        return self.v_cache.shape[3] <= self.k_cache.shape[3] and overlap.starts_alike(self.k_cache, self.v_cache)

    @property
    def key_scale(self) -> Scale:
        return Scale(self.k_scale, self.k_factor)

    @property
    def value_scale(self) -> Scale:
        if self.v_factor is not None:
            return Scale(self.v_scale, self.v_factor)
        return self.key_scale if self.k_cache.dtype == FP8 and self.values_lie_in_keys else Scale(None, 1.0)

    @property
    def written(self) -> list[Tensor]:
        return [] if self.k is None else [self.k_cache, self.v_cache]

    def check_tensors(self, q: Tensor, max_key_size: int, max_value_size: int) -> None:
        k_cache, v_cache = self.k_cache, self.v_cache
        for name, cache, max_size in (("k_cache", k_cache, max_key_size), ("v_cache", v_cache, max_value_size)):
            checks.check_tensor(name, cache, q.device)
            if cache.dtype != (FP8 if k_cache.dtype == FP8 else q.dtype):
                raise TypeError(f"{name} must have the dtype of q, {q.dtype}, or both caches {FP8}, got {cache.dtype}")
            if cache.dim() != 4 or min(cache.shape[1:]) == 0 or cache.shape[3] > max_size:
                needed = f"[slots, capacity, heads, dim <= {max_size}]"
                raise ValueError(f"{name} must have shape {needed}, got {list(cache.shape)}")
            if self.v is not None:
                checks.check_writable(name, cache)
        (heads, size), rows = (v_cache if self.v is None else self.v).shape[2:], k_cache.shape[:2]
        checks.check_shape("k_cache", k_cache, "[slots, capacity, key heads, D]", (*rows, heads, q.shape[3]))
        checks.check_shape("v_cache", v_cache, "[slots, capacity, key heads, DV]", (*rows, heads, size))
        if q.shape[2] % heads != 0:
            raise ValueError(f"q must have a multiple of the cache's {heads} heads, got {q.shape[2]}")

    def check_table(self, count: int, own_slots: Tensor | None) -> None:
        """Check the indices of `count` sequences, and make the caller's `own_slots` a table of one page each."""
        device = self.k_cache.device
        checks.check_tensor("lengths", self.lengths, device)
        for name, indices in (("lengths", self.lengths), ("starts", self.starts), ("slots", own_slots)):
            checks.check_integers(name, indices, device, "[sequences]", (count,))
        if self.pages is not None:
            checks.check_tensor("pages", self.pages, device)
            shape = count, *self.pages.shape[-1:]
            checks.check_integers("pages", self.pages, device, "[sequences, most pages]", shape)
            if own_slots is not None:
                raise ValueError("slots must be None for a paged cache, got both slots and pages")
        elif own_slots is not None:
            self.pages = own_slots[:, None]
        elif self.k_cache.shape[0] < count:
            raise ValueError(f"k_cache must have a slot for each of {count} sequences, got {self.k_cache.shape[0]}")

    def set_scales(self, k_scale: float | Tensor | None, v_scale: float | Tensor | None) -> None:
        if k_scale is not None:
            self.k_scale, self.k_factor = _checked_scale("k_scale", k_scale, self.k_cache)
        if v_scale is not None:
            self.v_scale, self.v_factor = _checked_scale("v_scale", v_scale, self.v_cache)

    def check_extent(self) -> None:
        checks.check_extent("k_cache", 0, self.capacity)
        checks.check_extent("k", 0, self.appended)
        if self.k is not None and self.v is not None and overlap.may_overlap(self.k_cache, self.v_cache):
            # One cache can hold keys and values only if the values are the keys' first channels.
            if not (overlap.starts_alike(self.k_cache, self.v_cache) and overlap.starts_alike(self.k, self.v)):
                rule = "must not share memory with k_cache unless v is a view of k in the same way"
                raise ValueError(f"v_cache {rule}, got one that does")
            keys, values = self.key_scale, self.value_scale
            if (keys.values is None) != (values.values is None) or keys.factor != values.factor:
                raise ValueError(_TWO_SCALES)

    def check_values(self, q: Tensor, cu_seqlens: Tensor | None, left: int) -> None:
        """On the CPU. A query sees at most `left` keys before its own."""
        for name, scales in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if scales is not None and not ((scales > 0) & scales.isfinite()).all():
                raise ValueError(f"{name} must be positive and finite, got {scales.tolist()}")
        if self.k is not None and self.k_scale is not None and self.v_scale is not None and self.values_lie_in_keys:
            if (self.k_scale != self.v_scale).any():
                raise ValueError(_TWO_SCALES)
        queries = torch.full_like(self.lengths, q.shape[1])
        if cu_seqlens is not None:
            queries = sequences.canonical(cu_seqlens).diff()
        new = queries * (self.k is not None) if cu_seqlens is not None else torch.full_like(queries, self.appended)
        if ((self.lengths < 0) | (self.lengths > self.capacity - new)).any():
            limits = f"at least 0, and leave room for {new.tolist()} more keys in a cache of {self.capacity}"
            raise ValueError(f"lengths must be {limits}, got {self.lengths.tolist()}")
        if self.pages is not None:
            self._check_pages(self.pages, "pages" if self.paged else "slots", queries[:, None], new[:, None], left)

    def _check_pages(self, pages: Tensor, name: str, queries: Tensor, new: Tensor, left: int) -> None:
        """A sequence with no page at all is padding. Pages that no query sees may have been freed."""
        (count, page_size), lengths = self.k_cache.shape[:2], self.lengths[:, None]
        ends = torch.where(queries + new > 0, lengths + new, 0)
        seen = (ends - queries - left).clamp(min=0 * ends if self.starts is None else self.starts[:, None])
        firsts = torch.arange(pages.shape[1]) * page_size
        slots.check_range(name, pages[firsts < ends], count)
        live = (pages >= 0).any(1, keepdim=True)
        used = live & (firsts < ends) & (firsts + page_size > seen.minimum(lengths))
        if (pages[used] < 0).any():
            row, column = (used & (pages < 0)).nonzero()[0].tolist()
            got = f"{name}[{row}, {column}] = {pages[row, column]}"
            raise ValueError(f"{name} must name a page for all keys in use, got {got}")
        rows, tokens = (torch.arange(int(new.max())) < new * live).nonzero(as_tuple=True)
        positions = self.lengths[rows] + tokens
        places = pages[rows, positions // page_size].long() * page_size + positions % page_size
        places, counts = places.unique(return_counts=True)
        if (counts > 1).any():
            shared = int(places[counts > 1][0]) // page_size
            raise ValueError(f"{name} must give each new key a place of its own, got {shared} for two of them")


def _checked_scale(name: str, scale: float | Tensor, cache: Tensor) -> tuple[Tensor | None, float]:
    """As a tensor with one axis, and a number."""
    if cache.dtype != FP8:
        raise ValueError(f"{name} needs a cache in {FP8}, got {cache.dtype}")
    if isinstance(scale, Tensor):
        checks.check_optional(name, scale, cache.device, "[], [1] or [key heads]", (), (1,), cache.shape[2:3])
        return scale.reshape(-1), 1.0
    if checks.check_number(name, scale) < checks.SMALLEST:
        raise ValueError(f"{name} must be positive, got {scale}")
    return None, float(scale)
