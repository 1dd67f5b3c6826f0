"""The functions of flash-attn 2, and those of FlashAttention 1.

With `return_attn_probs` each returns (output, log-sum-exp, probabilities). The probabilities are
[sequences, heads, queries, keys], normalised, and negative where dropped. Without dropout they are computed only if
they are read. Maximum lengths are hints, and ignored.

The packed-tensor variants take the later arguments of the plain ones, by position or by name.
"""

from seqmix.compat.flash_attn.first_release import (
    flash_attn_unpadded_func,
    flash_attn_unpadded_kvpacked_func,
    flash_attn_unpadded_qkvpacked_func,
    flash_blocksparse_attn_func,
)
from seqmix.compat.flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_blocksparse_attn_func",
]
