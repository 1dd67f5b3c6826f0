"""The function of accelerated-scan."""

from torch import Tensor

import seqmix

__all__ = ["parallel_scan", "scan"]


def scan(gates: Tensor, tokens: Tensor) -> Tensor:
    """h[..., t] = gates[..., t] * h[..., t - 1] + tokens[..., t], on [batch, channels, time] of any length."""
    return seqmix.scan(gates, tokens, dim=-1)


parallel_scan = scan
