"""Collectives with gradients, as operators that a compiler neither drops nor reorders.

Ranks compile different graphs, and one may use nothing of a collective in which it must still take part. PyTorch's
functional collectives are pure, so such a one would be dropped. These are effects, chained by a token.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqmix.runtime import private
from seqmix.runtime.effects import Collective


@Collective
def gather(x: Tensor, ranks: int, group: str) -> Tensor:
    """Every rank's `x`, stacked."""
    parts = x.new_empty((ranks, *x.shape))
    dist.all_gather(list(parts), x.contiguous(), private.process_group(group))
    return parts


@Collective
def add_up(x: Tensor, group: str) -> Tensor:
    """The sum of every rank's `x`."""
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=private.process_group(group))
    return total


@Collective
def trade(flat: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Send each rank so many elements of `flat`, and receive so many from each."""
    result = flat.new_empty(sum(received))
    dist.all_to_all_single(result, flat.contiguous(), received, sent, private.process_group(group))
    return result


def _gather_gradient(d_parts: Tensor, ranks: int, group: str) -> Tensor:
    sizes = [d_parts[0].numel()] * ranks
    return trade(d_parts.flatten(), sizes, sizes, group).view(d_parts.shape).sum(0)


gather.register_fake(lambda x, ranks, group: x.new_empty((ranks, *x.shape)))
add_up.register_fake(lambda x, group: x.new_empty(x.shape))
trade.register_fake(lambda flat, sent, received, group: flat.new_empty(sum(received)))
gather.register_gradient(_gather_gradient)
add_up.register_gradient(add_up)
trade.register_gradient(lambda d_result, sent, received, group: trade(d_result, received, sent, group))


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = other.shape, other.dtype
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor, Tensor]:
        return d_x, d_x.new_zeros(ctx.shape, dtype=ctx.dtype)


def tied(x: Tensor, other: Tensor) -> Tensor:
    """`x`, such that its backward reaches `other`: a rank that used nothing of a collective must still take part."""
    return _Tie.apply(x, other)
