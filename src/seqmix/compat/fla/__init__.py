"""The functions of flash-linear-attention. Its modules are in `seqmix.compat.fla.modules`.

Each recurrence returns (output, final state or None). A state is float32 [N, HV, K, V], or [N, HV, V, K] with
`state_v_first`. Hints about how to compute are accepted and ignored. Any other unknown keyword is refused by name.
"""

from seqmix.compat.fla.checkpoints import convert_layer
from seqmix.compat.fla.delta import (
    chunk_delta_rule,
    chunk_gated_delta_product,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_beta_sigmoid,
    fused_kda_gate,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from seqmix.compat.fla.linear import (
    chunk_gla,
    chunk_hgrn,
    chunk_lightning_attn,
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_hgrn,
    fused_recurrent_lightning_attn,
    fused_recurrent_simple_gla,
    parallel_attn,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_hgrn",
    "chunk_kda",
    "chunk_lightning_attn",
    "chunk_simple_gla",
    "convert_layer",
    "fused_beta_sigmoid",
    "fused_chunk_simple_gla",
    "fused_kda_gate",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_hgrn",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "fused_recurrent_simple_gla",
    "parallel_attn",
]
