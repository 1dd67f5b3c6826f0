"""The least work that a call needs."""

from itertools import pairwise

from torch import Tensor

from seqmix.verify.cases import Case


def least_bytes(case: Case, out: Tensor) -> tuple[int, int]:
    """For the forward, and for forward and backward: each input read and each result written once."""
    inputs = sum(x.nbytes for x in case.floats.values())
    return inputs + out.nbytes, 3 * inputs + 2 * out.nbytes


def least_flops(case: Case) -> tuple[float, float]:
    """Attention's products, with a backward counted as 2.5 forwards. The other operators are bound by memory."""
    if case.operator != "attention":
        return 0, 0
    (batch, length, heads, size), options = case["q"].shape, case.arguments
    lengths = (
        [length] * batch if case["cu_seqlens"] is None else [b - a for a, b in pairwise(case["cu_seqlens"].tolist())]
    )
    if (mask := options.get("block_mask")) is not None:
        pairs = batch * mask.blocks.sum().item() * mask.block_shape[0] * mask.block_shape[1]
    elif options["causal"]:
        pairs = sum(n * n - max(n - options.get("window", n), 0) ** 2 for n in lengths) / 2
    else:
        pairs = sum(n * n for n in lengths)
    flops = 2 * pairs * heads * (size + case["v"].shape[3])
    return flops, 3.5 * flops


def step_work(case: Case, step: Case) -> tuple[int, float]:
    """The bytes and products of a case as a step. A recurrent state is read and written, and a cache only read."""
    if case.operator != "attention":
        state = case["initial_state"].numel() * step["state"].element_size()
        return 2 * state + sum(x.nbytes for name, x in case.floats.items() if name != "initial_state"), 0
    (batch, queries, heads, size), keys = case["q"].shape, case["k"].shape[1]
    pairs = batch * queries * (keys - queries / 2)
    return step["k_cache"].nbytes + step["v_cache"].nbytes, 2 * pairs * heads * (size + case["v"].shape[3])
