"""The delta rule's Triton back end."""

from typing import Any

from torch import Tensor

from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.passes import Passes
from seqmix.ops.delta.triton.passes import new_saved as new_saved
from seqmix.ops.delta.triton.step import step as step
from seqmix.runtime.triton.launch import unsupported_dtype


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.q)


def forward(p: Problem) -> list[Tensor]:
    return Passes(p).forward()


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    return Passes(p).backward(kept, grads)
