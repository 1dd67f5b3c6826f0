"""Rotary embeddings, which pair a head's two halves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.nn.parts import Layout
from seqmix.runtime import checks, sequences


def check_base(base: float | None) -> None:
    if base is not None and checks.check_number("rotary_base", base) <= 0:
        raise ValueError(f"rotary_base must be positive, or None, got {base}")


def positions(x: Tensor, layout: Layout, lengths: Tensor | None) -> Tensor:
    """Each token's position in its sequence, after `lengths` earlier ones: [1 or batch, time]."""
    tokens, bounds = torch.arange(x.shape[1], device=x.device)[None], layout["cu_seqlens"]
    if (shards := layout.get("shard_lengths")) is not None:
        tokens, bounds = tokens + shards.first_token, shards.bounds
    if bounds is None:
        return tokens if lengths is None else tokens + lengths[:, None]
    bounds = sequences.canonical(bounds)
    origins = bounds if lengths is None else bounds - F.pad(lengths, (0, 1))
    return tokens - origins[(torch.bucketize(tokens, bounds, right=True) - 1).clamp(min=0)]


def rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    dtype, size = torch.promote_types(x.dtype, torch.float32), x.shape[-1]
    angles = positions[..., None, None] * base ** (torch.arange(0, size, 2, device=x.device, dtype=dtype) / -size)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
