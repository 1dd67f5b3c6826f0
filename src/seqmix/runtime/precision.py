"""The precision of states, gates and sums."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def wide(x: Tensor) -> torch.dtype:
    """The dtype in which arithmetic on `x` is done."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widest(x: Tensor) -> Tensor:
    """In double precision, on any device but MPS, which has none."""
    return x if x.device.type == "mps" else x.to(torch.promote_types(x.dtype, torch.float64))


def sigmoid(x: Tensor) -> Tensor:
    """With the same bits wherever an element lies. On a CPU, PyTorch's own differs in a tensor's last few."""
    return x.neg().exp_().add_(1).reciprocal_()


def without_autocast(function: Callable[..., T]) -> Callable[..., T]:
    """Keep the caller's autocast from narrowing the products inside a back end's `forward` or `backward`."""

    @functools.wraps(function)
    def wrapper(problem: Any, *args: Any) -> T:
        with torch.autocast(problem.lead.device.type, enabled=False):
            return function(problem, *args)

    return wrapper
