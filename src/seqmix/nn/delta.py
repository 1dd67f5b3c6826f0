"""The delta-rule layers: projection, short convolution, the delta rule, a norm and projection."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Layout, Mixer, ShortConvolution, can_step, carried, checked_size, uniform_like
from seqmix.runtime import checks


class DeltaNet(Mixer):
    """The delta rule with no decay.

    Args:
        width: of the model.
        heads, key_size: of q and k.
        value_heads, value_size: of v. By default those of q and k.
        conv_width: from 2 to 8.
        beta_scale: 1, or 2 to allow negative eigenvalues.
        eps: of the output's norm.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_size: int = 128,
        value_heads: int | None = None,
        value_size: int | None = None,
        conv_width: int = 4,
        beta_scale: float = 1.0,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        width, heads = checked_size("width", width), checked_size("heads", heads)
        key_size = checked_size("key_size", key_size, MAX_KEY_SIZE)
        value_heads = checked_size("value_heads", value_heads or heads)
        value_size = checked_size("value_size", value_size or key_size, MAX_VALUE_SIZE)
        checks.check_number("beta_scale", beta_scale)
        if eps is not None and checks.check_number("eps", eps) < 0:
            raise ValueError(f"eps must be at least 0, got {eps}")
        if value_heads % heads != 0:
            raise ValueError(f"value_heads must be a multiple of heads, {heads}, got {value_heads}")
        self.width, self.beta_scale, self.eps = width, beta_scale, eps
        self.state_shape = value_heads, key_size, value_size
        self.splits = heads * key_size, heads * key_size, value_heads * value_size
        self.qkv = nn.Linear(width, sum(self.splits), bias=False)
        self.conv = ShortConvolution(sum(self.splits), conv_width, "silu", bias=False)
        self.beta = nn.Linear(width, value_heads, bias=False)
        self.norm_weight = nn.Parameter(torch.empty(value_size))
        self.out = nn.Linear(value_heads * value_size, width, bias=False)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": self.state_shape}
        self._add_gates()
        self._reset_own_parameters()

    def new_cache(self, sequences: int, capacity: int | None = None) -> Cache:
        """An empty cache. Its size does not depend on `capacity`."""
        dtype = torch.promote_types(self.norm_weight.dtype, torch.float32)
        state = self.norm_weight.new_zeros(checked_count(sequences), *self.state_shape, dtype=dtype)
        return new_cache(conv=self.conv.new_state(sequences), state=state)

    def _reset_own_parameters(self) -> None:
        nn.init.ones_(self.norm_weight)

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        # The projections come first, so that if one refuses its input no state has been written.
        qkv, beta, stepping = self.qkv(x), self.beta(x), can_step(x, layout)
        options = {"normalize_qk": True, "beta_logits": True, "beta_scale": self.beta_scale, **self._decay(x)}
        parts = self.conv(qkv, layout, cache, stepping).split(self.splits, -1)
        del qkv
        _, key_size, value_size = self.state_shape
        q, k, v = (part.unflatten(-1, (-1, size)) for part, size in zip(parts, (key_size, key_size, value_size)))
        if cache is not None and stepping:
            out = seqmix.delta_rule_step(q, k, v, beta, state=cache["state"], **options)
        else:
            out = carried("delta_rule", cache, "state", q, k, v, beta, **layout, **options)
        return self.out(self._normed(out, x).flatten(2))

    def _add_gates(self) -> None:
        """DeltaNet has none."""

    def _decay(self, x: Tensor) -> dict[str, Any]:
        return {}

    def _normed(self, out: Tensor, x: Tensor) -> Tensor:
        return F.rms_norm(out, out.shape[-1:], self.norm_weight.to(out.dtype), self.eps)


class GatedDeltaNet(DeltaNet):
    """The delta rule with one decay per head, and a SiLU output gate. Takes the arguments of `DeltaNet`."""

    def _add_gates(self) -> None:
        heads, _, value_size = self.state_shape
        self.decay: nn.Module = nn.Linear(self.width, heads, bias=False)
        self.gate: nn.Module = nn.Linear(self.width, heads * value_size, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        """Rates uniform from 1 to 16, and biases whose softplus is log-uniform from 0.001 to 0.1."""
        super()._reset_own_parameters()
        self.dt_bias.copy_(uniform_like(self.dt_bias, math.log(0.001), math.log(0.1)).exp().expm1().log())
        self.A_log.copy_(uniform_like(self.A_log, 1, 16).log())

    def _decay(self, x: Tensor) -> dict[str, Any]:
        return {
            "log_decay": self.decay(x).unflatten(-1, self.dt_bias.shape),
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
        }

    def _normed(self, out: Tensor, x: Tensor, activation: str = "silu") -> Tensor:
        return seqmix.gated_rms_norm(
            out, self.gate(x).view_as(out), self.norm_weight, activation=activation, eps=self.eps
        )


class KimiDeltaAttention(GatedDeltaNet):
    """The delta rule with one decay per key channel, and a sigmoid output gate, both from low-rank projections.

    Takes the arguments of `DeltaNet`.
    """

    def _add_gates(self) -> None:
        heads, key_size, value_size = self.state_shape
        self.decay, self.gate = (
            nn.Sequential(nn.Linear(self.width, size, bias=False), nn.Linear(size, heads * size, bias=False))
            for size in (key_size, value_size)
        )
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads, key_size))

    def _normed(self, out: Tensor, x: Tensor, activation: str = "sigmoid") -> Tensor:
        return super()._normed(out, x, activation)
