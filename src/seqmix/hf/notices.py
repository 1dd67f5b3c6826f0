"""Warnings that a switched model gives once, compiled or not."""

import itertools
import warnings

import torch
from torch import Tensor, nn

NUMBER = "_seqmix_number"  # the attribute that all switched modules of a model share
numbers = itertools.count(1)
_given: set[tuple[int, str]] = set()


def number_of(module: nn.Module) -> int:
    return getattr(module, NUMBER, 0)


@torch.compiler.assume_constant_result  # so that it runs while a graph is traced, and does not break it
def warn_once(number: int, message: str) -> None:
    if (number, message) not in _given:
        _given.add((number, message))
        warnings.warn(f"seqmix.hf: {message}", stacklevel=2)


@torch.library.custom_op("seqmix_hf::warn_if_any", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def warn_if_any(flags: Tensor, number: int, message: str) -> Tensor:
    """Returns `flags`. A compiled graph keeps the check only if it uses them."""
    if (number, message) not in _given and flags.any():
        warn_once(number, message)
    return flags.clone()


warn_if_any.register_fake(lambda flags, number, message: torch.empty_like(flags))
