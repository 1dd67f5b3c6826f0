"""mamba-ssm's functions, layers and language model. Parameters have its names, so its checkpoints load."""

from seqmix.compat.mamba_ssm.layers import Mamba, Mamba2
from seqmix.compat.mamba_ssm.models import MambaConfig, MambaLMHeadModel
from seqmix.compat.mamba_ssm.selective import mamba_inner_fn, selective_scan_fn
from seqmix.compat.mamba_ssm.ssd import (
    RMSNorm,
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
    rmsnorm_fn,
    selective_state_update,
)

__all__ = [
    "Mamba",
    "Mamba2",
    "MambaConfig",
    "MambaLMHeadModel",
    "RMSNorm",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]
