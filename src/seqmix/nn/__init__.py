"""Mixing layers, each from [batch, time, width] to the same shape.

All are called as `layer(x, cu_seqlens=None, cache=None)`. A cache comes from `layer.new_cache(sequences, capacity)`.
A call goes on from it and updates it in place, for a prompt or a single token alike. No gradient passes through it.
With `group=`, the sequences are split across that process group's ranks. `layer.serve(x, pool, batch)` takes a
serving engine's ragged batch.
"""

from seqmix.nn.attention import Attention
from seqmix.nn.delta import DeltaNet, GatedDeltaNet, KimiDeltaAttention
from seqmix.nn.latent import LatentAttention
from seqmix.nn.mamba import Mamba, Mamba2
from seqmix.nn.parts import Batch
from seqmix.nn.rglru import RGLRU

__all__ = [
    "RGLRU",
    "Attention",
    "Batch",
    "DeltaNet",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "LatentAttention",
    "Mamba",
    "Mamba2",
]
