"""The functions of accelerated-scan."""

from torch import Tensor

import seqmix

__all__ = ["parallel_scan", "scalar_scan", "scan"]


def scan(gates: Tensor, tokens: Tensor, reverse: bool = False) -> Tensor:
    """h[..., t] = gates[..., t] * h[..., t - 1] + tokens[..., t], on [batch, channels, time] of any length."""
    return seqmix.scan(gates, tokens, dim=-1, reverse=reverse)


def scalar_scan(forget: Tensor, inputs: Tensor) -> Tensor:
    """With the keywords of its modules `scalar` and `complex`."""
    return scan(forget, inputs)


parallel_scan = scan
