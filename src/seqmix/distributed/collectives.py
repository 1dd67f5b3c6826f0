"""Collectives with gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqmix.distributed.shards import Group


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, parts = group, x.new_empty((dist.get_world_size(group), *x.shape))
        dist.all_gather(list(parts), x.contiguous(), group)
        return parts

    @staticmethod
    def backward(ctx: Any, d_parts: Tensor) -> tuple[Tensor, None]:
        received = d_parts.new_empty(d_parts.shape)
        dist.all_to_all_single(received, d_parts.contiguous(), group=ctx.group)
        return received.sum(0), None


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        ctx.reverse, result = (received, sent, group), flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(d_result, *ctx.reverse), None, None, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor, None]:
        return d_x, None


def gather(x: Tensor, group: Group) -> Tensor:
    """Every rank's `x`, stacked."""
    return _Gather.apply(x, group)


def tied(x: Tensor, other: Tensor) -> Tensor:
    """`x`, such that its backward reaches `other`: a rank that used nothing of a collective must still take part."""
    return _Tie.apply(x, other)


def trade(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> list[Tensor]:
    """Send one part to each rank, and receive one of the given shape from each."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = _Trade.apply(torch.cat([x.flatten() for x in parts]), [x.numel() for x in parts], sizes, group)
    return [x.view(shape) for x, shape in zip(flat.split(sizes), shapes)]
