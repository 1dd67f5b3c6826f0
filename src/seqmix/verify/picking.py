"""What the entries of indexed attention share: random picks, and each query's sequence by the definition."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.verify.cases import Maker
from seqmix.verify.oracle import spans_of

_BAND = 1024  # queries


class Run(NamedTuple):
    """Queries that share a sequence."""

    row: int
    queries: slice
    keys: slice
    visible: Tensor  # [queries]


def runs(
    q: Tensor, keys: int, cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None, key_ranges: Tensor | None,
    stride: int = 1, causal: bool = True,
) -> Iterator[Run]:  # fmt: skip
    if key_ranges is not None:
        for row, ranges in enumerate(key_ranges.clamp(0, keys).tolist()):
            for t, (first, end) in enumerate(ranges):
                yield Run(
                    row, slice(t, t + 1), slice(first, keys), torch.tensor([max(end - first, 0)], device=q.device)
                )
        return
    pairs = [(row, slice(0, q.shape[1]), slice(0, keys)) for row in range(len(q))]
    if cu_seqlens is not None:
        if cu_seqlens_k is None:
            cu_seqlens_k = cu_seqlens if stride == 1 else F.pad((cu_seqlens.diff() // stride).cumsum(0), (1, 0))
        pairs = [(0, *pair) for pair in zip(spans_of(cu_seqlens), spans_of(cu_seqlens_k))]
    for row, own, own_keys in pairs:
        queries, count = own.stop - own.start, own_keys.stop - own_keys.start
        tokens = min(queries, (count + 1) * stride - 1) if queries > (count - 1) * stride else count * stride
        seen = torch.arange(tokens - queries + 1, tokens + 1, device=q.device) // stride
        yield Run(row, own, own_keys, seen.clamp(0, count) if causal else torch.full_like(seen, count))


def random_picks(make: Maker, candidates: Tensor, groups: int, count: int, keeps_last: bool = False) -> Tensor:
    """[batch, queries, groups, count] as `select_keys` lists them, from `candidates` [batch, queries]."""
    width, found = max(int(candidates.max()) if candidates.numel() else 0, count), []
    for own in candidates.flatten().split(_BAND):
        number = torch.arange(width, device=make.device)
        draws = torch.rand(len(own), groups, width, generator=make.generator, device=make.device)
        draws += keeps_last & (number == own[:, None, None] - 1)
        best = draws.masked_fill(number >= own[:, None, None], -1).topk(count)
        picks = best.indices.masked_fill(best.values < 0, width).sort().values
        found.append(picks.masked_fill(picks == width, -1).int())
    return torch.cat(found).view(*candidates.shape, groups, count)


def visible_keys(q: Tensor, all_runs: Sequence[Run]) -> Tensor:
    """[batch, queries]."""
    visible = torch.zeros(q.shape[:2], dtype=torch.long, device=q.device)
    for run in all_runs:
        visible[run.row, run.queries] = run.visible
    return visible


def sequence_ranges(make: Maker, batch: int, queries: int, keys: int) -> Tensor:
    """`key_ranges` as of causal sequences that begin anywhere in a row."""
    end = torch.arange(keys - queries + 1, keys + 1, device=make.device).expand(batch, -1)
    begins = make.normal(batch, queries) > 2
    return torch.stack([torch.where(begins, end - 1, 3).cummax(1).values, end], 2)
