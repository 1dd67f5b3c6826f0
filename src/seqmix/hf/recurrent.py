"""The delta rule, the convolution, the gated norm and the RG-LRU, as transformers' hybrid models call them.

Each takes the function that it replaces as its first argument.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.hf import notices, padding, states
from seqmix.hf.packing import KEYWORD, REAL, packing_of

Function = Callable[..., Any]
TOO_WIDE = f"its heads are wider than {MAX_KEY_SIZE} and {MAX_VALUE_SIZE}"
_FUSED_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


class NormForm(NamedTuple):
    """Options of `seqmix.gated_rms_norm`."""

    activation: str
    group_size: int | None
    norm_before_gate: bool


def fits_heads(keys: Tensor, values: Tensor) -> bool:
    return keys.shape[-1] <= MAX_KEY_SIZE and values.shape[-1] <= MAX_VALUE_SIZE


def _state_shape(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return value.shape[2], query.shape[3], value.shape[3]


def delta_rule(
    stock: Function, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **more: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    packing, (batch, length) = packing_of(more), query.shape[:2]
    fits = fits_heads(query, value)
    if fits and output_final_state and states.takes(initial_state, _state_shape(query, value), packing is not None):
        tokens = {"q": query.to(value.dtype), "k": key.to(value.dtype), "v": value, "beta": beta, "log_decay": g}
        return states.advance(
            seqmix.delta_rule_step, tokens, initial_state, more.get(REAL), normalize_qk=use_qk_l2norm_in_kernel
        )
    if (real := more.get(REAL)) is not None:  # padding neither decays the state nor writes to it
        g, beta = g.where(real.view(batch, length, *(1,) * (g.dim() - 2)), 0), beta * real[..., None]
    tensors = query.to(value.dtype), key.to(value.dtype), value, beta
    if packing is not None:
        if states.is_exact() and (packing.boundaries is None or initial_state is not None):
            raise ValueError("deterministic=True needs the boundaries of packed sequences, and no earlier state")
        if fits and packing.boundaries is not None and initial_state is None and packing.starts.shape[1] == length:
            bounds = packing.boundaries.to(query.device)
            return _packed_delta_rule((*tensors, g), bounds, output_final_state, use_qk_l2norm_in_kernel)
        # A decay of zero ends a sequence too, and needs no count of them. Stock's sums of gates must stay finite.
        starts = packing.starts[:, :length].to(g.device).view(batch, length, *(1,) * (g.dim() - 2))
        g = g.masked_fill(starts, -torch.inf if fits else -100)
    if packing is not None and packing.split is not None and fits:
        return packing.split.run("delta_rule", *tensors, g, normalize_qk=use_qk_l2norm_in_kernel), None
    if not fits:
        notices.warn_once(0, f"a delta rule runs on transformers' code, as {TOO_WIDE}")
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return stock(query, key, value, g=g, beta=beta, initial_state=initial_state, **options)
    results = seqmix.delta_rule(
        *tensors, g, initial_state=initial_state, normalize_qk=use_qk_l2norm_in_kernel, return_state=output_final_state,
        deterministic=states.is_exact(),
    )  # fmt: skip
    return results if output_final_state else (results, None)


def _packed_delta_rule(
    tensors: tuple[Tensor, ...], bounds: Tensor, return_state: bool, normalize_qk: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, beta, g = (x.flatten(0, 1)[None] for x in tensors)
    results = seqmix.delta_rule(
        q, k, v, beta, g, normalize_qk=normalize_qk, cu_seqlens=bounds, return_state=return_state,
        deterministic=states.is_exact(),
    )  # fmt: skip
    if not return_state:
        return results.view(tensors[2].shape), None
    # A cache holds one state a row: that of the row's last sequence.
    (out, final), (batch, length) = results, tensors[0].shape[:2]
    last = torch.bucketize(torch.arange(1, batch + 1, device=q.device) * length, bounds.long()) - 1
    return out.view(tensors[2].shape), final[last.clamp(0, final.shape[0] - 1)]


def delta_rule_step(
    stock: Function, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **more: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    can_step = not (torch.is_grad_enabled() or states.is_exact()) and fits_heads(query, value)
    if initial_state is None or initial_state.shape[1:] != _state_shape(query, value) or not can_step:
        return delta_rule(
            stock, query, key, value, g, beta, 64, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
    state = initial_state.to(torch.promote_types(value.dtype, torch.float32), copy=True)
    q, k = query.to(value.dtype), key.to(value.dtype)
    return seqmix.delta_rule_step(q, k, value, beta, g, state=state, normalize_qk=use_qk_l2norm_in_kernel), state


def _activated(x: Tensor, activation: str | None) -> Tensor:
    """With the activation that the kernel lacks."""
    if activation in _FUSED_ACTIVATIONS:
        return x
    from transformers.activations import ACT2FN

    return ACT2FN[activation](x)


def convolve(
    stock: Function | None, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None, dilation: int = 1, **more: Any,
) -> Tensor:  # fmt: skip
    """On [batch, channels, time]. A cache may have put tokens in front, which belong to each row's first sequence."""
    packing, numbers = packing_of(more), None
    convolution: Function = seqmix.causal_conv
    if packing is not None and packing.split is not None:
        convolution, numbers = partial(packing.split.run, "causal_conv"), packing.split.numbers.to(weight.device)
    elif packing is not None:
        numbers = F.pad(packing.numbers.to(weight.device), (hidden_states.shape[2] - packing.numbers.shape[1], 0))
    fused = _FUSED_ACTIVATIONS.get(activation)
    out = convolution(hidden_states.mT, weight, bias, activation=fused, seq_idx=numbers, dilation=dilation)
    return _activated(out, activation).mT


