"""The least work that a call needs."""

from torch import Tensor

from seqmix.verify import registry
from seqmix.verify.cases import Case


def least_bytes(case: Case, out: Tensor) -> tuple[int, int]:
    """For the forward, and for forward and backward: each input read and each result written once."""
    inputs = sum(x.nbytes for x in case.floats.values())
    return inputs + out.nbytes, 3 * inputs + 2 * out.nbytes


def least_flops(case: Case) -> tuple[float, float]:
    """For the forward, and for forward and backward. A backward counts as 2.5 forwards."""
    flops = registry.entry(case.operator).flops(case)
    return flops, 3.5 * flops


def step_work(case: Case, step: Case) -> tuple[int, float]:
    """The bytes and products of a case as a step. A recurrent state is read and written, and a cache only read."""
    if case.operator != "attention":
        state = case["initial_state"].numel() * step["state"].element_size()
        out = case["x" if case.operator == "causal_conv" else "v"].nbytes
        return 2 * state + out + sum(x.nbytes for name, x in case.floats.items() if name != "initial_state"), 0
    return step["k_cache"].nbytes + step["v_cache"].nbytes, least_flops(case)[0]
