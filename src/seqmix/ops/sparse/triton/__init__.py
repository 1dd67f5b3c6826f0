"""The Triton back end of sparse attention, which gathers each query's keys."""

from seqmix.ops.sparse.problem import Problem, Step
from seqmix.ops.sparse.triton import config
from seqmix.ops.sparse.triton.backward import backward as backward
from seqmix.ops.sparse.triton.forward import attend
from seqmix.runtime import hardware
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import unsupported_dtype
from seqmix.softmax.triton import kv_cache


def unsupported(p: Problem | Step) -> str | None:
    if isinstance(p, Problem) and not config.fits(hardware.describe(p.q.device), p):
        return "this GPU has too little shared memory for float32 heads that are wider than 256"
    return unsupported_dtype(p.q)


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    attend(plan, p, out, lse)


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    kv_cache.append(plan, p.cache, p.cu_seqlens)
    attend(plan, p, out, lse)
