"""Where the ranks' shards lie among the sequences."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from seqmix.distributed.agreement import exchange_lengths, place_boundaries
from seqmix.runtime import checks, private, sequences

Group = dist.ProcessGroup | None


class Shards:
    """Rank r holds the tokens from `cuts[r]` up to `cuts[r + 1]`.

    Attributes:
        lengths: of the shards. Under a compiler, exchanged ones are symbols on which nothing may branch.
        bounds, cuts: on the tensors' device for a packed batch, and otherwise None.
        own: a run of sequences that holds all with a token, or an end, in this rank's shard.
    """

    def __init__(
        self, tensors: dict[str, Tensor], time: int, flags: str, group: Group, cu_seqlens: Tensor | None,
        lengths: Sequence[int] | None,
    ) -> None:  # fmt: skip
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise ValueError(f"group must be an initialised process group that holds this rank, got {group}")
        self.group: str = (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        x = next(iter(tensors.values()))
        if cu_seqlens is not None:
            checks.check_tensor("cu_seqlens", cu_seqlens)
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, cu_seqlens.device, x.shape[0])
        if lengths is not None:
            lengths = [checks.checked_integer("shard_lengths", n, 0, None) for n in lengths]
        if lengths is None or os.environ.get("SEQMIX_CHECK_RANKS") == "1":
            own = [y.detach() for y in tensors.values()]
            found = exchange_lengths(own, " ".join(tensors), time, flags, cu_seqlens, lengths, self.ranks, self.group)
            lengths = _as_sizes(found) if lengths is None else lengths
        elif len(lengths) != self.ranks or lengths[self.rank] != x.shape[time]:
            needed = f"{self.ranks} lengths, with {x.shape[time]} for rank {self.rank}"
            raise ValueError(f"shard_lengths must have {needed}, got {lengths}")
        self.lengths = [x.shape[time] if rank == self.rank else n for rank, n in enumerate(lengths)]
        self.first_token = sum(self.lengths[: self.rank])
        self.bounds, self.cuts, self.own = None, None, slice(None)
        if cu_seqlens is not None:
            self.bounds, self.cuts = place_boundaries(cu_seqlens, self.lengths, x.device)
            if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
                self.own = self._own_sequences(sequences.canonical(cu_seqlens).tolist())

    def numbers(self, seq_idx: Tensor, x: Tensor, before: int) -> Tensor:
        """Of the whole's `seq_idx`, this rank's tokens and so many before them. A row's first stands for earlier."""
        checks.check_tensor("seq_idx", seq_idx, x.device)
        if torch.compiler.is_compiling() and seq_idx.dim() == 2:
            private.assume(seq_idx.shape[1] == sum(self.lengths))
        checks.check_integers("seq_idx", seq_idx, x.device, "[batch, time in the whole]", (len(x), sum(self.lengths)))
        if self.bounds is not None:
            raise ValueError("seq_idx cannot go with cu_seqlens, got both")
        places = torch.arange(-before, x.shape[1], device=x.device) + self.first_token
        return F.pad(seq_idx, (0, 1)).index_select(1, places.clamp(min=0))

    def _own_sequences(self, bounds: list[int]) -> slice:
        end = self.first_token + self.lengths[self.rank]
        return slice(max(bisect_left(bounds, self.first_token) - 1, 0), bisect_right(bounds, end))


def find_shards(
    function: str, tensors: dict[str, Tensor], time: int, options: dict[str, Any], group: Group,
    cu_seqlens: Tensor | None, lengths: Sequence[int] | Shards | None,
) -> Shards:  # fmt: skip
    """The shards of a call. A layer finds them once, and passes them to each operator in place of their lengths."""
    if isinstance(lengths, Shards):
        return lengths
    on = [name for name in sorted(options) if options[name] is True or isinstance(options[name], Tensor)]
    return Shards(tensors, time, " ".join([function, *on]), group, cu_seqlens, lengths)


def _as_sizes(found: Tensor) -> list[int]:
    sizes = found.tolist()
    for n in sizes:
        private.assume(n >= 0)
    return sizes


def without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """The options less those named, which must be None or False."""
    for name in names:
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"{name} must be left out when sequences are split across ranks, got one")
    return {name: x for name, x in options.items() if name not in names}
