"""The delta rule as fla had it in 2024: on [batch, heads, time, dim], with beta [batch, heads, time].

The scale is K ** -0.5, and `BT`, the chunk size, is a hint. Each returns (output, final state or None).
"""

from typing import Any

from torch import Tensor

from seqmix.compat import fla
from seqmix.runtime import checks

__all__ = ["chunk_delta_rule", "fused_chunk_delta_rule", "fused_recurrent_delta_rule"]


def chunk_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, BT: int = 64, initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Any:  # fmt: skip
    checks.checked_integer("BT", BT, 1, None)
    return fused_recurrent_delta_rule(q, k, v, beta, initial_state, output_final_state)


fused_chunk_delta_rule = chunk_delta_rule


def fused_recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Any:  # fmt: skip
    """Beta is 1 by default."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.check_float(name, x)
        if x.dim() != 4:
            raise ValueError(f"{name} must have shape [batch, heads, time, dim], got {list(x.shape)}")
    checks.check_optional("beta", beta, v.device, "[batch, heads, time]", v.shape[:3])
    tensors: list[Any] = [None if x is None else x.transpose(1, 2) for x in (q, k, v, beta)]
    out, state = fla.fused_recurrent_delta_rule(
        *tensors, initial_state=initial_state, output_final_state=output_final_state
    )
    return out.transpose(1, 2), state
