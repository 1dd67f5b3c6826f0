"""`seqmix.delta_rule` and `seqmix.delta_rule_step`."""

from typing import Any

from torch import Tensor

from seqmix.chunked import arguments
from seqmix.chunked.gates import Gate, Update
from seqmix.chunked.pending import Deferral
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.ops.delta.ops import OPERATOR, STEP
from seqmix.ops.delta.problem import DeltaRule, Problem, Step
from seqmix.runtime import backends, checks
from seqmix.runtime.operator import saves
from seqmix.runtime.slots import StatePool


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
        q, k: [batch, time, H, K], with K up to 256.
        v: [batch, time, HV, V], with V up to 512. Each q/k head serves HV / H consecutive value heads.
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
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    check_tokens(q, k, v, beta, log_decay)
    arguments.check_sequences(q, v, initial_state, cu_seqlens)
    gate = Gate(log_decay=log_decay, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    gate.check()
    rule = DeltaRule(update=Update.checked(beta, beta_logits, beta_scale), gate=gate, normalize_qk=bool(normalize_qk))
    tensors = q, k, v, beta, log_decay, A_log, dt_bias, initial_state
    problem = Problem(
        q=q, k=k, v=v, rule=rule, cu_seqlens=cu_seqlens, scale=arguments.checked_scale(scale, q),
        initial_state=initial_state, return_state=bool(return_state), save=saves(tensors, recompute),
        deterministic=checks.deterministic(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    results = OPERATOR(problem)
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
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_logits: bool = False,
    beta_scale: float = 1.0,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """`delta_rule` on a pool of states, to decode or to prefill. It updates `state` in place, and has no gradient.

    Args:
        state: [slots, HV, K, V], in any floating-point dtype and with any strides. Pass `pool.mT` for a pool laid out
            as [slots, HV, V, K].
        slots: [sequences] integers: each sequence's slot, by default its own number. Below 0 marks padding.
        token_slots: [batch, time] integers: store the state after each token there, instead of the last in `slots`.
        initial_slots: [sequences] integers: where to read the first state, if not `slots`. Below 0 starts from zero.
            As booleans, they say whether a sequence goes on from its slot.
        snapshot_counts, snapshot_slots: [sequences, snapshots] integers: also store the state after so many of this
            call's tokens in these slots. A slot below 0 takes no snapshot.
        accepted: [sequences] integers: how many of the last call's tokens were kept, at least 1. A sequence's tokens
            after its first are then drafts. It needs `pending`, or a table [sequences, 1 + drafts] in `slots`.
        padding_slot: a slot that counts as below 0 wherever it is named.
        pending: [slots, `pending_bytes(...)`] in torch.uint8, and zero at first. A slot's last tokens wait there, and
            its state is written only now and then. The same bytes may come as float32 or float64.
        fold: with `pending` and no tokens, return the sequences' plain states [sequences, HV, K, V], and change
            nothing.
        deterministic: give the very bits of `delta_rule(..., deterministic=True)`, or raise. It needs `pending`.
        out: like `v`, to take the output.

    The other arguments are those of `delta_rule`.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    check_tokens(q, k, v, beta, log_decay)
    gate = Gate(log_decay=log_decay, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    gate.check()
    rule = DeltaRule(update=Update.checked(beta, beta_logits, beta_scale), gate=gate, normalize_qk=bool(normalize_qk))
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


def check_tokens(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None) -> None:
    device, per_token, key_size = q.device, arguments.check_heads(q, k, v), q.shape[3]
    checks.check_float("beta", beta, device)
    checks.check_shape("beta", beta, "[batch, time, value heads]", per_token)
    meaning = "[batch, time, value heads] or [batch, time, value heads, K]"
    checks.check_optional("log_decay", log_decay, device, meaning, per_token, (*per_token, key_size))
