"""Fast kernels for hybrid language models: exact attention, the delta rule, linear attention and the gated scan."""

import importlib
from types import ModuleType

from seqmix.chunked.pending import pending_bytes
from seqmix.ops.attention.api import attention
from seqmix.ops.attention.block_mask import BlockMask
from seqmix.ops.attention.step_api import attention_step
from seqmix.ops.beta.api import beta_sigmoid
from seqmix.ops.conv.api import causal_conv, causal_conv_step
from seqmix.ops.delta.api import delta_rule, delta_rule_step
from seqmix.ops.indexer.api import indexer_loss
from seqmix.ops.linear.api import linear_attention, linear_attention_step
from seqmix.ops.norm.api import gated_rms_norm
from seqmix.ops.scan.api import scan
from seqmix.ops.select.api import select_keys
from seqmix.ops.selective.api import selective_scan, selective_scan_step
from seqmix.ops.sparse.api import sparse_attention, sparse_attention_step
from seqmix.runtime.explain import explain
from seqmix.runtime.warming import warm_up

__version__ = "0.3.0"
__all__ = [
    "BlockMask",
    "attention",
    "attention_step",
    "beta_sigmoid",
    "causal_conv",
    "causal_conv_step",
    "delta_rule",
    "delta_rule_step",
    "explain",
    "gated_rms_norm",
    "indexer_loss",
    "linear_attention",
    "linear_attention_step",
    "pending_bytes",
    "scan",
    "select_keys",
    "selective_scan",
    "selective_scan_step",
    "sparse_attention",
    "sparse_attention_step",
    "warm_up",
]


def __getattr__(name: str) -> ModuleType:
    """The subpackages load at first use."""
    if name in ("compat", "distributed", "hf", "nn"):
        return importlib.import_module(f"seqmix.{name}")
    raise AttributeError(f"module 'seqmix' has no attribute {name!r}")
