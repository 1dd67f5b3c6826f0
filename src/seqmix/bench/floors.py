"""The least work that a call needs."""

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
    (batch, _, heads, size), options, lengths = case["q"].shape, case.arguments, _lengths(case["q"], case["cu_seqlens"])
    if (mask := options.get("block_mask")) is not None:
        pairs = batch * mask.blocks.sum().item() * mask.block_shape[0] * mask.block_shape[1]
    elif "key_ranges" in options:
        pairs = case["key_ranges"].diff().sum().item()
    elif options["causal"]:
        pairs = sum(n * n - max(n - options.get("window", n), 0) ** 2 for n in lengths) / 2
    else:
        pairs = sum(n * n for n in lengths)
    flops = 2 * pairs * heads * (size + case["v"].shape[3])
    return flops, 3.5 * flops


def _lengths(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    return [x.shape[1]] * len(x) if cu_seqlens is None else cu_seqlens.diff().tolist()


def step_work(case: Case, step: Case) -> tuple[int, float]:
    """The bytes and products of a case as a step. A recurrent state is read and written, and a cache only read."""
    if case.operator != "attention":
        state = case["initial_state"].numel() * step["state"].element_size()
        out = case["x" if case.operator == "causal_conv" else "v"].nbytes
        return 2 * state + out + sum(x.nbytes for name, x in case.floats.items() if name != "initial_state"), 0
    heads, size = case["q"].shape[2:]
    lengths = zip(_lengths(case["q"], case["cu_seqlens"]), _lengths(case["k"], case["cu_seqlens_k"]))
    pairs = sum(queries * (keys - queries / 2) for queries, keys in lengths)
    return step["k_cache"].nbytes + step["v_cache"].nbytes, 2 * pairs * heads * (size + case["v"].shape[3])
