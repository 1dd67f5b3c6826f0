"""`seqmix.delta_rule` and `seqmix.delta_rule_step`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.ops import OPERATOR, STEP
from seqmix.ops.delta.problem import MAX_HEAD_SIZE, Problem, Step
from seqmix.runtime import backends, checks, sequences
from seqmix.runtime.slots import check_slots


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    normalize_qk: bool = False,
    beta_logits: bool = False,
    beta_scale: float = 1.0,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    recompute: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """The delta rule. Each value head keeps a state S [K, V], and for each token:

        S = exp(log_decay) * S
        S = S + beta * outer(k, v - k @ S)
        out = scale * q @ S

    Args:
        q, k: [batch, time, H, K].
        v: [batch, time, HV, V]. Each q/k head serves HV / H consecutive value heads.
        beta: [batch, time, HV], from 0 to 2.
        log_decay: at most 0, with no floor. None is DeltaNet, [batch, time, HV] Gated DeltaNet and
            [batch, time, HV, K] KDA.
        scale: K ** -0.5 by default.
        initial_state: [sequences, HV, K, V]. Zero by default, and never modified.
        return_state: also return the final state, in float32 (float64 for float64 inputs).
        normalize_qk: first replace each row x of q and k by x / sqrt(sum(x ** 2) + 1e-6).
        beta_logits: `beta` holds logits, and beta is `beta_scale * sigmoid(logits)`.
        beta_scale: 1, or 2 to allow negative eigenvalues.
        A_log: [HV]. If given, `log_decay` holds raw gates x, and the log decay is
            `-exp(A_log) * softplus(x + dt_bias)`.
        dt_bias: [HV], or for KDA [HV, K] or [HV * K]. Zero by default.
        lower_bound: a negative number, to use `lower_bound * sigmoid(exp(A_log) * (x + dt_bias))` instead.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1.
        recompute: keep only the inputs for the backward, which then computes the chunk states again.
        deterministic: make a sequence's results independent of the rest of its batch, bit for bit, by never
            splitting time across the GPU. Results repeat from run to run either way.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        The output, with the shape and dtype of `v`; or (output, final state) with `return_state`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE)
    check_tokens(q, k, v, beta, log_decay)
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    options = _checked_options(q, scale, normalize_qk, beta_logits, beta_scale)
    lower_bound = _checked_raw_gate(log_decay, A_log, dt_bias, lower_bound)
    if initial_state is not None:
        shape = (sequences.count(q.shape[0], cu_seqlens), v.shape[2], q.shape[3], v.shape[3])
        checks.check_optional("initial_state", initial_state, q.device, "[sequences, value heads, K, V]", shape)

    tensors = q, k, v, beta, log_decay, initial_state, A_log, dt_bias
    needs_grad = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
    # What is saved depends on the route, which an exported program must leave open.
    save = needs_grad and not recompute and not torch.compiler.is_exporting()
    flags = bool(return_state), save, checks.deterministic(deterministic)
    results = OPERATOR(Problem(*tensors, cu_seqlens, *options, lower_bound, *flags, backends.requested(backend)))
    return (results[0], results[1]) if return_state else results[0]


def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    state: Tensor,
    slots: Tensor | None = None,
    token_slots: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_logits: bool = False,
    beta_scale: float = 1.0,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """`delta_rule` for decoding one token or a few: go on from `state`, and update it in place. It has no gradient.

    Args:
        state: [slots, HV, K, V], in any floating-point dtype and with any strides. Pass `pool.mT` for a pool laid out
            as [slots, HV, V, K].
        slots: [batch] integers: each sequence's slot, by default its own number. Below 0 marks padding.
        token_slots: [batch, time] integers: store the state after each token there, instead of the last in `slots`.

    The other arguments are those of `delta_rule`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE)
    check_tokens(q, k, v, beta, log_decay)
    checks.check_float("state", state, q.device)
    checks.check_shape(
        "state", state, "[slots, value heads, K, V]", (*state.shape[:1], v.shape[2], q.shape[3], v.shape[3])
    )
    check_slots(state, q, slots, token_slots)
    options = _checked_options(q, scale, normalize_qk, beta_logits, beta_scale)
    lower_bound = _checked_raw_gate(log_decay, A_log, dt_bias, lower_bound)
    tensors = q, k, v, beta, log_decay, state, A_log, dt_bias, slots, token_slots
    return STEP(Step(*tensors, *options, lower_bound, backends.requested(backend)))


def check_tokens(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None) -> None:
    device, (batch, length, key_heads, key_size), (_, _, heads, value_size) = q.device, q.shape, v.shape
    checks.check_shape("k", k, "like q", q.shape)
    checks.check_shape("v", v, "[batch, time, value heads, V]", (batch, length, heads, value_size))
    if heads % key_heads != 0:
        raise ValueError(f"v must have a multiple of the {key_heads} heads of q and k, got {heads}")
    per_token = (batch, length, heads)
    checks.check_float("beta", beta, device)
    checks.check_shape("beta", beta, "[batch, time, value heads]", per_token)
    meaning = "[batch, time, value heads] or [batch, time, value heads, K]"
    checks.check_optional("log_decay", log_decay, device, meaning, per_token, (*per_token, key_size))


def _checked_options(
    q: Tensor, scale: float | None, normalize_qk: bool, beta_logits: bool, beta_scale: float
) -> tuple[float | None, bool, float | None]:
    if not beta_logits and beta_scale != 1:
        raise ValueError(f"beta_scale applies to logits and needs beta_logits=True, got beta_scale={beta_scale}")
    scale = None if scale is None else checks.check_number("scale", scale, q)
    return scale, bool(normalize_qk), checks.check_number("beta_scale", beta_scale) if beta_logits else None


def _checked_raw_gate(
    raw: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> float | None:
    if A_log is None:
        if dt_bias is not None or lower_bound is not None:
            name = "lower_bound" if dt_bias is None else "dt_bias"
            raise ValueError(f"{name} is part of the gate formula and needs A_log, got A_log=None")
        return None
    if raw is None:
        raise ValueError("A_log needs the raw gates in log_decay, got log_decay=None")
    heads = raw.shape[2]
    checks.check_optional("A_log", A_log, raw.device, "[value heads]", (heads,))
    if raw.dim() == 3:
        checks.check_optional("dt_bias", dt_bias, raw.device, "[value heads]", (heads,))
    else:
        shapes = (heads, raw.shape[3]), (heads * raw.shape[3],)
        checks.check_optional("dt_bias", dt_bias, raw.device, "[value heads, K], or flat", *shapes)
    if lower_bound is None:
        return None
    if checks.check_number("lower_bound", lower_bound, raw) >= 0:
        raise ValueError(f"lower_bound must be negative, got {lower_bound}")
    return float(lower_bound)
