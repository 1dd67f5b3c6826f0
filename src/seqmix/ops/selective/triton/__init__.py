"""The selective scan's Triton back end."""

from collections.abc import Sequence

from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton.passes import Passes
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import unsupported_dtype

saved_layout = Passes.saved_layout


def unsupported(p: Problem | Step) -> str | None:
    return unsupported_dtype(p.x)


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    Passes(plan, p).forward(out, final)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    return Passes(plan, p).backward(grads)


def step(plan: Plan, p: Step, out: Array) -> None:
    Passes(plan, p).step(out)
