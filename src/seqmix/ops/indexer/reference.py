"""The definition of the indexer's loss, with whole score matrices, in the dtype of its inputs."""

import torch
from torch import Tensor


def divergence(scores: Tensor, weights: Tensor, is_picked: Tensor) -> Tensor:
    """Over the last axis. `scores` are the indexer's, and `weights` attention's. With no weight at all it is 0."""
    weights = weights.masked_fill(~is_picked, 0)
    total = weights.sum(-1, keepdim=True)
    target = weights / total.masked_fill(total == 0, 1)
    logs = scores.masked_fill(~is_picked, -torch.inf).masked_fill(~is_picked.any(-1, keepdim=True), 0).log_softmax(-1)
    return (torch.xlogy(target, target) - target * logs.masked_fill(target == 0, 0)).sum(-1)
