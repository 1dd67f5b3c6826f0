"""Fast kernels for hybrid language models: exact attention, the delta rule and the gated linear scan."""

from seqmix.ops.attention.api import attention
from seqmix.ops.attention.block_mask import BlockMask
from seqmix.ops.beta.api import beta_sigmoid
from seqmix.ops.delta.api import delta_rule
from seqmix.ops.scan.api import scan

__version__ = "0.1.0.dev0"
__all__ = ["BlockMask", "attention", "beta_sigmoid", "delta_rule", "scan"]
