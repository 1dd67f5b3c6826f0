"""What is checked on the host before ranks work together. These are operators, so compiled code checks it too."""

import warnings
import zlib
from itertools import accumulate

import torch
from torch import Tensor

from seqmix.distributed.collectives import gather
from seqmix.runtime import sequences
from seqmix.runtime.effects import Collective, Effect


@Collective
def exchange_lengths(
    tensors: list[Tensor], names: str, time: int, flags: str, cu_seqlens: Tensor | None, given: list[int] | None,
    ranks: int, group: str,
) -> Tensor:  # fmt: skip
    """Each rank's number of tokens, on the CPU. If the ranks' calls differ in anything else, all of them raise.

    `tensors` have their tokens along the axis `time`, and `names` lists them. `flags` lists the options that are on.
    """
    boundaries = None if cu_seqlens is None else cu_seqlens.cpu()
    listed = ", ".join(names.split())
    facts = {
        "the function and its options must be the same": flags,
        f"{listed} must have the same dtype": [x.dtype for x in tensors],
        f"{listed} must have the same shape, apart from time,": [
            [*x.shape[:time], *x.shape[time + 1 :]] for x in tensors
        ],
        "cu_seqlens must be the boundaries in the whole, and so the same": None
        if boundaries is None
        else boundaries.tolist(),
        "shard_lengths must be the same": given,
    }
    own = [tensors[0].shape[time], *(zlib.crc32(repr(fact).encode()) for fact in facts.values())]
    lengths, *checksums = gather(torch.tensor(own, device=tensors[0].device), ranks, group).T.tolist()
    for (rule, fact), found in zip(facts.items(), checksums):
        if len(set(found)) > 1:
            other = next(rank for rank, x in enumerate(found) if x != zlib.crc32(repr(fact).encode()))
            raise ValueError(f"{rule} on every rank, got {fact} here and something else on rank {other}")
    if given is not None and given != lengths:
        raise ValueError(f"shard_lengths must be each rank's number of tokens, {lengths}, got {given}")
    if boundaries is not None and cu_seqlens is not boundaries:
        _check_boundaries(boundaries, lengths)
    return torch.tensor(lengths, device="cpu")


@Effect
def place_boundaries(cu_seqlens: Tensor, lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The sequences' canonical boundaries and the shards', as int64 on `device`. Nothing waits for it.

    Invalid boundaries that lie on a GPU all become `sequences.INVALID`.
    """
    if cu_seqlens.is_cpu:
        _check_boundaries(cu_seqlens, lengths)
    # A graph would keep reading the host's copy of the cuts, so they are filled in one by one.
    cuts = torch.zeros(len(lengths) + 1, dtype=torch.int64, device=device)
    for rank, end in enumerate(accumulate(lengths), 1):
        cuts[rank].fill_(end)
    return sequences.checked("cu_seqlens", cu_seqlens, sum(lengths)).to(device, non_blocking=True), cuts


def _check_boundaries(cu_seqlens: Tensor, lengths: list[int]) -> None:
    total, end = sum(lengths), int(cu_seqlens.max())
    sequences.check_boundaries("cu_seqlens", cu_seqlens, total)
    if end <= total - next((n for n in reversed(lengths) if n), 0) < total:
        warnings.warn(
            f"cu_seqlens ends at token {end} of {total}, so the last shard is all padding and gives zeros. "
            "It must hold the boundaries in the whole, not in this rank's shard",
            stacklevel=2,
        )


@exchange_lengths.register_fake
def _(
    tensors: list[Tensor], names: str, time: int, flags: str, cu_seqlens: Tensor | None, given: list[int] | None,
    ranks: int, group: str,
) -> Tensor:  # fmt: skip
    return torch.empty(ranks, dtype=torch.int64, device="cpu")


@place_boundaries.op.register_fake
def _(cu_seqlens: Tensor, lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    bounds = torch.empty(cu_seqlens.shape, dtype=torch.int64, device=device)
    return bounds, bounds.new_empty(len(lengths) + 1)
