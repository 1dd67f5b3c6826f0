"""The Triton back end of `select_keys`."""

from seqmix.ops.select.problem import Problem
from seqmix.ops.select.triton import chunks, scores, top_k
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import unsupported_dtype


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.q) or scores.unsupported(p)


def step(plan: Plan, p: Problem, out: Array) -> None:
    chunks.select(plan, p, out, scores.scorer, top_k.choose)