def convolve_step(
    stock: Function | None, hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:  # fmt: skip
    if torch.is_grad_enabled():
        history = torch.cat([conv_state, hidden_states], -1)
        conv_state.copy_(history[..., -conv_state.shape[-1] :])
        return convolve(stock, history, weight, bias, activation)[..., -hidden_states.shape[-1] :]
    fused = _FUSED_ACTIVATIONS.get(activation)
    out = seqmix.causal_conv_step(hidden_states.mT, weight, bias, state=conv_state.mT, activation=fused)
    return _activated(out, activation).mT


def gated_norm(
    form: NormForm, stock: Function, module: Any, hidden_states: Tensor, gate: Tensor | None = None
) -> Tensor:
    if gate is None or gate.shape != hidden_states.shape:
        return stock(module, hidden_states, gate)
    return seqmix.gated_rms_norm(hidden_states, gate, module.weight, eps=module.variance_epsilon, **form._asdict())


def griffin_convolution(stock: Function, module: Any, x: Tensor, **more: Any) -> Tensor:
    return convolve(None, x, module.weight[:, 0], module.bias, **more)


def griffin_scan(
    stock: Function, module: Any, hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor,
    recurrent_states: Tensor | None, **unused: Any,
) -> Any:  # fmt: skip
    return seqmix.scan(recurrent_gate * ~reset, hidden_states, initial_state=recurrent_states, return_state=True)


def griffin_block(
    stock: Function, module: Any, input_states: Tensor, position_ids: Tensor, attention_mask: Any,
    use_cache: bool = True, **more: Any,
) -> Any:  # fmt: skip
    """RecurrentGemma's block is told neither of packed sequences nor of padding. It keeps its states on its modules."""
    packing, real, (batch, length, _) = packing_of(more), more.get(REAL), input_states.shape
    if packing is None and real is None:
        return stock(module, input_states, position_ids, attention_mask, use_cache, **more)
    order = padding.Compaction(input_states.new_ones(batch, length, dtype=torch.bool) if real is None else real)
    tokens, positions = order.apply(input_states), order.apply(position_ids.expand(batch, length))
    history, kept = module.linear_x(tokens).mT, module.conv1d_width - 1
    if use_cache and length == 1 and module.conv1d_state is not None and len(module.conv1d_state) == batch:
        history = torch.cat([module.conv1d_state, history], 2)
    elif packing is not None or not use_cache or module.conv1d_state is None or len(module.conv1d_state) != batch:
        module.rg_lru.recurrent_states = None
    if packing is not None:
        packing = order.packing(packing)
        positions = torch.where(packing.starts, 0, positions)
    before = module.rg_lru.recurrent_states
    x = module.rg_lru(module.conv_1d(history, **{KEYWORD: packing}).mT[:, -length:], positions)
    module.conv1d_state = padding.window_before(history, length - order.counts, kept) if use_cache else None
    if real is not None:
        # The scan's state after the last real token is its output there.
        last = x.gather(1, (order.counts - 1).clamp(min=0)[..., None].expand(-1, 1, x.shape[2]))[:, 0]
        last = torch.where(order.counts == length, module.rg_lru.recurrent_states, last)
        module.rg_lru.recurrent_states = last.where(order.counts > 0, 0 if before is None else before)
    return order.undo(module.linear_out(x * module.act_fn(module.linear_y(tokens)))), None
