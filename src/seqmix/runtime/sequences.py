"""Packed batches on the host: sequence i holds the tokens from cu_seqlens[i] up to cu_seqlens[i + 1]."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from seqmix.runtime.plans.buffers import Array


def count(batch: int, cu_seqlens: Array | None) -> int:
    """The number of sequences in a dense or packed batch."""
    return batch if cu_seqlens is None else cu_seqlens.shape[0] - 1


def tile_ids(batch: int, length: int, cu_seqlens: Array | None, tile: int) -> int:
    """A bound on the number of tiles in all sequences that needs no look at the boundaries.

    A dense sequence has ceil(length / tile) tile ids. Packed sequence i starts at tile id cu_seqlens[i] // tile + i,
    which leaves room for all its tiles and gives an empty sequence one tile id too.
    """
    if cu_seqlens is None:
        return batch * ((length + (tile - 1)) // tile)
    return length // tile + cu_seqlens.shape[0] - 1 if cu_seqlens.shape[0] > 1 else 0


def check_boundaries(name: str, cu_seqlens: Tensor | None, total: int) -> None:
    """Refuse bad boundaries on the CPU. Reading them from a GPU would stall it, so there they are clamped."""
    if cu_seqlens is None or not cu_seqlens.is_cpu:
        return
    for i, (before, value) in enumerate(pairwise([0, *cu_seqlens.tolist()])):
        if not before <= value <= total:
            raise ValueError(f"{name} must rise from 0 or more to at most {total} tokens, got {name}[{i}] = {value}")


def rows(batch: int, alone: bool) -> list[slice]:
    """A dense batch whole, or each sequence `alone`: PyTorch's kernels round differently for different batch sizes."""
    return [slice(i, i + 1) for i in range(batch)] if alone else [slice(0, batch)]


def by_length(*packings: tuple[Tensor, int], alone: bool = False) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Regroup packed sequences into dense batches of equal length, or each sequence `alone`.

    Each packing is (cu_seqlens, total tokens). Yields the numbers [n] of a batch's sequences, and for each packing
    their token indices [n, length]. This reads the boundaries on the host.
    """
    bounds = [cu_seqlens.long().clamp(0, total).cummax(0).values for cu_seqlens, total in packings]
    groups = defaultdict(list)
    for number, lengths in enumerate(zip(*(b.diff().tolist() for b in bounds))):
        groups[lengths, number if alone else 0].append(number)
    device = bounds[0].device
    for (lengths, _), members in groups.items():
        numbers = torch.tensor(members, device=device)
        yield numbers, [b[numbers, None] + torch.arange(n, device=device) for b, n in zip(bounds, lengths)]
