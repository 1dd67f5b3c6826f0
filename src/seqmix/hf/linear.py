"""Mamba-2 and lightning attention, as transformers' models call them.

Each takes the function that it replaces as its first argument.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.chunked.gates import mamba_dt
from seqmix.compat import mamba_ssm
from seqmix.hf import notices, states
from seqmix.hf.packing import REAL, packing_of
from seqmix.hf.recurrent import TOO_WIDE, Function, fits_heads
from seqmix.runtime.precision import wide


def split_scan(stock: Function, *args: Any, **more: Any) -> None:
    """With no result, a layer goes on to call its convolution, its scan and its own norm and projection."""


def chunk_scan(
    stock: Function, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
    D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: Sequence[float] = (0.0, math.inf), return_final_states: bool = False,
    z: Tensor | None = None, **more: Any,
) -> Any:  # fmt: skip
    packing, x = packing_of(more), hidden_states
    rule: dict[str, Any] = {"A": A, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    shape = *x.shape[2:], B.shape[3]
    if return_final_states and fits_heads(B, x) and states.takes(initial_states, shape, packing is not None):
        tokens = _tokens(x, dt, B, C)
        out, state = states.advance(
            seqmix.linear_attention_step, tokens, initial_states, more.get(REAL), **rule, scale=1.0
        )
        return _gated(out, z), state
    if states.is_exact():  # `takes` lets no step go on from this call's state, so that needs only its shape
        out = _gated(_exact_scan(_tokens(x, dt, B, C), packing, rule), z)
        return (out, x.new_full((len(x), *shape), torch.nan)) if return_final_states else out
    if (real := more.get(REAL)) is not None:  # with a dt of zero, padding neither decays the state nor writes to it
        dt = mamba_dt(dt.to(wide(dt)), dt_bias, dt_softplus, dt_limit) * real[..., None]
        dt_bias, dt_softplus, dt_limit = None, False, (-math.inf, math.inf)
    hidden_states = _in_range(hidden_states)
    options: dict[str, Any] = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": initial_states}
    options |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "return_final_states": return_final_states}
    if not fits_heads(B, hidden_states):
        notices.warn_once(0, f"a Mamba-2 layer runs on transformers' code, which mixes packed sequences, as {TOO_WIDE}")
        return stock(hidden_states, dt, A, B, C, chunk_size, **options)
    if packing is not None and packing.split is not None:
        steps = mamba_dt(dt.to(wide(dt)), dt_bias, dt_softplus, dt_limit)
        log_decay = (A * steps).masked_fill(packing.starts[..., None].to(dt.device), -math.inf)
        q, k = (x.to(hidden_states.dtype) for x in (C, B))
        out = packing.split.run("linear_attention", q, k, hidden_states, log_decay, beta=steps, D=D, scale=1.0)
        return _gated(out, z)
    numbers = None if packing is None else packing.numbers[:, : dt.shape[1]].to(dt.device)
    return mamba_ssm.mamba_chunk_scan_combined(hidden_states, dt, A, B, C, chunk_size, **options, seq_idx=numbers)


def _in_range(x: Tensor) -> Tensor:
    """Stock returns float32, which may pass float16's range until it is gated."""
    return x.float() if x.dtype == torch.float16 else x


def _tokens(x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> dict[str, Any]:
    x = _in_range(x)
    return {"q": C.to(x.dtype), "k": B.to(x.dtype), "v": x, "beta": dt}


def _gated(out: Tensor, z: Tensor | None) -> Tensor:
    return out if z is None else out * F.silu(z)


def _exact_scan(tokens: dict[str, Any], packing: Any, rule: dict[str, Any]) -> Tensor:
    shape, bounds = tokens["v"].shape, None
    if packing is not None:
        if packing.boundaries is None:
            raise ValueError("deterministic=True needs the boundaries of packed sequences, got only their numbers")
        bounds = packing.boundaries.to(tokens["v"].device)
        tokens = {name: x.flatten(0, 1)[None] for name, x in tokens.items()}
    return seqmix.linear_attention(**tokens, **rule, scale=1.0, cu_seqlens=bounds, deterministic=True).view(shape)


def state_update(
    stock: Function, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None,
    **more: Any,
) -> Tensor:  # fmt: skip
    options: dict[str, Any] = {"D": D, "z": z, "dt_bias": dt_bias, "dt_softplus": dt_softplus}
    if not fits_heads(B, hidden_states):
        return stock(state, hidden_states, dt, A, B, C, **options)
    if states.takes(state, (*hidden_states.shape[1:], B.shape[-1]), False):
        # The layers pass expansions of one number for each head. Stock limits dt only outside decoding.
        rule: dict[str, Any] = {"A": A[:, 0, 0], "D": D, "dt_softplus": dt_softplus}
        rule["dt_bias"] = dt_bias if dt_bias is None else dt_bias[:, 0]
        limit = states.running.mode.dt_limit if states.running.mode is not None and states.is_exact() else None
        tokens = _tokens(hidden_states[:, None], dt[:, None, :, 0], B[:, None], C[:, None])
        out, _ = states.advance(
            seqmix.linear_attention_step, tokens, state, None, True, **rule, dt_limit=limit, scale=1.0
        )
        return _gated(out[:, 0], z)
    if not torch.is_grad_enabled():
        return mamba_ssm.selective_state_update(state, hidden_states, dt, A, B, C, **options)
    # A step has no gradient. The layers pass expansions of one number for each head.
    out, final = mamba_ssm.mamba_chunk_scan_combined(
        hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D,
        z if z is None else z[:, None], dt_bias if dt_bias is None else dt_bias[:, 0], state.clone(),
        dt_softplus=dt_softplus, dt_limit=(-math.inf, math.inf), return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return out[:, 0]


def lightning(
    stock: Function, module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any,
    cache: Any = None, **more: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """MiniMax's layer, whose recurrence is written out in its `forward`."""
    cache, (batch, length, _) = more.get("past_key_values", cache), hidden_states.shape
    qkv = module.act_fn(module.qkv_proj(hidden_states))
    real = more.get(REAL)
    if real is None and isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:
        real = attention_mask[:, -length:] != 0
    if real is not None:
        qkv = qkv * real[..., None].to(qkv.device)
    q, k, v = qkv.view(batch, length, module.num_attention_heads, 3 * module.head_dim).split(module.head_dim, 3)
    log_decay = -module.slope_rate.flatten()
    if real is not None:
        log_decay = log_decay * real[..., None].to(q.device)
    if (packing := packing_of(more)) is not None:
        log_decay = torch.where(packing.starts[..., None].to(q.device), -math.inf, log_decay)
    state = None if cache is None else cache.get_linear_cache(module.layer_idx)
    rule: Function = seqmix.linear_attention
    if packing is not None and packing.split is not None:
        rule = partial(packing.split.run, "linear_attention")
    out, state = rule(q, k, v, log_decay, scale=1.0, initial_state=state, return_state=True)
    if cache is not None:
        cache.set_linear_cache(module.layer_idx, state)
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * module.norm(out.flatten(2))), state
