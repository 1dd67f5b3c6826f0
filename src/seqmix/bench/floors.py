"""The least work that a call needs."""

from torch import Tensor

from seqmix.runtime import overlap
from seqmix.verify import registry, steps
from seqmix.verify.cases import Case


def least_bytes(case: Case, out: Tensor) -> tuple[int, int]:
    """For the forward, and for forward and backward: each input read and each result written once."""
    inputs = sum(x.nbytes for name, x in case.floats.items() if name != "v" or not _is_latent(case))
    return inputs + out.nbytes, 3 * inputs + 2 * out.nbytes


def _is_latent(case: Case) -> bool:
    return case.operator in steps.ON_CACHES and overlap.starts_alike(case["k"], case["v"])


def least_flops(case: Case) -> tuple[float, float]:
    """For the forward, and for forward and backward. A backward counts as 2.5 forwards."""
    flops = registry.entry(case.operator).flops(case)
    return flops, 3.5 * flops


def step_work(case: Case, step: Case) -> tuple[int, float]:
    """The bytes and products of a case as a step. A recurrent state is read and written, and a cache only read."""
    if case.operator not in steps.ON_CACHES:
        state = case["initial_state"].numel() * step["state"].element_size()
        out = case["x" if "x" in case.arguments else "v"].nbytes
        state *= 1 if "pending" in step.arguments else 2  # a deferred one need only be read
        return state + out + sum(x.nbytes for name, x in case.floats.items() if name != "initial_state"), 0
    cached = step["k_cache"].nbytes + (0 if _is_latent(case) else step["v_cache"].nbytes)
    if "indices" in step.arguments:
        cached = cached * min(step["indices"].shape[3] * step["block"], case["k"].shape[1]) // case["k"].shape[1]
    return cached, least_flops(case)[0]
