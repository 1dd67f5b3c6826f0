"""`seqmix.causal_conv` and `seqmix.causal_conv_step`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.conv.ops import OPERATOR, STEP
from seqmix.ops.conv.problem import MAX_DILATION, MAX_WIDTH, Problem, Step
from seqmix.runtime import backends, checks
from seqmix.runtime.slots import StatePool


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dilation: int = 1,
    backend: str | None = None,
) -> Any:
    """A depthwise convolution over each token and the few before it, summed in float32.

    Args:
        x: [batch, time, channels].
        weight: [channels, width], with a width from 2 to 8. The last column weighs the current token.
        bias: [channels].
        activation: None or "silu".
        initial_state: [sequences, (width - 1) * dilation, channels]: the tokens before the first, oldest first.
            Zero by default.
        return_state: also return as many of the last tokens, in the dtype of `x`.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1.
        seq_idx: [batch, time] integers, in place of `cu_seqlens`: a token reads only those with its own number, and
            gives zeros if that is negative. The initial state has the number of its row's first token.
        dilation: the distance between the tokens that are read.
        backend: "triton" or "eager", to force one.

    Returns:
        The output, with the shape and dtype of `x`; or (output, final state) with `return_state`.
    """
    dilation, silu = checked_options(x, weight, bias, activation, dilation)
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, x.shape[0])
    if seq_idx is not None:
        checks.check_integers("seq_idx", seq_idx, x.device, "[batch, time]", x.shape[:2])
        if cu_seqlens is not None or return_state:
            raise ValueError("seq_idx cannot go with cu_seqlens or return_state, got both")
    problem = Problem(
        x=x, weight=weight, bias=bias, cu_seqlens=cu_seqlens, dilation=dilation, silu=silu, initial_state=initial_state,
        seq_idx=seq_idx, return_state=bool(return_state), backend=backends.requested(backend),
    )  # fmt: skip
    meaning = "[sequences, (width - 1) * dilation, channels]"
    checks.check_optional("initial_state", initial_state, x.device, meaning, problem.state_shape)
    results = OPERATOR(problem)
    return (results[0], results[1]) if return_state else results[0]


def causal_conv_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor,
    activation: str | None = None,
    slots: Tensor | None = None,
    token_slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_counts: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    padding_slot: int = -1,
    deterministic: bool = False,
    out: Tensor | None = None,
    dilation: int = 1,
    backend: str | None = None,
) -> Tensor:
    """`causal_conv` on a pool of states, to decode or to prefill. It updates `state` in place, and has no gradient.

    `state` is [slots, kept, channels] with any strides: each slot's last `kept` tokens, oldest first. `kept` is at
    least (width - 1) * dilation. The slots, the snapshots and `out` are as in `delta_rule_step`, and the rest as in
    `causal_conv`.

    With `accepted` and no table, a slot keeps the drafts too, in rows after the first (width - 1) * dilation. Give
    calls without `accepted` only those first rows. With `deterministic`, the call raises if `state` would round `x`.
    The bits are otherwise always those of `causal_conv`.
    """
    dilation, silu = checked_options(x, weight, bias, activation, dilation)
    checks.check_float("state", state, x.device)
    checks.check_out(out, x, x.shape)
    pool = StatePool(
        state=state, slots=slots, token_slots=token_slots, initial_slots=initial_slots, snapshot_counts=snapshot_counts,
        snapshot_slots=snapshot_slots, accepted=accepted, padding_slot=padding_slot,
    )  # fmt: skip
    step = Step(
        x=x, weight=weight, bias=bias, cu_seqlens=cu_seqlens, dilation=dilation, silu=silu, pool=pool, out=out,
        backend=backends.requested(backend),
    )  # fmt: skip
    if state.dim() != 3 or state.shape[1] < step.reach or state.shape[2] != x.shape[2]:
        raise ValueError(f"state must have shape [slots, {step.reach} or more, {x.shape[2]}], got {list(state.shape)}")
    if deterministic and torch.promote_types(x.dtype, state.dtype) != state.dtype:
        raise ValueError(f"state must hold {x.dtype} exactly for deterministic=True, got {state.dtype}")
    pool.check(x, cu_seqlens, keeps_drafts=True)
    return STEP(step)[0]


def checked_options(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
) -> tuple[int, bool]:
    """Check the arguments that every call has. Returns the dilation, and whether to apply SiLU."""
    checks.check_float("x", x)
    checks.check_float("weight", weight, x.device)
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, time, channels], got {list(x.shape)}")
    channels = x.shape[2]
    if weight.dim() != 2 or weight.shape[0] != channels or not 2 <= weight.shape[1] <= MAX_WIDTH:
        needed = f"[channels, width] = [{channels}, 2 to {MAX_WIDTH}]"
        raise ValueError(f"weight must have shape {needed}, got {list(weight.shape)}")
    checks.check_optional("bias", bias, x.device, "[channels]", (channels,))
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}")
    return checks.checked_integer("dilation", dilation, 1, MAX_DILATION), activation == "silu"
