"""The delta-rule functions of flash-linear-attention.

Each returns (output, final state or None). A state is float32 [N, HV, K, V], or [N, HV, V, K] with `state_v_first`.
Hints about how to compute are accepted and ignored. Any other unknown keyword is refused by name.
"""

from typing import Any

import torch
from torch import Tensor

import seqmix

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_beta_sigmoid",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

_HINTS = (
    "cu_seqlens_cpu",
    "chunk_indices",
    "chunk_size",
    "safe_gate",
    "disable_recompute",
    "max_seqlen",
    "max_num_seqs",
    "use_graph",
)
# Features that seqmix lacks, which callers often pass switched off.
_ONLY_OFF = ("head_first", "return_intermediate_states", "cp_context")
Result = tuple[Tensor, Tensor | None]


def fused_beta_sigmoid(x: Tensor, scale: float = 1.0) -> Tensor:
    return seqmix.beta_sigmoid(x, scale)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **hints: Any,
) -> Result:
    _check_hints(hints)
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    return _run((q, k, v, beta), initial_state, output_final_state, False, options)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **hints: Any,
) -> Result:
    state_v_first = _v_first(state_v_first, hints)
    _check_hints(hints | {"cp_context": cp_context, "return_intermediate_states": return_intermediate_states})
    _check_gate(g, 3, "[batch, time, value heads]")
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval) | _gate(use_gate_in_kernel, g, A_log, dt_bias, None)
    return _run((q, k, v, beta, g), initial_state, output_final_state, state_v_first, options)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **hints: Any,
) -> Result:
    state_v_first = _v_first(state_v_first, hints)
    _check_hints(hints | {"cp_context": cp_context, "return_intermediate_states": return_intermediate_states})
    _check_gate(g, 4, "[batch, time, value heads, K]")
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    if use_gate_in_kernel and A_log is None:
        A_log = g.new_zeros(g.shape[2], dtype=torch.float32)
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= _gate(use_gate_in_kernel, g, A_log, dt_bias, lower_bound)
    return _run((q, k, v, beta, g), initial_state, output_final_state, state_v_first, options)


def fused_recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, *args: Any, **kwargs: Any
) -> Result:
    """Takes the arguments of `chunk_delta_rule`. Beta is 1 by default."""
    return chunk_delta_rule(q, k, v, v.new_ones(v.shape[:3]) if beta is None else beta, *args, **kwargs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **hints: Any,
) -> Result:
    state_v_first = _v_first(state_v_first, hints)
    _check_hints(hints)
    _check_gate(g, 3, "[batch, time, value heads]")
    if gv is not None:
        raise ValueError("gv must be None, since seqmix has no decay per value channel, got a tensor")
    if gk is not None and use_gate_in_kernel:
        raise ValueError("gk must be None with use_gate_in_kernel, got a tensor")
    gate = g if gk is None else gk if g is None else gk + g[..., None]
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval) | _gate(use_gate_in_kernel, g, A_log, dt_bias, None)
    tensors = q, k, v, v.new_ones(v.shape[:3]) if beta is None else beta, gate
    return _run(tensors, initial_state, output_final_state, state_v_first, options)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **hints: Any,
) -> Result:
    return chunk_kda(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound=lower_bound, state_v_first=state_v_first,
        cu_seqlens=cu_seqlens, A_log=A_log, dt_bias=dt_bias, **hints,
    )  # fmt: skip


def _v_first(state_v_first: bool, hints: dict[str, Any]) -> bool:
    """Takes the older name of this option out of `hints`."""
    if "transpose_state_layout" in hints and state_v_first:
        raise ValueError("transpose_state_layout is the older name of state_v_first, got both")
    return hints.pop("transpose_state_layout", state_v_first)


def _check_hints(hints: dict[str, Any]) -> None:
    for name, value in hints.items():
        if name not in _HINTS and not (name in _ONLY_OFF and (value is None or value is False)):
            raise TypeError(f"{name} is not supported, got {name}={value!r}; the extra keywords allowed are {_HINTS}")


def _check_gate(g: Tensor | None, rank: int, meaning: str) -> None:
    if isinstance(g, Tensor) and g.dim() != rank:
        raise ValueError(f"g must have shape {meaning}, got {list(g.shape)}")


def _beta(logits: bool, allow_neg_eigval: bool) -> dict[str, Any]:
    if allow_neg_eigval and not logits:
        raise ValueError("allow_neg_eigval doubles the sigmoid and needs use_beta_sigmoid_in_kernel=True, got False")
    return {"beta_logits": logits, "beta_scale": 2.0 if allow_neg_eigval else 1.0}


def _gate(raw: bool, g: Any, A_log: Any, dt_bias: Any, lower_bound: float | None) -> dict[str, Any]:
    """As in fla, the formula's parameters may have any shape, and have no effect on gates that are already log decays."""
    if not raw:
        return {}
    if A_log is None or g is None:
        raise ValueError(f"use_gate_in_kernel needs g and A_log, got {'A_log' if A_log is None else 'g'}=None")
    A_log, dt_bias = (x.flatten() if isinstance(x, Tensor) else x for x in (A_log, dt_bias))
    return {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}


def _run(
    tensors: tuple[Any, ...], state: Tensor | None, return_state: bool, v_first: bool, options: dict[str, Any]
) -> Result:
    dtypes = [x.dtype for x in tensors[:3] if isinstance(x, Tensor) and x.is_floating_point()]
    if len(dtypes) == 3 and len(set(dtypes)) > 1 and not torch.is_autocast_enabled(tensors[0].device.type):
        widest = torch.promote_types(torch.promote_types(*dtypes[:2]), dtypes[2])
        out, state = _run((*(x.to(widest) for x in tensors[:3]), *tensors[3:]), state, return_state, v_first, options)
        return out.to(dtypes[2]), state
    state = state.mT if v_first and state is not None else state
    q, decoding = tensors[0], state is not None and options["cu_seqlens"] is None and not torch.is_grad_enabled()
    if state is not None and decoding and q.dim() == 4 and q.shape[1] == 1 and len(state) == len(q):
        state = state.to(torch.promote_types(q.dtype, torch.float32), copy=True)
        del options["cu_seqlens"]
        out = seqmix.delta_rule_step(*tensors, state=state, **options)
        results: Any = (out, state) if return_state else out
    else:
        results = seqmix.delta_rule(*tensors, initial_state=state, return_state=return_state, **options)
    if not return_state:
        return results, None
    return results[0], results[1].mT.contiguous() if v_first else results[1]
