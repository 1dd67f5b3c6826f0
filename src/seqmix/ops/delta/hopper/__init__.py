"""The delta rule's Hopper back end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper.channels import ChannelWalks
from seqmix.ops.delta.hopper.config import SIZE, is_slower
from seqmix.ops.delta.hopper.heads import HeadWalks
from seqmix.ops.delta.hopper.walks import Scratch, Walks
from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.call import gate_kinds
from seqmix.runtime.hopper.launch import FORMATS, Kernel, uncompilable


def unsupported(p: Problem) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    if p.q.shape[3] != SIZE or p.v.shape[3] != SIZE:
        return f"it needs K = V = {SIZE}, got K = {p.q.shape[3]} and V = {p.v.shape[3]}"
    if not p.backend and is_slower(p):
        return "Triton is faster on so small a call"
    return _uncompilable(_walks(p).kernels, p.q.dtype)


def new_saved(p: Problem) -> list[Tensor]:
    return Scratch.new(p, True).kept() if p.save else []


def forward(p: Problem) -> list[Tensor]:
    return _walks(p)(p).forward()


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    return _walks(p)(p).backward(kept, grads)


def _walks(p: Problem) -> type[Walks]:
    return ChannelWalks if gate_kinds(p)[0] == "channel" else HeadWalks


@functools.cache
def _uncompilable(kernels: Callable[[torch.dtype], list[Kernel]], dtype: torch.dtype) -> str | None:
    return uncompilable(*kernels(dtype))
