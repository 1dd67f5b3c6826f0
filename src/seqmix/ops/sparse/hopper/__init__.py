"""The Hopper back end of sparse attention. It gathers keys, goes by block of keys, or masks the dense kernels."""

from collections.abc import Sequence

from seqmix.ops.sparse import routes, triton
from seqmix.ops.sparse.hopper import by_block, gathered, masked, scattering
from seqmix.ops.sparse.problem import Problem, Step
from seqmix.runtime.hopper.launch import FORMATS
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.softmax.triton import kv_cache

_ROUTES = {routes.BY_BLOCK: by_block, routes.MASKED: masked}  # beside gathering


def unsupported(p: Problem | Step) -> str | None:
    if p.q.dtype not in FORMATS:
        return f"it needs bfloat16 or float16, got {p.q.dtype}"
    if p.q.shape[3] % 8 or p.values.shape[3] % 8:
        return f"it needs head sizes that are multiples of 8, got {(p.q.shape[3], p.values.shape[3])}"
    return (gathered.unsupported(p) if isinstance(p, Step) else None) or p.scores.cuda_refusal(p.q)


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    if route := _ROUTES.get(routes.choose(p, "forward", tuple(_ROUTES))):
        route.forward(plan, p, out, lse)
    elif gathered.unsupported(p):
        triton.forward(plan, p, out, lse)
    else:
        gathered.attend(plan, p, out, lse)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    if route := _ROUTES.get(routes.choose(p, "backward", tuple(_ROUTES))):
        return route.backward(plan, p, kept, grads)
    return (scattering.backward if scattering.serves(p) else triton.backward)(plan, p, kept, grads)


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    kv_cache.append(plan, p.cache, p.cu_seqlens)
    gathered.attend(plan, p, out, lse)
