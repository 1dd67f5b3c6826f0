"""Other libraries' versions of the workloads. A peer that is not installed, or lacks a feature, is left out."""

import importlib.util

import torch
from torch.nn.attention import SDPBackend

from seqmix.bench.peers import attention, indexed, recurrences
from seqmix.bench.peers.peer import Peer
from seqmix.compat.startup.seqmix_finder import active_finder
from seqmix.verify.cases import Case

PEERS = (
    Peer("attention", "cuDNN", "torch", attention.sdpa(SDPBackend.CUDNN_ATTENTION)),
    Peer("attention", "FlashAttention-2", "torch", attention.sdpa(SDPBackend.FLASH_ATTENTION)),
    Peer("attention", "flash-attn", "flash_attn.flash_attn_interface", attention.flash_attn),
    Peer("attention", "FlashAttention-4", "flash_attn.cute", attention.flash_attention_4),
    Peer("attention", "PyTorch", "torch", attention.sdpa(SDPBackend.FLASH_ATTENTION, SDPBackend.MATH), "cpu"),
    Peer("attention_step", "FlashAttention-4", "flash_attn.cute", attention.flash_attention_4_step),
    Peer("attention_step", "FlashMLA", "flash_mla", attention.flash_mla_step),
    Peer("sparse_attention", "FlashMLA", "flash_mla", indexed.flash_mla, has_backward=False),
    Peer("sparse_attention", "cuDNN", "cudnn", indexed.cudnn_latent),
    Peer("sparse_attention", "cuDNN", "cudnn", indexed.cudnn_blocks, has_backward=False),
    Peer("select_keys", "cuDNN", "cudnn", indexed.cudnn_select),
    Peer("delta_rule", "fla", "fla", recurrences.fla),
    Peer("delta_rule", "FlashQLA", "flash_qla", recurrences.flash_qla),
    Peer("delta_rule", "FlashInfer", "flashinfer", recurrences.flashinfer, has_backward=False),
    Peer("delta_rule", "transformers", "transformers", recurrences.transformers, "cpu"),
    Peer("delta_rule_step", "FlashInfer", "flashinfer", recurrences.flashinfer_step),
    Peer("linear_attention", "mamba-ssm", "mamba_ssm", recurrences.mamba_ssm),
    Peer("linear_attention", "fla", "fla", recurrences.fla_linear),
    Peer("selective_scan", "mamba-ssm", "selective_scan_cuda", recurrences.mamba_ssm_selective),
    Peer("scan", "accelerated-scan", "accelerated_scan", recurrences.accelerated_scan),
)


def installed(case: Case, device: torch.device) -> list[Peer]:
    """Those that may serve a case."""
    if case.arguments.get("key_ranges") is not None or case.arguments.get("deterministic"):
        return []  # these are compared with seqmix's plain calls
    return [x for x in PEERS if (x.operator, x.device) == (case.operator, device.type) and _is_installed(x.module)]


def _is_installed(module: str) -> bool:
    if active_finder() is not None:  # seqmix would answer under the peers' names
        return module == "torch"
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent
        return False
