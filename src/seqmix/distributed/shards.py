"""Where the ranks' shards lie among the sequences."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqmix.runtime import checks, sequences

Group = dist.ProcessGroup | None


def checked_lengths(x: Tensor, time: int, group: Group, given: Sequence[int] | None) -> list[int]:
    """Each rank's number of tokens."""
    if not dist.is_initialized() or (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"group must be an initialised process group that holds this rank, got {group}")
    size, own = dist.get_world_size(group), x.shape[time]
    if given is None:
        lengths = x.new_empty((size, 1), dtype=torch.int64)
        dist.all_gather(list(lengths), lengths.new_full((1,), own), group)
        return lengths.flatten().tolist()
    if len(given) != size or given[rank] != own or not all(isinstance(n, int) and n >= 0 for n in given):
        raise ValueError(f"shard_lengths must have {size} lengths, with {own} for rank {rank}, got {given}")
    return list(given)


def without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """The options less those named, which must be None or False."""
    for name in names:
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"{name} must be left out when sequences are split across ranks, got one")
    return {name: x for name, x in options.items() if name not in names}


class Shards:
    """Rank r holds the tokens from `cuts[r]` up to `cuts[r + 1]`. A dense batch has one pair of `bounds`."""

    def __init__(
        self, x: Tensor, time: int, group: Group, cu_seqlens: Tensor | None, lengths: Sequence[int] | None
    ) -> None:
        if cu_seqlens is not None:
            checks.check_tensor("cu_seqlens", cu_seqlens)
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, cu_seqlens.device, x.shape[0])
            cu_seqlens = cu_seqlens.cpu()
        self.lengths = checked_lengths(x, time, group, lengths)
        self.group, self.rank, self.device = group, dist.get_rank(group), x.device
        self.cuts, self.packed = [0, *accumulate(self.lengths)], cu_seqlens is not None
        sequences.check_boundaries("cu_seqlens", cu_seqlens, self.cuts[-1])
        self.bounds = [0, self.cuts[-1]] if cu_seqlens is None else cu_seqlens.tolist()

    def crossing(self, cut: int) -> range:
        """The tokens of the sequence that lies on both sides of `cuts[cut]`. Empty if there is none."""
        after = bisect_right(self.bounds, self.cuts[cut])
        inside = 0 < after < len(self.bounds) and self.bounds[after - 1] < self.cuts[cut]
        return range(self.bounds[after - 1], self.bounds[after]) if inside else range(0)

    def within(self, token: int, rank: int) -> int:
        """A token's place in a rank's shard, or the nearer end of it."""
        return min(max(token - self.cuts[rank], 0), self.lengths[rank])

    def own_boundaries(self) -> Tensor | None:
        """Of the parts of sequences that this rank holds."""
        own = sorted({self.within(token, self.rank) for token in self.bounds})
        return torch.tensor(own, dtype=torch.int32, device=self.device) if self.packed else None
