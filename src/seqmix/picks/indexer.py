"""The checks of an indexer's arguments, which selection and its loss share."""

import torch.nn.functional as F
from torch import Tensor

from seqmix.runtime import checks, sequences

MAX_SIZE = 576
_MAX_RUN = 2**14  # keys of a block or of a pool, or tokens of a key


def checked_size(name: str, size: int) -> int:
    return checks.checked_integer(name, size, 1, _MAX_RUN)


def checked_inputs(q: Tensor, k: Tensor, weights: Tensor | None, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
    """After autocast, and with an axis of one head in `k`."""
    checks.check_float(names[0], q)
    checks.check_float(names[1], k, q.device)
    if q.dim() != 4 or q.shape[2] == 0 or not 0 < q.shape[3] <= MAX_SIZE:
        needed = f"[batch, queries, heads > 0, D from 1 to {MAX_SIZE}]"
        raise ValueError(f"{names[0]} must have shape {needed}, got {list(q.shape)}")
    if k.dim() != 3 or k.shape[2] != q.shape[3]:
        raise ValueError(f"{names[1]} must have shape [batch, keys, {q.shape[3]}], got {list(k.shape)}")
    q, k = checks.autocast(q, k)
    if k.dtype != q.dtype:
        raise TypeError(f"{names[1]} must have the dtype of {names[0]}, {q.dtype}, got {k.dtype}")
    checks.check_optional("weights", weights, q.device, "[batch, queries, heads]", q.shape[:3])
    return q, k[:, :, None]


def key_bounds(cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None, stride: int, q: Tensor) -> Tensor | None:
    """By default, a packed sequence has a key for each whole `stride` of its tokens."""
    if cu_seqlens is None or cu_seqlens_k is not None or stride == 1:
        return cu_seqlens_k
    checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    return F.pad((sequences.canonical(cu_seqlens).diff() // stride).cumsum(0), (1, 0))
