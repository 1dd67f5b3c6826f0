"""Packed batches on the host: sequence i holds the tokens from cu_seqlens[i] up to cu_seqlens[i + 1].

Valid boundaries never fall, and lie on the time axis. A tail of -1 or 0 may follow them, as where a list is padded for
a CUDA graph, and stands for empty sequences. Back ends only see *canonical* boundaries, whose tail repeats the last
real one. Invalid boundaries raise on the CPU. On a GPU they become all zeros, and every result of the call is NaN.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime.plans.buffers import Array

INVALID = -2  # as a boundary or an index, it makes an operator give NaN


class Packing(NamedTuple):
    """One list of boundaries in a problem."""

    field: str  # the problem's field that holds it
    total: int  # the length of the time axis that it divides
    time_axes: dict[str, int]  # of each result that it divides, and of each such argument's gradient
    longest: int | None = None  # the most tokens that a sequence may have


def packings(cu_seqlens: Array | None, total: int, time_axes: dict[str, int]) -> list[Packing]:
    """Those of a problem whose only boundaries are `cu_seqlens`."""
    return [] if cu_seqlens is None else [Packing("cu_seqlens", total, time_axes)]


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


def canonical(cu_seqlens: Tensor) -> Tensor:
    """The boundaries as int64, with a padded tail turned into empty sequences. This does not wait for a GPU."""
    return cu_seqlens.long().clamp(min=0).cummax(0).values


def is_valid(cu_seqlens: Tensor, total: int | Tensor) -> Tensor:
    """As a boolean on the boundaries' device."""
    rising, is_padding = canonical(cu_seqlens), (cu_seqlens == 0) | (cu_seqlens == -1)
    padding_ahead = (~is_padding).flip(0).cumsum(0).flip(0) == 0
    return ((cu_seqlens == rising) | padding_ahead).all() & (rising[-1] <= total)


def check_boundaries(name: str, cu_seqlens: Tensor, total: int) -> None:
    """Refuse invalid boundaries. This reads them on the host."""
    bounds = cu_seqlens.tolist()
    while bounds and bounds[-1] in (0, -1):
        bounds.pop()
    for i, (before, value) in enumerate(pairwise([0, *bounds])):
        if not before <= value <= total:
            raise ValueError(f"{name} must rise from 0 or more to at most {total} tokens, got {name}[{i}] = {value}")


def checked(name: str, cu_seqlens: Tensor, total: int) -> Tensor:
    """Canonical boundaries, for code that computes with them itself. Invalid ones raise, or else are all INVALID."""
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
        check_boundaries(name, cu_seqlens, total)
    return torch.where(is_valid(cu_seqlens, total), canonical(cu_seqlens), INVALID)


def owners(cu_seqlens: Tensor, total: int) -> Tensor:
    """Each token's sequence. Padding counts towards the first sequence or the last."""
    return torch.searchsorted(canonical(cu_seqlens)[1:-1], torch.arange(total, device=cu_seqlens.device), right=True)


def check_packings(problem: Any) -> None:
    for packing in problem.packings:
        check_boundaries(packing.field, getattr(problem, packing.field), packing.total)


def with_canonical_boundaries(problem: Any) -> tuple[Any, bool]:
    """The problem as an eager back end takes it, and whether its boundaries were valid."""
    bounds, valid = {}, True
    for field, total, _, longest in problem.packings:
        bounds[field] = canonical(getattr(problem, field))
        valid &= bool(is_valid(getattr(problem, field), total))
        valid &= longest is None or bool((bounds[field].diff() <= longest).all())
    return (
        dataclasses.replace(problem, **{name: x * valid for name, x in bounds.items()}) if bounds else problem
    ), valid


def spoiled(results: list[Tensor]) -> list[Tensor]:
    """Filled in place with what says that a call was invalid."""
    return [x.fill_(torch.nan if x.is_floating_point() else INVALID) for x in results]


def rows(batch: int, alone: bool) -> list[slice]:
    """A dense batch whole, or each sequence `alone`: PyTorch's kernels round differently for different batch sizes."""
    return [slice(i, i + 1) for i in range(batch)] if alone else [slice(0, batch)]


def by_length(*bounds: Tensor, alone: bool = False) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Regroup packed sequences into dense batches of equal length, or each sequence `alone`.

    Yields the numbers [n] of a batch's sequences, and for each list of canonical boundaries their token indices
    [n, length]. This reads the boundaries on the host.
    """
    groups = defaultdict(list)
    for number, lengths in enumerate(zip(*(b.diff().tolist() for b in bounds))):
        groups[lengths, number if alone else 0].append(number)
    device = bounds[0].device
    for (lengths, _), members in groups.items():
        numbers = torch.tensor(members, device=device)
        yield numbers, [b[numbers, None] + torch.arange(n, device=device) for b, n in zip(bounds, lengths)]
