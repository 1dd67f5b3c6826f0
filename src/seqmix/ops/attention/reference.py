"""The definition of attention, with the whole score matrix, in the dtype of its inputs."""

from typing import Any

import torch
from torch import Tensor

from seqmix.softmax.scores import Scores


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    kept: Tensor | None = None,
    **terms: Any,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of a dense batch.

    `mask` (which pairs may attend) and `kept` (which survive dropout) broadcast to [batch, heads, queries, keys].
    `terms` are the fields of `Scores`.
    """
    (_, queries, heads, _), keys, rule = q.shape, k.shape[1], Scores(**terms)
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scaled = torch.einsum("bihd,bjhd->bhij", q * rule.scale_for(q), k)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    scores, _ = rule.evaluate(scaled, ahead)
    left, right = (queries + keys if side is None else side for side in window or (None, None))
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    scores = scores.masked_fill(~(visible if mask is None else visible & mask), -torch.inf)

    sink = scores.new_full((heads,), -torch.inf) if rule.sinks is None else rule.sinks.to(scores.dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., :keys].masked_fill(empty, 0)
    if kept is not None:
        weights = weights * kept / (1 - dropout)
    return torch.einsum("bhij,bjhd->bihd", weights, v), scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
