"""`seqmix.linear_attention` and `seqmix.linear_attention_step`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqmix.chunked import arguments
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE, Problem, Step
from seqmix.ops.linear.ops import OPERATOR, STEP
from seqmix.runtime import backends, checks
from seqmix.runtime.slots import Places


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
    D: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    recompute: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Linear attention. Each value head keeps a state S [K, V], and for each token:

        S = exp(log_decay) * S + beta * outer(k, v)
        out = scale * q @ S + D * v

    Args:
        q, k: [batch, time, H, K], with K up to 256.
        v: [batch, time, HV, V], with V up to 512. Each q/k head serves HV / H consecutive value heads.
        log_decay: at most 0, with no floor. None is no decay, [HV] a constant one as in lightning attention,
            [batch, time, HV] one for each head, and [batch, time, HV, K] one for each channel as in GLA.
        beta: [batch, time, HV], of any size. 1 by default.
        scale: K ** -0.5 by default.
        initial_state: [sequences, HV, K, V]. Zero by default, and never modified.
        return_state: also return the final state, in float32 (float64 for float64 inputs).
        A: [HV], at most 0, for Mamba-2 and in place of `log_decay`. `beta` then holds the raw dt, from which comes a
            step. That step serves as beta, and the log decay is `A * step`.
        dt_bias, dt_softplus, dt_limit: the step is dt plus `dt_bias` [HV], then its softplus if asked for, and then
            clamped to `dt_limit`, a pair (least, most).
        D: [HV] or [HV, V]. Zero by default.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1.
        recompute: keep only the inputs for the backward, which then computes the chunk states again.
        deterministic: make a sequence's results independent of the rest of its batch, bit for bit, by never
            splitting time across the GPU. Results repeat from run to run either way.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        The output, with the shape and dtype of `v`; or (output, final state) with `return_state`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    check_tokens(q, k, v, log_decay, beta, A, dt_bias, D)
    arguments.check_sequences(q, v, initial_state, cu_seqlens)
    options = checked_options(q, scale, A, dt_softplus, dt_limit)
    tensors = q, k, v, beta, log_decay, None, A, dt_bias, D, initial_state
    flags = bool(return_state), arguments.saves(tensors, recompute), checks.deterministic(deterministic)
    results = OPERATOR(Problem(*tensors, cu_seqlens, *options, *flags, backends.requested(backend)))
    return (results[0], results[1]) if return_state else results[0]


def linear_attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    *,
    state: Tensor,
    slots: Tensor | None = None,
    token_slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_counts: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    out: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
    D: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`linear_attention` on a pool of states, to decode or to prefill. It updates `state` in place, with no gradient.

    `state`, the slots, the snapshots and `out` are as in `delta_rule_step`, and the rest as in `linear_attention`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    check_tokens(q, k, v, log_decay, beta, A, dt_bias, D)
    places = Places(slots, token_slots, cu_seqlens, initial_slots, snapshot_counts, snapshot_slots)
    arguments.check_step(q, v, state, out, places)
    options = checked_options(q, scale, A, dt_softplus, dt_limit)
    tensors = q, k, v, beta, log_decay, None, A, dt_bias, D, state, out
    return STEP(Step._make((*tensors, *places, *options, backends.requested(backend))))[0]


def check_tokens(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, beta: Tensor | None, A: Tensor | None,
    dt_bias: Tensor | None, D: Tensor | None,
) -> None:  # fmt: skip
    device, per_token, per_head = q.device, arguments.check_heads(q, k, v), (v.shape[2],)
    meaning = "[value heads], [batch, time, value heads] or [batch, time, value heads, K]"
    checks.check_optional("log_decay", log_decay, device, meaning, per_token, per_head, (*per_token, q.shape[3]))
    checks.check_optional("beta", beta, device, "[batch, time, value heads]", per_token)
    checks.check_optional("A", A, device, "[value heads]", per_head)
    checks.check_optional("dt_bias", dt_bias, device, "[value heads]", per_head)
    checks.check_optional("D", D, device, "[value heads] or [value heads, V]", per_head, v.shape[2:])
    if A is None and dt_bias is not None:
        raise ValueError("dt_bias is part of Mamba's dt and needs A, got A=None")
    if A is not None and (beta is None or log_decay is not None):
        got = "beta=None" if beta is None else "log_decay too"
        raise ValueError(f"A needs the raw dt in beta, and takes the place of log_decay, got {got}")


def checked_options(
    q: Tensor, scale: float | None, A: Tensor | None, dt_softplus: bool, dt_limit: Sequence[float] | None
) -> tuple[bool, float | None, bool, None, None, bool, float | None, float | None]:
    """A problem's fields from `is_delta` to `most_dt`."""
    if A is None and (dt_softplus or dt_limit is not None):
        raise ValueError(
            f"{'dt_softplus' if dt_softplus else 'dt_limit'} is part of Mamba's dt and needs A, got A=None"
        )
    least = most = None
    if dt_limit is not None:
        if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2:
            raise TypeError(f"dt_limit must be a pair (least, most), got {dt_limit!r}")
        least, most = (float(x) if x in (-math.inf, math.inf) else checks.check_number("dt_limit", x) for x in dt_limit)
        if least > most or least == math.inf or most == -math.inf:
            raise ValueError(f"dt_limit must be (least, most) with room for a step between them, got {dt_limit}")
    scale = None if scale is None else checks.check_number("scale", scale, q)
    return False, scale, False, None, None, bool(dt_softplus), least, most
