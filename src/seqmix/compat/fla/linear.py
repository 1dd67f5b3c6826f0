"""fla's linear attention, its HGRN and its softmax attention."""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.compat.fla.calls import Call, check_gate
from seqmix.runtime import sequences


def chunk_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, return_intermediate_states: bool = False, **hints: Any,
) -> Any:  # fmt: skip
    check_gate(g, 4, "[batch, time, heads, K]")
    call = Call.of(initial_state, output_final_state, state_v_first, hints, None, return_intermediate_states)
    return call.run("linear_attention", q, k, v, g, scale=scale, cu_seqlens=cu_seqlens)


def fused_recurrent_gla(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, gv: None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None, **hints: Any,
) -> Any:  # fmt: skip
    check_gate(gk, 4, "[batch, time, heads, K]", "gk")
    if gv is not None:
        raise ValueError("gv must be None, since seqmix has no decay per value channel, got a tensor")
    call = Call.of(initial_state, output_final_state, state_v_first, hints)
    return _recur(call, (q, k, v, gk), scale, cu_seqlens, reverse, out)


def chunk_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, **hints: Any,
) -> Any:  # fmt: skip
    call = Call.of(initial_state, output_final_state, state_v_first, hints)
    return call.run("linear_attention", q, k, v, _head_gate(g, g_gamma), scale=scale, cu_seqlens=cu_seqlens)


def fused_chunk_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:  # fmt: skip
    return chunk_simple_gla(q, k, v, g, g_gamma, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    reverse: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None,
    **hints: Any,
) -> Any:  # fmt: skip
    call = Call.of(initial_state, output_final_state, state_v_first, hints)
    return _recur(call, (q, k, v, _head_gate(g, g_gamma)), scale, cu_seqlens, reverse, out)


def chunk_lightning_attn(
    q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, cu_seqlens: Tensor | None = None,
    **hints: Any,
) -> Any:  # fmt: skip
    decays = _lightning_decays(q, layer_idx, num_layers)
    return chunk_simple_gla(
        q, k, v, None, decays, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **hints
    )


def fused_recurrent_lightning_attn(
    q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    cu_seqlens: Tensor | None = None, out: Tensor | None = None,
) -> Any:  # fmt: skip
    call = Call.of(initial_state, output_final_state, False, {})
    return _recur(call, (q, k, v, _lightning_decays(q, layer_idx, num_layers)), scale, cu_seqlens, reverse, out)


def chunk_hgrn(
    x: Tensor, g: Tensor, initial_state: Tensor | None = None, output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:  # fmt: skip
    """h = exp(g) h + x, on [batch, time, channels]."""
    states: dict[str, Any] = {"initial_state": initial_state, "return_state": output_final_state}
    results = seqmix.scan(g, x, log_gates=True, cu_seqlens=cu_seqlens, **states)
    return (results[0], results[1].to(x.dtype)) if output_final_state else (results, None)


fused_recurrent_hgrn = chunk_hgrn


def parallel_attn(
    q: Tensor, k: Tensor, v: Tensor, g: None = None, scale: float | None = None, window_size: int | None = None,
    cu_seqlens: Tensor | None = None, chunk_indices: Tensor | None = None, *, sink_bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Causal softmax attention."""
    if g is not None:
        raise ValueError("g must be None, since seqmix's attention has no forgetting gate, got a tensor")
    out = seqmix.attention(
        q, k, v, causal=True, scale=scale, window=window_size, sinks=sink_bias, cu_seqlens=cu_seqlens
    )
    return out.to(output_dtype or out.dtype)


def _head_gate(g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    check_gate(g, 3, "[batch, time, heads]")
    check_gate(g_gamma, 1, "[heads]", "g_gamma")
    return g if g_gamma is None else g_gamma if g is None else g + g_gamma


def _lightning_decays(q: Tensor, layer: int, layers: int) -> Tensor:
    heads = q.shape[2]
    return torch.arange(heads, dtype=torch.float32, device=q.device) * (-8 / heads * (1 - layer / layers))


def _recur(
    call: Call, tensors: tuple[Any, ...], scale: float | None, bounds: Tensor | None, reverse: bool, out: Tensor | None
) -> Any:
    """In `reverse`, time is flipped, and with it the order of packed sequences."""

    def reordered(states: Tensor | None) -> Tensor | None:
        return states.flip(0) if states is not None and reverse and bounds is not None else states

    if reverse:
        tensors = tuple(x if x is None or x.dim() == 1 else x.flip(1) for x in tensors)
        if bounds is not None:  # INVALID ones land past the end, and so stay invalid
            bounds = tensors[0].shape[1] - sequences.checked("cu_seqlens", bounds, tensors[0].shape[1]).flip(0)
    call = call._replace(initial_state=reordered(call.initial_state))
    result, final = call.run("linear_attention", *tensors, scale=scale, cu_seqlens=bounds)
    result = result.flip(1) if reverse else result
    return result if out is None else out.copy_(result), reordered(final)
