"""The definition of attention, with the whole score matrix, in the dtype of its inputs."""

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    kept: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of a dense batch.

    `mask` (which pairs may attend) and `kept` (which survive dropout) broadcast to [batch, heads, queries, keys].
    """
    (_, queries, heads, size), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q * (size**-0.5 if scale is None else scale), k)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * ahead.abs()).to(scores.dtype)
    left, right = (queries + keys if side is None else side for side in window or (None, None))
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    scores = scores.masked_fill(~(visible if mask is None else visible & mask), -torch.inf)

    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., :keys].masked_fill(empty, 0)
    if kept is not None:
        weights = weights * kept / (1 - dropout)
    return torch.einsum("bhij,bjhd->bihd", weights, v), scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
