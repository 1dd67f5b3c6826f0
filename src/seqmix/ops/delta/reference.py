"""The definition of the delta rule, one token at a time, in the dtype of its inputs."""

from typing import Any

import torch
from torch import Tensor

from seqmix.chunked.gates import Gate


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
    beta_logits: bool = False,
    beta_scale: float = 1.0,
    **formula: Any,
) -> tuple[Tensor, Tensor]:
    """Return the output and the final state of a dense batch. `formula` has the other fields of a `Gate`."""
    (batch, _, heads, value_size), key_size = v.shape, q.shape[3]
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    beta = beta_scale * beta.sigmoid() if beta_logits else beta
    g = torch.zeros_like(beta) if log_decay is None else log_decay
    g = Gate(**formula).evaluate(g[..., None] if g.dim() == 3 else g, lambda x: x.reshape(heads, -1))

    state = v.new_zeros(batch, heads, key_size, value_size) if initial_state is None else initial_state
    outputs = []
    for q_t, k_t, v_t, beta_t, g_t in zip(*(x[..., None].unbind(1) for x in (q, k, v, beta[..., None], g))):
        state = g_t.exp() * state
        state = state + beta_t * k_t * (v_t - state.mT @ k_t).mT
        outputs.append((state.mT @ q_t)[..., 0])
    return torch.stack(outputs, 1) if outputs else v, state
