"""`seqmix.selective_scan` and `seqmix.selective_scan_step`."""

from typing import Any

from torch import Tensor

from seqmix.ops.selective.ops import OPERATOR, STEP
from seqmix.ops.selective.problem import MAX_STATE_SIZE, Problem, Step
from seqmix.runtime import backends, checks, sequences
from seqmix.runtime.operator import saves
from seqmix.runtime.slots import StatePool


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    recompute: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Mamba-1's selective scan, in float32. Each channel keeps a state h [N], and for each token:

        h = exp(dt * A) * h + dt * x * B
        out = (h . C + D * x) * silu(z)

    Args:
        x: [batch, time, channels], with any strides. If time is contiguous, it is so in the output too.
        dt: the raw time steps, like `x`.
        A: [channels, N], with N up to 256.
        B, C: [batch, time, N], or [batch, time, groups, N], where each group serves a run of the channels.
        D: [channels]. Zero by default.
        z: the output's gate, like `x`. By default there is none.
        dt_bias, dt_softplus: dt is the raw value plus `dt_bias` [channels], and then its softplus if asked for.
        initial_state: [sequences, channels, N]. Zero by default, and never modified.
        return_state: also return the final state, in float32 (float64 for float64 inputs).
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1.
        seq_idx: [batch, time] integers, in place of `cu_seqlens`: the state starts again from zero wherever the number
            changes. A row then has one initial and one final state.
        recompute: keep only the inputs for the backward, and not a state for every 64 tokens too.
        deterministic: make gradients repeat, and a sequence's results independent of its batch, bit for bit.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        The output, with the shape and dtype of `x`; or (output, final state) with `return_state`.
    """
    tokens = checked_tokens(x, dt, A, B, C, D, z, dt_bias)
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, x.shape[0])
        if seq_idx is not None:
            raise ValueError("seq_idx cannot go with cu_seqlens, got both")
    checks.check_integers("seq_idx", seq_idx, x.device, "[batch, time]", x.shape[:2])
    state_shape = sequences.count(x.shape[0], cu_seqlens), *A.shape
    checks.check_optional("initial_state", initial_state, x.device, "[sequences, channels, N]", state_shape)
    problem = Problem(
        **tokens, dt_softplus=bool(dt_softplus), cu_seqlens=cu_seqlens, initial_state=initial_state, seq_idx=seq_idx,
        return_state=bool(return_state), save=saves([*tokens.values(), initial_state], recompute),
        deterministic=checks.deterministic(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    results = OPERATOR(problem)
    return (results[0], results[1]) if return_state else results[0]


def selective_scan_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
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
    out: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`selective_scan` on a pool of states, to decode or to prefill. It updates `state` in place, with no gradient.

    `state` is [slots, channels, N]. It, the slots, the snapshots and `out` are as in `delta_rule_step`, and the rest as
    in `selective_scan`.
    """
    tokens = checked_tokens(x, dt, A, B, C, D, z, dt_bias)
    checks.check_float("state", state, x.device)
    checks.check_shape("state", state, "[slots, channels, N]", (*state.shape[:1], *A.shape))
    checks.check_out(out, x, x.shape)
    pool = StatePool(
        state=state, slots=slots, token_slots=token_slots, initial_slots=initial_slots, snapshot_counts=snapshot_counts,
        snapshot_slots=snapshot_slots, accepted=accepted, padding_slot=padding_slot,
    )  # fmt: skip
    pool.check(x, cu_seqlens)
    step = Step(
        **tokens, dt_softplus=bool(dt_softplus), cu_seqlens=cu_seqlens, pool=pool, out=out,
        backend=backends.requested(backend),
    )  # fmt: skip
    return STEP(step)[0]


def checked_tokens(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None, dt_bias: Tensor | None
) -> dict[str, Any]:
    """These arguments by name, as a problem has them. Each may have a dtype of its own."""
    checks.check_float("x", x)
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, time, channels], got {list(x.shape)}")
    (batch, length, channels), device = x.shape, x.device
    for name, given in (("dt", dt), ("A", A), ("B", B), ("C", C)):
        checks.check_float(name, given, device)
    checks.check_shape("dt", dt, "like x", x.shape)
    if A.dim() != 2 or A.shape[0] != channels or not 1 <= A.shape[1] <= MAX_STATE_SIZE:
        raise ValueError(f"A must have shape [channels, N] = [{channels}, 1 to {MAX_STATE_SIZE}], got {list(A.shape)}")
    size, groups = A.shape[1], B.shape[2] if B.dim() == 4 else 1
    meaning = "[batch, time, N] or [batch, time, groups, N]"
    checks.check_shape("B", B, meaning, (batch, length, size), (batch, length, groups, size))
    checks.check_shape("C", C, "like B", B.shape)
    if groups == 0 or channels % groups:
        raise ValueError(f"B must have a number of groups that divides the {channels} channels, got {groups}")
    checks.check_optional("z", z, device, "like x", x.shape)
    checks.check_optional("D", D, device, "[channels]", (channels,))
    checks.check_optional("dt_bias", dt_bias, device, "[channels]", (channels,))
    if B.dim() == 3:
        B, C = B[:, :, None], C[:, :, None]
    return {"x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias}
