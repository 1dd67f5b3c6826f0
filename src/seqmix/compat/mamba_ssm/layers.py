"""mamba-ssm's recurrent layers.

A cache is (the convolution's last inputs [batch, channels, d_conv], the state), and lives in an `InferenceParams`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.compat.causal_conv1d import causal_conv1d_varlen_states
from seqmix.compat.mamba_ssm.generation import InferenceParams
from seqmix.compat.mamba_ssm.ssd import RMSNorm, mamba_chunk_scan_combined
from seqmix.runtime.precision import wide

Cache = tuple[Tensor, Tensor]


def depthwise(channels: int, width: int, bias: bool, **made: Any) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, width, padding=width - 1, groups=channels, bias=bias, **made)


def convolved(conv: nn.Conv1d, x: Tensor, window: Tensor | None, goes_on: bool, **options: Any) -> Tensor:
    """Of x [batch, time, channels]. A cache's `window` is updated, and read first if the call `goes_on` from it."""
    weights = conv.weight[:, 0], conv.bias
    if window is not None and goes_on:
        return seqmix.causal_conv_step(x, *weights, state=window.detach().mT, **options)
    if window is not None:
        bounds, size = options.get("cu_seqlens"), window.shape[2]
        last = (
            F.pad(x.mT, (size - x.shape[1], 0)) if bounds is None else causal_conv1d_varlen_states(x[0], bounds, size)
        )
        window.copy_(last.detach())
    return seqmix.causal_conv(x, *weights, **options)


def _step_biases(count: int, low: float, high: float, floor: float, **made: Any) -> Tensor:
    """Whose softplus is log-uniform."""
    logs = torch.empty(count, device=made["device"]).uniform_(math.log(low), math.log(high))
    return logs.exp().clamp(min=floor).expm1().log().to(made["dtype"])


def _undecayed(values: Tensor) -> nn.Parameter:
    """With the mark by which training scripts leave it out of weight decay."""
    parameter = nn.Parameter(values)
    vars(parameter)["_no_weight_decay"] = True
    return parameter


class _Recurrent(nn.Module):
    layer_idx: int | None
    conv1d: nn.Conv1d
    state_shape: tuple[int, ...]

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **unused: Any) -> Cache:
        weight = self.conv1d.weight
        window = weight.new_zeros(batch_size, weight.shape[2], len(weight), dtype=dtype).mT
        return window, weight.new_zeros(batch_size, *self.state_shape, dtype=dtype)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._mix(hidden_states, (conv_state, ssm_state), True), conv_state, ssm_state

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> Cache:
        if self.layer_idx is None:
            raise ValueError("layer_idx must say which of inference_params' caches is this layer's, got None")
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        for part in caches[self.layer_idx] if initialize_states else ():
            part.zero_()
        return caches[self.layer_idx]

    def _mix_with(self, x: Tensor, params: InferenceParams | None, count: int, **layout: Any) -> Tensor:
        if params is None:
            return self._mix(x, None, False, **layout)
        return self._mix(x, self._get_states_from_cache(params, count), params.seqlen_offset > 0, **layout)

    def _mix(self, x: Tensor, cache: Cache | None, goes_on: bool, **layout: Any) -> Tensor:
        raise NotImplementedError


