"""The delta rule's Hopper back end."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper import channels, fused
from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton import passes
from seqmix.ops.delta.triton.call import gate_kinds
from seqmix.runtime.hopper.launch import FORMATS, uncompilable


def unsupported(p: Problem) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    if p.q.dtype == torch.float16 and _is_kda(p):
        return "it needs bfloat16 with a gate per channel, got torch.float16"
    if p.q.dtype == torch.float16 and not p.backend:
        return "its float16 kernels have not run on a GPU, so they serve only when forced"
    if p.q.shape[3] != fused.SIZE or p.v.shape[3] != fused.SIZE:
        return f"it needs K = V = {fused.SIZE}, got K = {p.q.shape[3]} and V = {p.v.shape[3]}"
    return uncompilable(*channels.kernels_for(p) if _is_kda(p) else fused.kernels(p.q.dtype))


def new_saved(p: Problem) -> list[Tensor]:
    return passes.new_saved(p) if _is_kda(p) else fused.new_saved(p)


def forward(p: Problem) -> list[Tensor]:
    return channels.ChannelPasses(p).forward() if _is_kda(p) else fused.forward(p)


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    return channels.ChannelPasses(p).backward(kept, grads) if _is_kda(p) else fused.backward(p, kept, grads)


def _is_kda(p: Problem) -> bool:
    return gate_kinds(p)[0] == "channel"
