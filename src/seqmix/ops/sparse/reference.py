"""The definition of sparse attention: attention under the mask that the indices spell."""

import torch
from torch import Tensor


def mask_of(indices: Tensor, keys: int, block: int, visible: Tensor) -> Tensor:
    """[groups, queries, keys] for one sequence, whose query t sees `visible[t]` keys."""
    key = torch.arange(keys, device=indices.device)
    is_named = torch.zeros(*indices.shape[:2], keys // block + 2, dtype=torch.bool, device=indices.device)
    is_named.scatter_(2, indices.long() % is_named.shape[2], True)
    return (is_named[..., key // block] & (key < visible[:, None, None])).transpose(0, 1)