class Mamba(_Recurrent):
    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: float = 2, dt_rank: Any = "auto",
        dt_min: float = 0.001, dt_max: float = 0.1, dt_init: str = "random", dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4, conv_bias: bool = True, bias: bool = False, use_fast_path: bool = True,
        layer_idx: int | None = None, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init must be 'random' or 'constant', got {dt_init!r}")
        made, channels = {"device": device, "dtype": dtype}, int(expand * d_model)
        self.d_model, self.d_state, self.d_conv, self.expand, self.d_inner = d_model, d_state, d_conv, expand, channels
        self.dt_rank = -(-d_model // 16) if dt_rank == "auto" else dt_rank
        self.use_fast_path, self.layer_idx, self.state_shape = use_fast_path, layer_idx, (channels, d_state)
        self.activation, self.act = "silu", nn.SiLU()
        self.A_log = _undecayed(torch.arange(1.0, d_state + 1, device=device).float().log().repeat(channels, 1))
        self.D = _undecayed(torch.ones(channels, device=device))
        self.in_proj = nn.Linear(d_model, 2 * channels, bias, **made)
        self.conv1d = depthwise(channels, d_conv, conv_bias, **made)
        self.x_proj = nn.Linear(channels, self.dt_rank + 2 * d_state, False, **made)
        self.dt_proj = nn.Linear(self.dt_rank, channels, **made)
        self.out_proj = nn.Linear(channels, d_model, bias, **made)
        bound = dt_scale / math.sqrt(self.dt_rank)
        nn.init.uniform_(self.dt_proj.weight, -bound if dt_init == "random" else bound, bound)
        self.dt_proj.bias = nn.Parameter(_step_biases(channels, dt_min, dt_max, dt_init_floor, **made))
        vars(self.dt_proj.bias)["_no_reinit"] = True  # models zero all other biases

    def forward(self, hidden_states: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        return self._mix_with(hidden_states, inference_params, len(hidden_states))

    def _mix(self, x: Tensor, cache: Cache | None, goes_on: bool, **layout: Any) -> Tensor:
        x, z = self.in_proj(x).chunk(2, -1)
        x = convolved(self.conv1d, x, cache and cache[0], goes_on, activation="silu")
        dt, B, C = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1)
        tokens = x, F.linear(dt, self.dt_proj.weight), -self.A_log.to(wide(x)).exp(), B, C, self.D, z
        steps: dict[str, Any] = {"dt_bias": self.dt_proj.bias, "dt_softplus": True}
        if cache is None:
            out = seqmix.selective_scan(*tokens, **steps)
        elif goes_on:
            out = seqmix.selective_scan_step(*tokens, **steps, state=cache[1].detach())
        else:
            out, final = seqmix.selective_scan(*tokens, **steps, return_state=True)
            cache[1].copy_(final.detach())
        return self.out_proj(out)


class Mamba2(_Recurrent):
    """Channels beyond `d_ssm` form a gated MLP beside the recurrence."""

    def __init__(
        self, d_model: int, d_state: int = 128, d_conv: int = 4, conv_init: float | None = None, expand: int = 2,
        headdim: int = 64, d_ssm: int | None = None, ngroups: int = 1, A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False, rmsnorm: bool = True, norm_before_gate: bool = False, dt_min: float = 0.001,
        dt_max: float = 0.1, dt_init_floor: float = 1e-4, dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False, conv_bias: bool = True, chunk_size: int = 256, use_mem_eff_path: bool = True,
        layer_idx: int | None = None, process_group: None = None, sequence_parallel: bool = True, device: Any = None,
        dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        made, inner = {"device": device, "dtype": dtype}, int(expand * d_model)
        d_ssm = inner if d_ssm is None else d_ssm
        if process_group is not None:
            raise ValueError("process_group must be None, as this layer has no tensor parallelism, got one")
        if d_ssm % (headdim * ngroups) or d_ssm > inner:
            raise ValueError(f"d_ssm must be a multiple of headdim * ngroups, and at most {inner}, got {d_ssm}")
        self.d_model, self.d_state, self.d_conv, self.expand, self.d_inner = d_model, d_state, d_conv, expand, inner
        self.d_ssm, self.headdim, self.nheads, self.ngroups = d_ssm, headdim, d_ssm // headdim, ngroups
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.dt_limit, self.chunk_size, self.use_mem_eff_path = dt_limit, chunk_size, use_mem_eff_path
        self.layer_idx, self.state_shape = layer_idx, (self.nheads, headdim, d_state)
        self.activation, self.act = "silu", nn.SiLU()
        self.dt_bias = _undecayed(_step_biases(self.nheads, dt_min, dt_max, dt_init_floor, **made))
        self.A_log = _undecayed(torch.empty(self.nheads, device=device).uniform_(*A_init_range).log().to(dtype))
        self.D = _undecayed(torch.ones(d_ssm if D_has_hdim else self.nheads, device=device))
        self.in_proj = nn.Linear(d_model, 2 * inner + 2 * ngroups * d_state + self.nheads, bias, **made)
        self.conv1d = depthwise(d_ssm + 2 * ngroups * d_state, d_conv, conv_bias, **made)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        if rmsnorm:
            self.norm = RMSNorm(d_ssm, 1e-5, d_ssm // ngroups, norm_before_gate, **made)
        self.out_proj = nn.Linear(inner, d_model, bias, **made)

    def forward(
        self, u: Tensor, seqlen: int | None = None, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:  # fmt: skip
        """With `seqlen`, `u` is [batch * seqlen, d_model]. Either of `seq_idx` and `cu_seqlens` packs sequences."""
        x = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        layout = {"seq_idx": seq_idx} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
        if inference_params is not None and inference_params.seqlen_offset > 0:
            layout = {}  # a row for each sequence
        count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        return self._mix_with(x, inference_params, count, **layout).view(u.shape)

    def _mix(self, x: Tensor, cache: Cache | None, goes_on: bool, **layout: Any) -> Tensor:
        mlp, keys = self.d_inner - self.d_ssm, self.ngroups * self.d_state
        mlp_gate, mlp_x, z, joined, dt = self.in_proj(x).split(
            [mlp, mlp, self.d_ssm, self.d_ssm + 2 * keys, self.nheads], -1
        )
        parts = convolved(self.conv1d, joined, cache and cache[0], goes_on, activation="silu", **layout)
        sizes = self.headdim, self.d_state, self.d_state
        x, B, C = (y.unflatten(-1, (-1, n)) for y, n in zip(parts.split([self.d_ssm, keys, keys], -1), sizes))
        out = self._recur(x, dt, B, C, cache and cache[1], goes_on, layout).flatten(2)
        out = self.norm(out, z) if self.rmsnorm else out * F.silu(z)
        return self.out_proj(torch.cat([F.silu(mlp_gate) * mlp_x, out], -1) if mlp else out)

    def _recur(
        self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, state: Tensor | None, goes_on: bool, layout: dict[str, Any]
    ) -> Tensor:
        A, D = -self.A_log.to(wide(x)).exp(), self.D.view(self.nheads, -1) if self.D_has_hdim else self.D
        steps: dict[str, Any] = {"D": D, "dt_bias": self.dt_bias, "dt_softplus": True, "dt_limit": tuple(self.dt_limit)}
        if state is not None and goes_on:
            return seqmix.linear_attention_step(C, B, x, beta=dt, A=A, scale=1.0, **steps, state=state.detach().mT)
        if "cu_seqlens" in layout:
            out, final = seqmix.linear_attention(C, B, x, beta=dt, A=A, scale=1.0, **steps, **layout, return_state=True)
            final = final.mT
        else:
            out, final = mamba_chunk_scan_combined(x, dt, A, B, C, 0, **steps, **layout, return_final_states=True)
        if state is not None:
            state.copy_(final.detach())
        return out
