"""fla's delta rules."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.compat.fla.calls import Call, check_gate
from seqmix.runtime import checks, sequences

_CHUNKS_OF_2024 = 16, 32, 64, 128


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
) -> Any:
    if isinstance(scale, int) and scale in _CHUNKS_OF_2024:
        warnings.warn(
            f"scale={scale} looks like the chunk size of fla's interface of 2024, whose tensors are "
            "[batch, heads, time, dim]. For that, import chunk_delta_rule from seqmix.compat.fla_2024.",
            stacklevel=2,
        )
    call = Call.of(initial_state, output_final_state, False, hints)
    return call.run(
        "delta_rule", q, k, v, beta, scale=scale, normalize_qk=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens
    )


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
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **hints: Any,
) -> Any:
    call = Call.of(initial_state, output_final_state, state_v_first, hints, cp_context, return_intermediate_states)
    check_gate(g, 3, "[batch, time, value heads]")
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval) | _gate(use_gate_in_kernel, g, A_log, dt_bias, None)
    return call.run("delta_rule", q, k, v, beta, g, **options)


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
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **hints: Any,
) -> Any:
    call = Call.of(initial_state, output_final_state, state_v_first, hints, cp_context, return_intermediate_states)
    check_gate(g, 4, "[batch, time, value heads, K]")
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    if use_gate_in_kernel and A_log is None:
        A_log = g.new_zeros(g.shape[2], dtype=torch.float32)
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= _gate(use_gate_in_kernel, g, A_log, dt_bias, lower_bound)
    return call.run("delta_rule", q, k, v, beta, g, **options)


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **hints: Any,
) -> Any:
    """DeltaProduct. k, v and beta have `num_householder` steps for each token.

    The state decays before a token's first step, and is read after its last.
    """
    call, steps = Call.of(initial_state, output_final_state, False, hints), num_householder
    checks.checked_integer("num_householder", steps, 1, None)
    checks.check_float("q", q)
    checks.check_float("k", k)
    checks.check_shape("k", k, "[batch, time * num_householder, heads, K]", (len(q), q.shape[1] * steps, *q.shape[2:]))
    check_gate(g, 3, "[batch, time, value heads]")
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, len(q))
        cu_seqlens = sequences.checked("cu_seqlens", cu_seqlens, q.shape[1]) * steps
    decays = None if g is None else F.pad(g[:, :, None], (0, 0, 0, steps - 1)).flatten(1, 2)
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    out, state = call.run("delta_rule", q.repeat_interleave(steps, 1), k, v, beta, decays, **options)
    return out[:, steps - 1 :: steps].contiguous(), state


def fused_recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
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
) -> Any:
    call = Call.of(initial_state, output_final_state, state_v_first, hints)
    check_gate(g, 3, "[batch, time, value heads]")
    if gv is not None:
        raise ValueError("gv must be None, since seqmix has no decay per value channel, got a tensor")
    if gk is not None and use_gate_in_kernel:
        raise ValueError("gk must be None with use_gate_in_kernel, got a tensor")
    gate = g if gk is None else gk if g is None else gk + g[..., None]
    options = {"scale": scale, "normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    options |= _beta(use_beta_sigmoid_in_kernel, allow_neg_eigval) | _gate(use_gate_in_kernel, g, A_log, dt_bias, None)
    return call.run("delta_rule", q, k, v, v.new_ones(v.shape[:3]) if beta is None else beta, gate, **options)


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
) -> Any:
    return chunk_kda(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound=lower_bound, state_v_first=state_v_first,
        cu_seqlens=cu_seqlens, A_log=A_log, dt_bias=dt_bias, **hints,
    )  # fmt: skip


def _beta(logits: bool, allow_neg_eigval: bool) -> dict[str, Any]:
    if allow_neg_eigval and not logits:
        raise ValueError("allow_neg_eigval doubles the sigmoid and needs use_beta_sigmoid_in_kernel=True, got False")
    return {"beta_logits": logits, "beta_scale": 2.0 if allow_neg_eigval else 1.0}


def _gate(raw: bool, g: Any, A_log: Any, dt_bias: Any, lower_bound: float | None) -> dict[str, Any]:
    """As in fla, the formula's parameters may have any shape, and are ignored if the gates are log decays."""
    if not raw:
        return {}
    if A_log is None or g is None:
        raise ValueError(f"use_gate_in_kernel needs g and A_log, got {'A_log' if A_log is None else 'g'}=None")
    A_log, dt_bias = (x.flatten() if isinstance(x, Tensor) else x for x in (A_log, dt_bias))
    return {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}


def fused_kda_gate(
    g: Tensor, A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """Log decays from raw gates [..., heads, K]. `use_gate_in_kernel` does the same without this pass."""
    checks.check_float("g", g)
    if A_log is not None and (g.dim() < 2 or A_log.numel() != g.shape[-2]):
        raise ValueError(
            f"g must have shape [..., heads, K] with the {A_log.numel()} heads of A_log, got {list(g.shape)}"
        )
    raw = g.float() if dt_bias is None else g.float() + dt_bias.view(g.shape[-2:])
    rates = 1 if A_log is None else A_log.float().exp().view(-1, 1)
    return (-rates * F.softplus(raw) if lower_bound is None else lower_bound * (rates * raw).sigmoid()).to(output_dtype)
