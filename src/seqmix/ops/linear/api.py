"""`seqmix.linear_attention` and `seqmix.linear_attention_step`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqmix.chunked import arguments
from seqmix.chunked.gates import Discretization
from seqmix.chunked.pending import Deferral
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.ops.linear.ops import OPERATOR, STEP
from seqmix.ops.linear.problem import LinearRule, Problem, Step
from seqmix.runtime import backends, checks
from seqmix.runtime.operator import saves
from seqmix.runtime.slots import StatePool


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
        A: [HV], at most 0, for Mamba-2 and in place of `log_decay`. `beta` then holds the raw time steps, from which
            comes dt. dt serves as beta, and the log decay is `A * dt`.
        dt_bias, dt_softplus, dt_limit: dt is the raw value plus `dt_bias` [HV], then its softplus if asked for, and
            then clamped to `dt_limit`, a pair (min, max).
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
    rule = _rule(log_decay, beta, Discretization.checked(beta, A, dt_bias, dt_softplus, dt_limit), D)
    tensors = q, k, v, beta, log_decay, A, dt_bias, D, initial_state
    problem = Problem(
        q=q, k=k, v=v, rule=rule, cu_seqlens=cu_seqlens, scale=arguments.checked_scale(scale, q),
        initial_state=initial_state, return_state=bool(return_state), save=saves(tensors, recompute),
        deterministic=checks.deterministic(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    results = OPERATOR(problem)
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
    accepted: Tensor | None = None,
    padding_slot: int = -1,
    pending: Tensor | None = None,
    fold: bool = False,
    deterministic: bool = False,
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

    The arguments from `state` to `out` are as in `delta_rule_step`, and the rest as in `linear_attention`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    check_tokens(q, k, v, log_decay, beta, A, dt_bias, D)
    rule = _rule(log_decay, beta, Discretization.checked(beta, A, dt_bias, dt_softplus, dt_limit), D)
    pool = StatePool(
        state=state, slots=slots, token_slots=token_slots, initial_slots=initial_slots, snapshot_counts=snapshot_counts,
        snapshot_slots=snapshot_slots, accepted=accepted, padding_slot=padding_slot,
    )  # fmt: skip
    arguments.check_step(q, v, pool, cu_seqlens, out, keeps_drafts=pending is not None)
    deferral = Deferral(pending=pending, fold=bool(fold), deterministic=bool(deterministic))
    step = Step(
        q=q, k=k, v=v, rule=rule, cu_seqlens=cu_seqlens, scale=arguments.checked_scale(scale, q), pool=pool, out=out,
        deferral=deferral, backend=backends.requested(backend),
    )  # fmt: skip
    if pending is not None or fold or deterministic:
        arguments.check_deferral(step)
    return STEP(step)[0]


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
    if A is not None and (beta is None or log_decay is not None):
        got = "beta=None" if beta is None else "log_decay too"
        raise ValueError(f"A needs the raw dt in beta, and takes the place of log_decay, got {got}")


def _rule(
    log_decay: Tensor | None, beta: Tensor | None, discretization: Discretization, D: Tensor | None
) -> LinearRule:
    """With A, the caller's `beta` was dt."""
    beta = beta if discretization.A is None else None
    return LinearRule(beta=beta, log_decay=log_decay, discretization=discretization, D=D)
