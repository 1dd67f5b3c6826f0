"""The functions of causal-conv1d, on [batch, channels, time]. They are fastest when channels are contiguous."""

import torch
from torch import Tensor

import seqmix
from seqmix.runtime import checks, sequences
from seqmix.runtime.slots import check_range, check_writers

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are [batch, channels, width - 1]. `seq_idx` [batch, time] numbers the sequences, with padding below 0."""
    checks.check_tensor("x", x)
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, channels, time], got {list(x.shape)}")
    if seq_idx is not None and return_final_states:
        raise ValueError("seq_idx cannot go with return_final_states, got both")
    results = seqmix.causal_conv(
        x.mT, weight, bias, activation="silu" if activation == "swish" else activation, seq_idx=seq_idx,
        initial_state=None if initial_states is None else initial_states.mT, return_state=return_final_states,
    )  # fmt: skip
    if not return_final_states:
        return results.mT
    return results[0].mT, results[1].mT if final_states_out is None else final_states_out.copy_(results[1].mT)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is [batch, channels] or [batch, channels, time]. `conv_state` [slots, channels, kept] is updated in place.

    With `cache_seqlens` [batch] it is a ring, in which token t has the place t % kept.
    """
    checks.check_tensor("conv_state", conv_state)
    conv_state = conv_state.detach()  # it may have come from a prefill with gradients on
    if cache_seqlens is not None:
        checks.check_integers("cache_seqlens", cache_seqlens, x.device, "[batch]", x.shape[:1])
        checks.check_float("conv_state", conv_state, x.device)
        checks.check_writable("conv_state", conv_state)
        checks.check_integers("conv_state_indices", conv_state_indices, x.device, "[batch]", x.shape[:1])
        if conv_state_indices is None and len(conv_state) < len(x):
            raise ValueError(f"conv_state must have a slot for each of {len(x)} sequences, got {len(conv_state)}")
        if not torch.compiler.is_compiling() and conv_state_indices is not None and x.is_cpu:
            check_range("conv_state_indices", conv_state_indices, len(conv_state))
            check_writers("conv_state_indices", [], conv_state_indices[:, None].tolist())
        return _update_ring(x, conv_state, (weight, bias, activation), cache_seqlens, conv_state_indices)
    out = seqmix.causal_conv_step(
        x[:, None] if x.dim() == 2 else x.mT, weight, bias, state=conv_state.mT, slots=conv_state_indices,
        activation="silu" if activation == "swish" else activation,
    )  # fmt: skip
    return out[:, 0] if x.dim() == 2 else out.mT


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """From packed tokens [total, channels], each sequence's last ones as [sequences, channels, state_len]."""
    checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, 1)
    bounds = sequences.checked("cu_seqlens", cu_seqlens, len(x))
    tokens = bounds[1:, None] + torch.arange(-state_len, 0, device=x.device)
    states = x[tokens.clamp(min=0)].where((tokens >= bounds[:-1, None])[..., None], 0)
    return states.masked_fill(bounds[0] == sequences.INVALID, torch.nan).mT


def _update_ring(
    x: Tensor, rings: Tensor, options: tuple[Tensor, Tensor | None, str | None], lengths: Tensor, slots: Tensor | None
) -> Tensor:
    """Unroll each ring, oldest token first, take the step on that copy, and roll it back."""
    rows = torch.arange(len(x), device=x.device)
    slots = rows if slots is None else slots.long()
    refused = (slots >= len(rings)) | ((slots >= 0) & ((slots == slots[:, None]).sum(1) > 1))
    live, kept = (slots >= 0) & ~refused, rings.shape[2]
    places = (lengths[:, None, None] + torch.arange(kept, device=x.device)).expand(-1, rings.shape[1], -1)
    state = rings[slots * live].gather(2, places % kept)
    out = causal_conv1d_update(x, state, *options, conv_state_indices=rows.where(live, -1))
    tokens = 1 if x.dim() == 2 else x.shape[2]
    rings[slots[live]] = state.scatter(2, (places + tokens) % kept, state)[live]
    return out.masked_fill(refused.view(-1, *[1] * (out.dim() - 1)), torch.nan)
