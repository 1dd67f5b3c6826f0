"""The Triton back end of sparse attention, which gathers each query's keys, or goes by block of keys."""

from collections.abc import Sequence

from seqmix.ops.sparse import routes
from seqmix.ops.sparse.problem import Problem, Step
from seqmix.ops.sparse.triton import by_block, config
from seqmix.ops.sparse.triton.backward import scatter
from seqmix.ops.sparse.triton.forward import attend
from seqmix.runtime import hardware
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import unsupported_dtype
from seqmix.softmax.triton import kv_cache


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Problem) and not config.fits(hardware.describe(p.q.device), p):
        return "this GPU has too little shared memory for float32 heads that are wider than 128"
    return unsupported_dtype(p.q)


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    (by_block.forward if _goes_by_block(p, "forward") else attend)(plan, p, out, lse)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    return (by_block.backward if _goes_by_block(p, "backward") else scatter)(plan, p, kept, grads)


def _goes_by_block(p: Problem, direction: str) -> bool:
    return routes.choose(p, direction, (routes.BY_BLOCK,)) == routes.BY_BLOCK


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    kv_cache.append(plan, p.cache, p.cu_seqlens)
    attend(plan, p, out, lse)
