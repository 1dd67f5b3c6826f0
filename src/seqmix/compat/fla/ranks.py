"""fla's context parallelism, on `seqmix.distributed`. A context describes only its own rank's equal shard."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqmix.runtime import checks, sequences


@dataclass
class FLACPContext:
    group: dist.ProcessGroup
    cu_seqlens: Tensor  # within the shard
    cu_seqlens_cpu: Tensor
    is_first_rank: bool  # of the shard's first sequence
    is_last_rank: bool
    conv1d_kernel_size: int | None = None
    layout: str = "contiguous"


def build_cp_context(
    cu_seqlens: Tensor, group: dist.ProcessGroup, conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None, use_tf32x3_affine_chain: bool = True, layout: str = "contiguous",
) -> FLACPContext:  # fmt: skip
    """From the boundaries of the whole packed batch."""
    on_host = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).cpu()
    bounds, ranks = sequences.checked("cu_seqlens", on_host, checks.MAX_TOKENS).tolist(), dist.get_world_size(group)
    if bounds[-1] % ranks:
        raise ValueError(f"cu_seqlens must end at a multiple of the {ranks} ranks, got {bounds[-1]}")
    length = bounds[-1] // ranks
    start = length * dist.get_rank(group)
    own = torch.tensor([0, *(x - start for x in bounds if start < x < start + length), length], dtype=torch.int32)
    edges = start in bounds, start + length in bounds
    return FLACPContext(group, own.to(cu_seqlens.device), own, *edges, conv1d_kernel_size, layout)


def layout(context: Any) -> dict[str, Any]:
    """The keywords for `seqmix.distributed`. The ranks exchange their boundaries at a context's first use."""
    if (kind := getattr(context, "layout", "contiguous")) != "contiguous":
        raise ValueError(f"cp_context must have the contiguous layout, got {kind!r}")
    if not hasattr(context, "seqmix_layout"):
        shards: list[Any] = [None] * dist.get_world_size(context.group)
        dist.all_gather_object(shards, (context.cu_seqlens.tolist(), context.is_first_rank), context.group)
        bounds, start = [], 0
        for own, opens in shards:
            bounds += [start + x for x in own[not opens : -1]]
            start += own[-1]
        whole, lengths = context.cu_seqlens.new_tensor([*bounds, start]), [own[-1] for own, _ in shards]
        context.seqmix_layout = {"group": context.group, "cu_seqlens": whole, "shard_lengths": lengths}
    return context.seqmix_layout
