"""The definition of linear attention, one token at a time, in the dtype of its inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqmix.chunked.gates import mamba_dt


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
    D: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the final state of a dense batch."""
    (batch, length, heads, value_size), key_size = v.shape, q.shape[3]
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    beta = v.new_ones(batch, length, heads) if beta is None else beta
    if A is not None:
        beta = mamba_dt(beta, dt_bias, dt_softplus, dt_limit)
        log_decay = A * beta
    g = torch.zeros_like(beta) if log_decay is None else log_decay
    g = g if g.dim() == 4 else g.expand_as(beta)[..., None]

    state = v.new_zeros(batch, heads, key_size, value_size) if initial_state is None else initial_state
    outputs = []
    for q_t, k_t, v_t, beta_t, g_t in zip(*(x[..., None].unbind(1) for x in (q, k, v, beta[..., None], g))):
        state = g_t.exp() * state + beta_t * k_t * v_t.mT
        outputs.append((state.mT @ q_t)[..., 0])
    out = torch.stack(outputs, 1) if outputs else v
    return out if D is None else out + D.reshape(heads, -1) * v, state
